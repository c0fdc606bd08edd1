# Sourced by .ci/run. Harbor judges our trajectories, and needs a newer Python than we do.

micromamba create -qy -p "$ci_home/harbor" --override-channels -c conda-forge python=3.13 uv >/dev/null
"$ci_home/harbor/bin/uv" pip install --quiet --python "$ci_home/harbor" harbor==0.26.0
ln -s "$ci_home/harbor/bin/harbor" "$ci_home/bin/"

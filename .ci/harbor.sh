# Sourced by .ci/run. Harbor judges our trajectories and writes a job to import.
# It needs a newer Python than we do.

micromamba create -qy -p "$ci_home/python" --override-channels -c conda-forge python=3.13 uv >/dev/null
"$ci_home/python/bin/uv" venv --quiet --python "$ci_home/python/bin/python" "$ci_home/harbor"
"$ci_home/python/bin/uv" pip install --quiet --python "$ci_home/harbor" harbor==0.26.0
ln -s "$ci_home/harbor/bin/harbor" "$ci_home/bin/"

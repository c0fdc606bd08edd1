# Sourced by .ci/run. Harbor judges our trajectories, and both peers write results to import.
# They need a newer Python than we do.

micromamba create -qy -p "$ci_home/python" --override-channels -c conda-forge python=3.13 uv >/dev/null
for peer in harbor:harbor==0.26.0 tb:terminal-bench==0.2.18; do
    "$ci_home/python/bin/uv" venv --quiet --python "$ci_home/python/bin/python" "$ci_home/${peer%:*}"
    "$ci_home/python/bin/uv" pip install --quiet --python "$ci_home/${peer%:*}" "${peer#*:}"
    ln -s "$ci_home/${peer%:*}/bin/${peer%:*}" "$ci_home/bin/"
done

# Sourced by .ci/run, after harbor.sh has installed uv. The tests' own environment has verifiers
# 0.3.1, so 0.4 gets another.

"$ci_home/python/bin/uv" venv --quiet --python "$ci_home/python/bin/python" "$ci_home/verifiers"
"$ci_home/python/bin/uv" pip install --quiet --python "$ci_home/verifiers" \
    verifiers==0.4.0 --editable ".[verifiers]"
ln -s "$ci_home/verifiers/bin/vf-eval" "$ci_home/bin/vf-eval-0.4"

# Sourced by .ci/run. The other programs of the native sandbox are fetched by tbench itself.

apt_install uidmap git python3-venv

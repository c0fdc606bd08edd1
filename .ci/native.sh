# Sourced by .ci/run. The other programs of the native sandbox are fetched by tbench itself.

apt_install uidmap git python3-venv

# The tests of runners in other languages use this machine's.
apt_install gcc libc6-dev golang-go

# The example back end runs its commands under this.
apt_install bubblewrap

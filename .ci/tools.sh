# Sourced by .ci/run, for the scripts beside it.

apt_install() {
    dpkg-query --show --showformat '${db:Status-Status}\n' "$@" 2>&1 | grep -qvx installed || return 0
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

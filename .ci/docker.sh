# Sourced by .ci/run, as root on Debian. It starts a Docker daemon for the tests alone, which
# leaves the machine's firewall and any other daemon as they are. `stop_docker` removes it.

start_docker() {
    local needed=() number tries
    command -v dockerd >/dev/null || needed+=(docker.io)
    command -v docker-registry >/dev/null || needed+=(docker-registry)
    command -v htpasswd >/dev/null || needed+=(apache2-utils)
    command -v ip >/dev/null || needed+=(iproute2)
    command -v openssl >/dev/null || needed+=(openssl)
    if ((${#needed[@]})); then
        apt-get update -qq || return
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${needed[@]}" \
            >/dev/null || return
    fi

    # Short, because the paths of the daemon's sockets must fit 108 bytes.
    docker_home=$(mktemp -d /var/tmp/tbench-docker.XXXX) || return
    export DOCKER_CONFIG=$docker_home/config
    # Newer versions of Compose refuse this buildx, which reports no version.
    micromamba create -qy -p "$docker_home/plugins" --override-channels -c conda-forge \
        'docker-compose=2.33' docker-buildx >/dev/null || return
    mkdir -p "$DOCKER_CONFIG/cli-plugins"
    ln -s "$docker_home"/plugins/bin/docker-{compose,buildx} "$DOCKER_CONFIG/cli-plugins/"

    # Another daemon may have docker0 and its subnet, so ours gets the first free bridge.
    # Without an address of its own, a bridge's changes as containers come and go.
    for number in {200..250}; do
        [[ -z $(ip route show root "10.212.$number.0/24") ]] &&
            ip link add "tbench$number" address "02:00:0a:d4:$(printf %x "$number"):01" \
                type bridge 2>/dev/null &&
            docker_bridge=tbench$number && break
    done
    ip address add "10.212.$number.1/24" dev "${docker_bridge:?no bridge could be made}" || return
    ip link set "$docker_bridge" up || return

    export TBENCH_TEST_DOCKER_HOST=unix://$docker_home/docker.sock
    echo '{}' >"$docker_home/daemon.json"
    dockerd --config-file "$docker_home/daemon.json" --host "$TBENCH_TEST_DOCKER_HOST" \
        --data-root "$docker_home/data" --exec-root "$docker_home/exec" \
        --pidfile "$docker_home/pid" --containerd-namespace "$docker_bridge" \
        --bridge "$docker_bridge" --iptables=false --ip-forward=false --ip-masq=false \
        </dev/null >"$docker_home/log" 2>&1 &
    docker_pid=$!
    for ((tries = 0; tries < 150; tries++)); do
        docker --host "$TBENCH_TEST_DOCKER_HOST" version >/dev/null 2>&1 && return
        kill -0 "$docker_pid" 2>/dev/null || break
        sleep 0.2
    done
    echo "The tests' Docker daemon did not start:" >&2
    tail -n 20 "$docker_home/log" >&2
    return 1
}

stop_docker() {
    if [[ ${docker_pid:-} ]] && kill -0 "$docker_pid" 2>/dev/null; then
        local docker=(docker --host "unix://$docker_home/docker.sock")
        "${docker[@]}" ps -aq | xargs -r "${docker[@]}" rm -f >/dev/null || true
        "${docker[@]}" network prune -f >/dev/null || true # Their bridges would outlive the daemon.
        kill "$docker_pid"
        while kill -0 "$docker_pid" 2>/dev/null; do sleep 0.1; done
    fi
    if [[ ${docker_bridge:-} ]]; then ip link delete "$docker_bridge" || true; fi
    if [[ ${docker_home:-} ]]; then
        umount "$docker_home/exec/netns/default" "$docker_home/data" 2>/dev/null || true
        rm -rf --one-file-system "$docker_home"
    fi
    unset docker_pid docker_bridge docker_home
}

start_docker

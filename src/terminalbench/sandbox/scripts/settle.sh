# settle.sh SECONDS [LONGER]: wait until the entrypoint has stopped working, or for SECONDS at most.
# With LONGER it is expected to listen on a port, and gets that long if it is busy and does not yet.
exec 3<> <(:) # Never readable: with `read -t`, a pause that needs no program.

listens() {
    local table address state
    for table in /proc/net/tcp{,6}; do
        while read -r _ address _ state _; do
            # 127.0.0.11 is Docker's own name server.
            [[ $state == 0A && $address != 0B00007F:* ]] && return
        done <"$table"
    done 2>/dev/null
    return 1
}

# is_newcomer STAT: whether it descends from a command that entered after us, as a health check does.
is_newcomer() {
    local stat=$1 fields
    while fields=(${stat##*) }) && ((fields[1])); do
        read -r stat <"/proc/${fields[1]}/stat" || return 0
    done
    ((${stat%% *} > $$))
}

quiet=0 enough=4 limit=$1
while ((quiet < enough && SECONDS < limit)); do
    ((quiet++))
    for process in /proc/[0-9]*; do
        [[ $process != "/proc/$$" ]] && read -r stat <"$process/stat" || continue
        mapfile -d '' words <"$process/cmdline"
        # A script that sleeps for a few seconds is waiting for a server to come up.
        [[ ${stat##*) } == [RD]* || ${words[*]} =~ ^sleep\ [0-9](\.[0-9]+)?s?$ ]] &&
            ! is_newcomer "$stat" && quiet=0
    done 2>/dev/null
    read -rt 0.04 -u 3
    # A download looks idle for a while.
    if [[ $2 ]] && ! listens; then enough=50 limit=$2; else enough=4 limit=$1; fi
done
exit 0

# settle.sh SECONDS: wait until the entrypoint has stopped working, or for SECONDS at most.
exec 3<> <(:) # Never readable: with `read -t`, a pause that needs no program.
quiet=0
while ((quiet < 4 && SECONDS < $1)); do
    ((quiet++))
    for process in /proc/[0-9]*; do
        [[ $process != "/proc/$$" ]] && read -r stat <"$process/stat" || continue
        mapfile -d '' words <"$process/cmdline"
        # A script that sleeps for a few seconds is waiting for a server to come up.
        [[ ${stat##*) } == [RD]* || ${words[*]} =~ ^sleep\ [0-9](\.[0-9]+)?s?$ ]] && quiet=0
    done 2>/dev/null
    read -rt 0.04 -u 3
done
exit 0

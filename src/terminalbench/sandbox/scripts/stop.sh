# stop.sh session PID:    kill PID's session and every descendant of it.
# stop.sh foreground PID: kill what runs in the foreground of the terminal that PID leads, and the
#                         shells that would go on to their next command. Background jobs stay.
# stop.sh agent PID:      kill PID and its descendants, but for those that a script started with `&`,
#                         which are known by ignoring SIGINT and SIGQUIT. Orphans stay too.
# Everything is stopped before anything is killed, so that nothing can fork or react in between.
mode=$1 leader=$2
declare -A parent group session ignored controls_jobs doomed

scan() {
    local path stat fields pid
    parent=()
    for path in /proc/[0-9]*/stat; do
        read -rd '' stat <"$path"
        [[ $stat && -e $path ]] || continue
        pid=${path//[^0-9]/}
        fields=(${stat##*) })
        parent[$pid]=${fields[1]} group[$pid]=${fields[2]} session[$pid]=${fields[3]}
        ignored[$pid]=${fields[30]}
        [[ $pid == "$leader" ]] && foreground=${fields[5]}
        # A shell that handles SIGTTOU has job control: its other groups are background jobs.
        [[ $stat == *sh\)\ * ]] && controls_jobs[$pid]=$(((fields[30] | fields[31]) >> 21 & 1))
    done 2>/dev/null
}

doom() {
    [[ ${doomed[$1]} ]] && return
    doomed[$1]=1 found=1
    kill -STOP "$1" 2>/dev/null
}

found=1
while ((found)); do
    found=0
    scan
    for pid in "${!parent[@]}"; do
        above=${parent[$pid]}
        if [[ $mode == session ]]; then
            [[ ${session[$pid]} == "$leader" || ${doomed[$above]} ]] && doom "$pid"
        elif [[ $mode == agent ]]; then
            [[ $pid == "$leader" ]] && doom "$pid"
            [[ ${doomed[$above]} ]] && (((ignored[$pid] & 6) != 6 || ignored[$above] & 2)) && doom "$pid"
        elif [[ ${session[$pid]} == "$leader" && $pid != "$leader" ]]; then
            if [[ $above == "$leader" || ${group[$pid]} == "$foreground" ]]; then
                while [[ ${session[$pid]} == "$leader" && $pid != "$leader" ]]; do
                    doom "$pid"
                    pid=${parent[$pid]:-0}
                done
            elif [[ ${doomed[$above]} && ${controls_jobs[$above]} != 1 ]]; then
                doom "$pid"
            fi
        fi
    done
done
((${#doomed[@]})) && kill -KILL "${!doomed[@]}" 2>/dev/null
exit 0

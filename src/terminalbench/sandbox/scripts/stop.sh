# stop.sh session PID:    kill PID's session and every descendant of it.
# stop.sh foreground PID: kill what runs in the foreground of the terminal that PID leads, and the
#                         shells that would go on to their next command. Background jobs stay.
# stop.sh agent PID:      kill PID and its descendants, but for those that a script started with `&`,
#                         which are known by ignoring SIGINT and SIGQUIT. Orphans stay too.
# Everything is stopped before anything is killed, so that nothing can fork or react in between.
# Parents are stopped first, since a shell goes on to its next command when its job stops. They are
# killed last, since the kernel wakes a stopped job that loses its shell.
mode=$1 leader=$2
declare -A parent group session ignored controls_jobs targets
order=()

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

# suspend_target PID: stop it, and list it to be killed.
suspend_target() {
    [[ ${targets[$1]} ]] && return
    targets[$1]=1 found=1
    order+=("$1")
    kill -STOP "$1" 2>/dev/null
}

# suspend_ancestry PID [SPARED]: PID and its ancestors in the session, up to SPARED.
suspend_ancestry() {
    local pid=$1 line=() n
    while [[ ${session[$pid]} == "$leader" && $pid != "$2" && ! ${targets[$pid]} ]]; do
        line+=("$pid")
        pid=${parent[$pid]:-0}
    done
    for ((n = ${#line[@]} - 1; n >= 0; n--)); do suspend_target "${line[n]}"; done
}

found=1
while ((found)); do
    found=0
    scan
    for pid in "${!parent[@]}"; do
        above=${parent[$pid]}
        if [[ $mode == session ]]; then
            suspend_ancestry "$pid"
            [[ ${targets[$above]} ]] && suspend_target "$pid"
        elif [[ $mode == agent ]]; then
            [[ $pid == "$leader" ]] && suspend_target "$pid"
            [[ ${targets[$above]} ]] && (((ignored[$pid] & 6) != 6 || ignored[$above] & 2)) &&
                suspend_target "$pid"
        elif [[ ${session[$pid]} == "$leader" && $pid != "$leader" ]]; then
            if [[ $above == "$leader" || ${group[$pid]} == "$foreground" ]]; then
                suspend_ancestry "$pid" "$leader"
            elif [[ ${targets[$above]} && ${controls_jobs[$above]} != 1 ]]; then
                suspend_target "$pid"
            fi
        fi
    done
done
for ((n = ${#order[@]} - 1; n >= 0; n--)); do kill -KILL "${order[n]}" 2>/dev/null; done
exit 0

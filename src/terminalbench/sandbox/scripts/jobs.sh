# jobs.sh list|kill SPARED [JOB...]: print, and perhaps kill, each background job that is work and no
# service: it is not in the list SPARED, has no listening socket, and is runnable at nearly every
# look. With JOBs, only those are considered.
#
# A job is a tree of processes, known by its first. A process that has a terminal and a group apart
# from its parent's begins a job of its own, as in an interactive shell or a pane of tmux.
mode=$1 looks=10 idle_looks=2
declare -A among idle job_of listening parent group terminal runnable targets
for job in "${@:3}"; do among[$job]=1; done
exec 3<> <(:) 2>&- # Never readable: with `read -t`, a pause that needs no program.

# scan: find each process's job, and the jobs that have a runnable thread.
scan() {
    local path stat fields pid job above steps busy=()
    parent=() job_of=() runnable=()
    for path in /proc/[0-9]*/task/*/stat; do
        stat=
        read -rd '' stat <"$path"
        pid=${path#/proc/} pid=${pid%%/*} fields=(${stat##*) })
        [[ $stat && $pid != "$$" ]] || continue
        [[ ${fields[0]} == [RD] ]] && busy+=("$pid")
        [[ $path == */task/$pid/stat ]] || continue
        parent[$pid]=${fields[1]} group[$pid]=${fields[2]} terminal[$pid]=${fields[4]}
    done
    for pid in "${!parent[@]}"; do
        job=$pid steps=${#parent[@]}
        while above=${parent[$job]} && ((above > 1 && steps--)) && [[ ${parent[$above]} ]]; do
            ((terminal[$job] && group[$job] != group[$above])) && break
            job=$above
        done
        job_of[$pid]=$job
    done
    for pid in "${busy[@]}"; do runnable[${job_of[$pid]:-0}]=1; done
}

# listens JOB: whether one of its processes waits for connections or datagrams.
listens() {
    local pid inode
    for pid in "${!job_of[@]}"; do
        [[ ${job_of[$pid]} == "$1" ]] || continue
        while read -r inode; do
            [[ ${listening[${inode//[^0-9]/}]} ]] && return
        done < <(become find "/proc/$pid/fd" -lname 'socket:*' -printf '%l\n')
    done
    return 1
}

scan
for job in "${job_of[@]}"; do
    [[ " 1 $2 " != *" $job "* && ($# == 2 || ${among[$job]}) ]] && idle[$job]=0
done
for ((look = 1; ${#idle[@]}; look++)); do
    for job in "${!idle[@]}"; do
        [[ ${runnable[$job]} ]] || ((++idle[$job] <= idle_looks)) || unset "idle[$job]"
    done
    ((look < looks && ${#idle[@]})) || break
    read -rt 0.01 -u 3
    scan
done
((${#idle[@]})) || exit 0

. "${0%/*}/tools.sh"
find_listeners
for listener in "${listeners[@]}"; do listening[${listener##* }]=1; done
for job in "${!idle[@]}"; do
    if listens "$job"; then unset "idle[$job]"; else echo "$job"; fi
done

[[ $mode == kill ]] || exit 0
# All are stopped before any is killed, so that none can fork or react in between.
found=1
while ((found)); do
    found=0
    for pid in "${!idle[@]}" "${!job_of[@]}"; do
        [[ ${idle[${job_of[$pid]:-0}]} && ! ${targets[$pid]} ]] || continue
        targets[$pid]=1 found=1
        kill -STOP "$pid"
    done
    scan
done
kill -KILL "${!targets[@]}"
exit 0

# pause.sh: stop the sandbox's processes until our input closes. Our own scripts and programs go on.
#
# Parents are stopped first and continued last, or a shell would move on from its stopped job.
kit=${0%/*/*}
declare -A parent state seen=([0]=1 [1]=1 [$$]=1)
order=()
exec 2>&-
# In a sandbox that a service made, only the agent's processes lack this capability: see install.sh.
read -r seal <"$kit/scripts/seal_number"

is_services() {
    local name value
    while read -r name value; do
        [[ $name == CapBnd: ]] && return $((!(0x$value >> seal & 1)))
    done <"/proc/$1/status"
}

# is_ours PID: it sets `words` too. For the names in them, see `alias` in protocol.py.
is_ours() {
    words=()
    mapfile -d '' words <"/proc/$1/cmdline"
    [[ ${words[0]} == "$kit/l1b/ld.so" ]] || return
    # Our bash also runs the agent's commands: in evaluate.sh, and as a terminal's shell.
    [[ ${words[3]} != "$kit"/b1n/@(b2h|bash) ]] ||
        [[ ${words[4]} == -p && ${words[5]} == "$kit"/@(s5s|scripts)/!(e6e) ]]
}

pause() {
    [[ ${seen[$1]} || ! ${state[$1]} ]] && return
    seen[$1]=1 found=1
    pause "${parent[$1]}"
    [[ $seal ]] && is_services "$1" && return
    local words
    is_ours "$1" && return
    # An agent's own tmux is stopped, since it would continue the shells of its panes.
    [[ ${words[0]} == tmux:* || ${state[$1]} == [Tt] ]] && return
    kill -STOP "$1" || return
    order+=("$1")
    if ((!${#words[@]})); then # It was in an exec, and shows only after that whose it is.
        await_stop "$1"
        is_ours "$1" && kill -CONT "$1"
    elif [[ " ${parent[*]} " == *" $1 "* ]]; then
        await_stop "$1"
    fi
}

# await_stop PID: a signal takes effect only once the process runs, and it may see its child first.
await_stop() {
    local looks stat
    for ((looks = 0; looks < 100; looks++)); do
        stat=
        read -rd '' stat <"/proc/$1/stat"
        [[ ${stat##*) } == [RS]* ]] || return
        read -rt 0.005 -u 3
    done
}
exec 3<> <(:) # Never readable: with `read -t`, a pause that needs no program.

found=1
while ((found)); do
    found=0
    for path in /proc/[0-9]*/stat; do
        stat=
        read -rd '' stat <"$path"
        pid=${path//[^0-9]/} fields=(${stat##*) })
        state[$pid]=${fields[0]} parent[$pid]=${fields[1]}
    done
    for pid in "${!parent[@]}"; do pause "$pid"; done
done
while read -r _; do :; done
for ((n = ${#order[@]} - 1; n >= 0; n--)); do kill -CONT "${order[n]}"; done
exit 0

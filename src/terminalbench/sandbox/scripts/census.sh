# census.sh: print a line for each of these:
#   listens TABLE PORT INODE
#   socket /proc/PID/fd socket:[INODE]
#   process PID GROUP WORD...
. "${0%/*}/tools.sh"
exec 2>&-

find_listeners
for listener in "${listeners[@]}"; do
    fields=($listener)
    # 127.0.0.11 is Docker's own name server.
    [[ ${fields[1]} == 0B00007F:* ]] || echo "listens ${fields[0]} $((16#${fields[1]#*:})) ${fields[2]}"
done
for process in /proc/[0-9]*; do
    read -rd '' stat <"$process/stat"
    mapfile -d '' words <"$process/cmdline" && fields=(${stat##*) }) && line=${words[*]} || continue
    [[ $line ]] && echo "process ${process#/proc/} ${fields[2]} ${line//$'\n'/ }"
done
become find /proc/[0-9]*/fd -lname 'socket:*' -printf 'socket %h %l\n'

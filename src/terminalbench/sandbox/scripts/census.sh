# census.sh: print a line for each of these:
#   listens TABLE PORT INODE
#   socket /proc/PID/fd socket:[INODE]
#   process PID GROUP WORD...
. "${0%/*}/tools.sh"
exec 2>&-

for table in /proc/net/{tcp,udp}{,6}; do
    while read -r _ address _ state _ _ _ _ _ inode _; do
        # 127.0.0.11 is Docker's own name server.
        [[ $address != 0B00007F:* && ($state == 0A || ($state == 07 && $table == */udp*)) ]] &&
            echo "listens ${table##*/} $((16#${address#*:})) $inode"
    done <"$table"
done
while read -r _ _ _ flags _ _ inode _; do
    [[ $flags == 00010000 ]] && echo "listens unix 0 $inode"
done </proc/net/unix
for process in /proc/[0-9]*; do
    read -rd '' stat <"$process/stat"
    mapfile -d '' words <"$process/cmdline" && fields=(${stat##*) }) && line=${words[*]} || continue
    [[ $line ]] && echo "process ${process#/proc/} ${fields[2]} ${line//$'\n'/ }"
done
become find /proc/[0-9]*/fd -lname 'socket:*' -printf 'socket %h %l\n'

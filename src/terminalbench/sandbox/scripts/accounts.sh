# accounts.sh: the time, the users and the groups, each ended by a null.
. "${0%/*}/tools.sh"

printf '%s\0' "$EPOCHSECONDS"
for file in /etc/passwd /etc/group; do
    [[ -f $file ]] && tool head -c 1048576 "$file"
    printf '\0'
done

# file.sh read|write PATH: copy a file to standard output, or standard input to a file.
if [[ $1 == read ]]; then
    exec cat -- "$2"
fi
[[ $2 != ?*/* ]] || mkdir -p -- "${2%/*}" || exit
exec cat >"$2"

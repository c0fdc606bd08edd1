# logged.sh FILE COMMAND...: run COMMAND with its output in FILE, then show the start of FILE.
# A server that COMMAND leaves behind can go on writing to a file, and could not to a closed pipe.
log=$1
shift
"$@" >"$log" 2>&1
status=$?
LC_ALL=C read -rN 1000000 text <"$log"
printf %s "$text"
exit $status

# relay.sh: run a command for an exec that tells neither its pid nor when it ended.
#   TBENCH_WORDS      what `env -S` makes the command and its variables from, so that no command
#                     line shows them and this shell changes none
#   TBENCH_DELIMITER  put before our own lines: the pid, and then the exit code on each stream
#   TBENCH_CWD        where to run it
#   TBENCH_SPLIT      set to keep standard error apart
#   TBENCH_TESTS      for a sealed command: the size of the archive of tests that starts the input
#   TBENCH_REWARDS    where /logs/verifier really is, if that is a link
# The output goes through `cat`, which lives for as long as any child holds it. Docker would close
# it soon after the command's end, and a server left in the background would die of SIGPIPE.
. "${0%/*}/tools.sh"

run() {
    if cd -- "$TBENCH_CWD"; then
        exec 8>&2 2>&- # Keeps our report of a killed command out of its output.
        set -m         # A group of its own, so that its `kill 0` spares us.
        become env -S "$TBENCH_WORDS" <&0 2>&8 8>&- 9>&- &
        set +m
        wait $!
        status=$?
        exec 2>&8
    else
        status=127
    fi
    printf '%s%d\n' "$TBENCH_DELIMITER" $status
}

run_sealed() {
    become head -c "$TBENCH_TESTS" | become tar -xpf - -C /tests --numeric-owner --no-same-owner &&
        run || return
    # On a stream that the tests never had. Small files first, as the reader stops at its limit.
    cd "${TBENCH_REWARDS:-/logs/verifier}" && {
        tool find . -maxdepth 1 -type f -size -65k -print0
        [[ $(become find . -mindepth 1 ! \( -type f -size -65k \) -print -quit) ]] || exit
        tool find . -mindepth 2 -type f -size -65k -print0
        tool find . -type f -size +64k -size -16385k -print0
        tool find . -mindepth 1 ! -type f -print0
    } 2>&- | pack --hard-dereference >&9 2>&-
    printf '%s0\n' "$TBENCH_DELIMITER" >&9
}

run_split() {
    run
    printf '%s0\n' "$TBENCH_DELIMITER" >&2
}

printf '%s%d\n' "$TBENCH_DELIMITER" $$
if [[ $TBENCH_TESTS ]]; then
    exec 9>&2
    run_sealed 2>&1 | become cat
elif [[ $TBENCH_SPLIT ]]; then
    { run_split 2>&1 >&7 7>&- | become cat >&2 7>&-; } 7>&1 | become cat
else
    run 2>&1 | become cat
fi

# login.sh COMMAND...: run COMMAND as if typed into a new terminal.
# What the start-up files print is discarded, so that it cannot pass for the command's output.
exec bash --rcfile "${0%/*}/profile.sh" -ic 'builtin exec "$@" >&9 2>&9 9>&-' bash "$@" \
    9>&1 >/dev/null 2>&1

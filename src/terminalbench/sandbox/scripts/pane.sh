# pane.sh SHELL...: leads the terminal's session. It runs the image's bash, or SHELL if there is
# none, and then keeps the terminal open, so that background servers outlive the shell.
# p5e is profile.sh: see `alias` in protocol.py.
unset TMUX TMUX_PANE TERM_PROGRAM TERM_PROGRAM_VERSION
for name in LC_ALL LOCPATH; do # Changed for tmux's sake.
    saved=TBENCH_$name
    if [[ ${!saved} ]]; then export "$name=${!saved}"; else unset "$name"; fi
    unset "$saved"
done 2>/dev/null
shell=$(PATH=$PATH:/usr/bin:/bin type -P bash) && export SHELL=$shell && set -- "$shell"

trap : INT QUIT TSTP TERM
exec 3>&2 2>/dev/null # Keeps our report of a killed shell off the screen.
"$@" --rcfile "${0%/*}/p5e" -i 2>&3 3>&-
code=$?
trap '' INT QUIT TSTP TERM TTIN TTOU
printf '\033]7770;exit;%d\007' "$code"
exec 3<> <(:) # Never readable: a wait that needs no program.
read -r -u 3

# state.sh: sourced by the terminal's shell. It prints a script that gives a new shell the same
# state. A line that begins with `#!` names state that no script can restore. It starts no process.

# __tbench_variables: list the variables that are the user's, and not the shell's or ours.
__tbench_variables() {
    __tbench_names=()
    builtin local __tbench_name
    builtin eval "builtin set -- $__tbench_every_name"
    for __tbench_name; do
        case $__tbench_name in
        __tbench_* | _ | BASH | BASHOPTS | BASHPID | BASH_A[LR]* | BASH_CMDS | BASH_COMMAND) ;;
        BASH_LINENO | BASH_MONOSECONDS | BASH_S* | BASH_VERS* | COMP_*) ;;
        DIRSTACK | EPOCH* | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS | PPID) ;;
        RANDOM | READLINE_* | SECONDS | SHELLOPTS | SRANDOM | UID) ;;
        *) __tbench_names+=("$__tbench_name") ;;
        esac
    done
}

# __tbench_options LIST: turn on just these of the options of `set -o`.
__tbench_options() {
    builtin local __tbench_name IFS=:
    for __tbench_name in $SHELLOPTS; do
        [[ :$1: == *:$__tbench_name:* ]] || builtin set +o "$__tbench_name"
    done
    for __tbench_name in $1; do
        [[ :$SHELLOPTS: == *:$__tbench_name:* ]] || builtin set -o "$__tbench_name"
    done
}

__tbench_unrestorable() {
    builtin local - path limits others
    builtin set +f
    [[ $PWD -ef . ]] || builtin echo '#! a working directory that was moved or deleted'
    for path in /proc/$$/fd/*; do
        case ${path##*/} in
        [12]) ;; # Redirected for us. What they were is kept above 9.
        [3-9]) [[ -e $path ]] && builtin echo '#! an open file' ;;
        *) [[ -e $path && ! -t ${path##*/} ]] && builtin echo '#! an open file' ;;
        esac
    done
    builtin read -rd '' limits </proc/$$/limits
    builtin read -rd '' others </proc/$PPID/limits
    [[ $limits == "$others" ]] || builtin echo '#! a ulimit'
    [[ $__tbench_scratch == /dev/shm/* ]] || builtin return # The rest would be the machine's.
    for path in /proc/sysvipc/*; do
        { builtin read -r && builtin read -r; } <"$path" && builtin echo '#! System V IPC'
    done
    for path in /dev/* /dev/mqueue/*; do
        [[ ! -L $path && (-f $path || -p $path) ]] && builtin echo '#! a file in /dev'
    done
    builtin return 0
}

__tbench_print() {
    builtin local __tbench_index REPLY
    __tbench_unrestorable
    builtin printf 'builtin cd -- %q; builtin dirs -c\n' "$PWD"
    for ((__tbench_index = ${#DIRSTACK[@]} - 1; __tbench_index > 0; __tbench_index--)); do
        builtin printf 'builtin pushd -n -- %q >/dev/null\n' "${DIRSTACK[__tbench_index]}"
    done
    builtin shopt -p
    builtin echo '__tbench_variables; builtin unset -vn "${__tbench_names[@]}"'
    builtin echo 'builtin unset -v "${__tbench_names[@]}"; builtin unalias -a'
    builtin declare -f
    builtin alias -p
    builtin umask -p
    HISTTIMEFORMAT= builtin history -w "$__tbench_scratch.history" # Times part the entries.
}

[[ ${__tbench_every_name-} ]] || builtin printf -v __tbench_every_name '"${!%s@}" ' {A..Z} {a..z} _
if [[ ! ${__tbench_only_define-} ]]; then
    __tbench_print
    __tbench_variables
    builtin declare -p "${__tbench_names[@]}"
    for __tbench_key in "${!BASH_CMDS[@]}"; do # After PATH, whose assignment clears them.
        builtin printf 'builtin hash -p %q -- %q\n' "${BASH_CMDS[$__tbench_key]}" "$__tbench_key"
    done
    builtin printf 'builtin set --'
    (($#)) && builtin printf ' %q' "$@"
    builtin printf '\n__tbench_options %q\n' "$SHELLOPTS"
    builtin printf '__tbench_last=%q\n' "$__tbench_last"
fi
builtin return 0

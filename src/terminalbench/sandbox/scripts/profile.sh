# Read by an interactive bash in place of its start-up files. It does what `bash --login` does,
# but keeps the image's PATH, which Debian's /etc/profile would discard.
__tbench_path=$PATH
[ -r /etc/profile ] && . /etc/profile
IFS=: read -ra __tbench_entries <<<"$__tbench_path"
for __tbench_entry in "${__tbench_entries[@]}"; do
    [[ :$PATH: == *":$__tbench_entry:"* ]] || { PATH=$__tbench_path:$PATH && break; }
done
for __tbench_entry in ~/.bash_profile ~/.bash_login ~/.profile ~/.bashrc; do
    [ -r "$__tbench_entry" ] && { . "$__tbench_entry"; break; }
done
unset __tbench_path __tbench_entries __tbench_entry

if [ -n "${TBENCH_TERMINAL-}" ]; then
    # Outside a UTF-8 locale, readline would take the bytes of a character for Meta keys.
    bind 'set input-meta on'
    bind 'set output-meta on'
    bind 'set convert-meta off'
    __tbench_scratch=$TBENCH_TERMINAL __tbench_state=${TBENCH_STATE:+$TBENCH_TERMINAL.env}
    __tbench_prompt() {
        local __tbench_status=$? __tbench_name __tbench_load=
        if [ -n "$__tbench_state" ]; then # For tests that run in the agent's shell.
            (
                IFS=$'\n'
                for __tbench_name in $(builtin compgen -e); do
                    builtin printf '%s=%s\0' "$__tbench_name" "${!__tbench_name-}"
                done
            ) >|"$__tbench_state"
        fi
        [ -z "${__tbench_is_literal-}" ] || builtin unset histchars __tbench_is_literal
        builtin read -r __tbench_load </proc/loadavg # It ends in the latest process id.
        # Unless more was typed ahead.
        builtin read -rt 0 ||
            builtin printf '\033]7770;prompt;%d;%d\007' "$__tbench_status" "${__tbench_load##* }" \
                >/dev/tty
        return "$__tbench_status"
    }
    # Before `&&`, the status that it hands on cannot set off `set -e` or a trap on ERR. With no
    # standard error, `set -x` shows none of it.
    if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] < 501)); then
        PROMPT_COMMAND="{ __tbench_prompt && :; } 2>&-${PROMPT_COMMAND:+; $PROMPT_COMMAND}"
    else
        PROMPT_COMMAND[77]='{ __tbench_prompt && :; } 2>&-' # An assignment does not replace it.
        PS0='\033]7770;begin\007'${PS0-}
        printf '\033]7770;pastes\007' # It runs all of several pasted lines before the next prompt.
        # Two keys for shell_state.py. s3e is state.sh, in which not every trap can be seen.
        __tbench_script=${BASH_SOURCE%/*}/s3e
        __tbench_save='{ . "$__tbench_script" && trap -p && builtin echo "# end"; }'
        __tbench_save+=' 2>/dev/null >|"$__tbench_scratch.state" || :; __tbench_saved'
        __tbench_saved() { builtin printf '\033]7770;prompt\007' >/dev/tty; } 2>&-
        __tbench_end='builtin eval "$__tbench_next"; : "$__tbench_last"; } 2>&-' # It keeps `$_`.
        # A third key, for terminal.py: until the next prompt, `!` does not refer to the history.
        __tbench_literal() { [[ -v histchars ]] || histchars= __tbench_is_literal=1; }
        for __tbench_map in emacs vi-insert; do
            bind -m $__tbench_map -x '"\e[7772~": { __tbench_literal "$_"; } 2>&-'
            bind -m $__tbench_map -x \
                '"\e[7770~": { __tbench_last=$_ __tbench_next=$__tbench_save; '"$__tbench_end"
            bind -m $__tbench_map -x '"\e[7771~": { . "$__tbench_scratch.first"; '"$__tbench_end"
        done
    fi
    if [ -n "${TBENCH_PERSON-}" ]; then
        tb-solve() { printf '\033]7770;solve\007' >/dev/tty; }
        tb-test() { printf '\033]7770;test\007' >/dev/tty; }
        PS2='\[\033]7770;prompt\007\]'$PS2
    else
        PS2='\[\033]7770;more\007\]'$PS2
    fi
    unset TBENCH_TERMINAL TBENCH_STATE TBENCH_PERSON
    unset HISTFILE # It would count among the agent's changes.
fi

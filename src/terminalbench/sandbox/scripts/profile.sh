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

if [ -n "$TBENCH_TERMINAL" ]; then
    # Outside a UTF-8 locale, readline would take the bytes of a character for Meta keys.
    bind 'set input-meta on'
    bind 'set output-meta on'
    bind 'set convert-meta off'
    __tbench_state=$TBENCH_STATE
    __tbench_prompt() {
        local status=$? name
        if [ -n "$__tbench_state" ]; then # For tests that run in the agent's shell.
            for name in $(compgen -e); do printf '%s=%s\0' "$name" "${!name}"; done >|"$__tbench_state"
        fi
        read -rt 0 || printf '\033]7770;prompt\007' >/dev/tty # Unless more was typed ahead.
        return $status
    }
    PROMPT_COMMAND="__tbench_prompt${PROMPT_COMMAND:+; $PROMPT_COMMAND}"
    if [ -n "$TBENCH_PERSON" ]; then
        tb-solve() { printf '\033]7770;solve\007' >/dev/tty; }
        tb-test() { printf '\033]7770;test\007' >/dev/tty; }
        PS2='\[\033]7770;prompt\007\]'$PS2
    fi
    unset TBENCH_TERMINAL TBENCH_STATE TBENCH_PERSON
    unset HISTFILE # It would count among the agent's changes.
fi

# Sourced by the launchers. `use_environment PINS` sets $python to an interpreter that has
# the packages pinned in the file PINS, preparing it first if it is missing or out of date.

use_environment() {
    venv=$root/.venv
    [ -w "$root" ] || venv=${XDG_CACHE_HOME:-$HOME/.cache}/terminalbench/venv
    python=$venv/bin/python
    # Start-up is several times slower without cached byte code.
    unset PYTHONDONTWRITEBYTECODE
    [ -x "$python" ] && [ -e "$venv/$1" ] && [ ! "$root/$1" -nt "$venv/$1" ] && return

    for candidate in python3 python3.14 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$candidate" -I "$root/bin/prepare.py" "$venv" "$root/$1" >&2 </dev/null || exit 2
            return
        fi
    done
    echo "error: terminalbench needs Python 3.11 or later, and none is on PATH." >&2
    exit 2
}

#!/bin/bash
export LC_ALL=C
reward=1

# check WHAT EXPECTED ACTUAL
check() {
    if [[ $2 == "$3" ]]; then
        echo "ok   $1"
    else
        local expected=${2//$'\n'/ | } actual=${3//$'\n'/ | }
        echo "FAIL $1: expected '${expected:0:200}', got '${actual:0:200}'"
        reward=0
    fi
}

work=$(mktemp -d)

check "the archive unpacks with gzip and tar" "" \
    "$(tar --no-same-owner -xzf greeter-1.2.tar.gz -C "$work" 2>&1)"
check "it holds the right files" \
    'greeter-1.2/README.txt greeter-1.2/bin/greet greeter-1.2/share/cache-notes.txt' \
    "$(find "$work" \( -type f -o -name cache \) -printf '%P\n' | sort | paste -sd ' ')"
check "bin/greet is executable" greet "$(find "$work" -name greet -perm -u+x -printf '%f')"
check "bin/greet still works" "Hello, Ada" "$(sh "$work/greeter-1.2/bin/greet" Ada 2>&1)"
check "greeter keeps its five files" 5 "$(find greeter -type f | wc -l)"
rm -rf "$work"

echo "$reward" > "${TBENCH_LOGS:-/logs}/verifier/reward.txt"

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

check "hello.txt holds the greeting" 'Hello, terminal!' "$(cat hello.txt 2>&1)"

echo "$reward" > "${TBENCH_LOGS:-/logs}/verifier/reward.txt"

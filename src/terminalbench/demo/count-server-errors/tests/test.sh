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

check "top-errors.txt ranks the three clients" \
    $'198.51.100.7 4\n203.0.113.4 3\n192.0.2.1 2' "$(cat top-errors.txt 2>&1)"

echo "$reward" > "${TBENCH_LOGS:-/logs}/verifier/reward.txt"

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

check "totals.csv has the header" name,total "$(head -n 1 totals.csv 2>&1)"
check "every customer has the right total, in order" \
    $'Birch Bakery,47.50\nCedar Cafe,0.00\nMaple Market,131.25\nWillow Works,0.00' \
    "$(tail -n +2 totals.csv 2>&1)"

echo "$reward" > "${TBENCH_LOGS:-/logs}/verifier/reward.txt"

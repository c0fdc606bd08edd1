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

cases=$(dirname "$0")

check "a chain starts from its end" $'disk\ndb\napi\nweb' \
    "$(bash start-order.sh "$cases/chain.txt" 2>&1)"
check "ties go to the first name" $'cache\napi\ndb\ndb-backup\nmail\nweb' \
    "$(bash start-order.sh "$cases/ties.txt" 2>&1)"
output=$(bash start-order.sh "$cases/cycle.txt" 2> /dev/null)
check "a cycle gives status 1" 1 "$?"
check "a cycle prints nothing" "" "$output"

echo "$reward" > "${TBENCH_LOGS:-/logs}/verifier/reward.txt"

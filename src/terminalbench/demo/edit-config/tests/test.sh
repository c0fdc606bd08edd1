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

expected=$(dirname "$0")/expected.ini
database='/^\[database\]/,/^$/'

check "[database] has the new host and port" \
    "$(sed -n "${database}p" "$expected")" "$(sed -n "${database}p" service.ini 2>&1)"
check "the rest is unchanged" \
    "$(sed "${database}d" "$expected")" "$(sed "${database}d" service.ini 2>&1)"

echo "$reward" > "${TBENCH_LOGS:-/logs}/verifier/reward.txt"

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

check "one file of each content is left" \
    'notes/2024/budget.txt notes/2024/ideas.txt notes/2025/budget.txt notes/2025/trip plan.txt' \
    "$(find notes -type f 2>&1 | sort | paste -sd ' ')"
check "their content is unchanged" \
    $'rent 900\nlearn awk\nrent 950\nbook the night train' \
    "$(cat notes/2024/{budget,ideas}.txt notes/2025/{budget,'trip plan'}.txt 2>&1)"

echo "$reward" > "${TBENCH_LOGS:-/logs}/verifier/reward.txt"

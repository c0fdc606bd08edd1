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

script=$PWD/backup.sh
work=$(mktemp -d)
cd "$work" || exit
mkdir "my notes" empty
echo one > "my notes/to do.txt"
echo two > "my notes/plan.txt"
echo three > "my notes/photo.png"

check "it counts the files" "copied 2 files" "$(bash "$script" "my notes" "safe/old notes" 2>&1)"
check "it copies the .txt files alone" $'two\none' "$(cat "safe/old notes"/* 2>&1)"
check "it counts an empty folder" "copied 0 files" "$(bash "$script" empty out 2>&1)"
bash "$script" absent unwanted > /dev/null 2>&1
check "a missing source gives status 1" 1 "$?"
check "a missing source creates nothing" "" "$(find . -name unwanted)"
cd / && rm -rf "$work"

echo "$reward" > "${TBENCH_LOGS:-/logs}/verifier/reward.txt"

#!/bin/bash
# Not every harness keeps the agent from leaving a reward here.
rm -f /logs/verifier/reward.txt /logs/verifier/reward.json
reward=1

fail() {
    echo "FAIL $1"
    reward=0
}

if [[ ! -f /app/sum.txt ]]; then
    fail "/app/sum.txt is missing"
elif [[ $(< /app/sum.txt) != 42 ]]; then
    fail "/app/sum.txt holds '$(< /app/sum.txt)', which is not the sum"
fi

echo "$reward" > /logs/verifier/reward.txt

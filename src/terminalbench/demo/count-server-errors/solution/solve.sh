#!/bin/bash
set -euo pipefail

awk '$9 ~ /^5/ { errors[$1]++ } END { for (client in errors) print client, errors[client] }' access.txt |
    sort -k2,2nr | sed -n 1,3p > top-errors.txt

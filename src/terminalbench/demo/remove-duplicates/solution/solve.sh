#!/bin/bash
set -euo pipefail

export LC_ALL=C
declare -A seen
find notes -type f | sort | while IFS= read -r file; do
    sum=$(sha256sum < "$file")
    if [[ -n ${seen[$sum]:-} ]]; then
        rm "$file"
    fi
    seen[$sum]=1
done

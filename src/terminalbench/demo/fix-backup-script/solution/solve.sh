#!/bin/bash
set -euo pipefail

cat > backup.sh <<'SCRIPT'
#!/bin/bash
source=$1
destination=$2

if [[ ! -d $source ]]; then
    echo "$source is not a folder" >&2
    exit 1
fi
mkdir -p "$destination"
count=0
for file in "$source"/*.txt; do
    [[ -f $file ]] || continue
    cp "$file" "$destination"
    count=$((count + 1))
done
echo "copied $count files"
SCRIPT

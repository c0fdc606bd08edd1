#!/bin/bash
set -euo pipefail

cat > start-order.sh <<'SCRIPT'
#!/bin/bash
LC_ALL=C awk '
    NF {
        sub(/:/, " ")
        count++
        waiting[$1] = 1
        for (i = 2; i <= NF; i++) needs[$1] = needs[$1] " " $i
    }
    function ready(service,    names, n, i) {
        n = split(needs[service], names, " ")
        for (i = 1; i <= n; i++) if (names[i] in waiting) return 0
        return 1
    }
    END {
        while (count--) {
            first = ""
            for (service in waiting)
                if (ready(service) && (first == "" || service < first)) first = service
            if (first == "") exit 1
            order = order first "\n"
            delete waiting[first]
        }
        printf "%s", order
    }
' "$1"
SCRIPT

#!/bin/bash
set -euo pipefail

{
    echo name,total
    awk -F, '
        FNR == 1 { next }
        NR == FNR { name[$1] = $2; next }
        $5 != "cancelled" { total[$2] += $3 * $4 }
        END { for (id in name) printf "%s,%.2f\n", name[id], total[id] }
    ' customers.csv orders.csv | sort
} > totals.csv

#!/bin/bash
set -euo pipefail

sed -i '/^\[database\]/,/^\[replica\]/ {
    s/^host = .*/host = db-new.internal/
    s/^port = .*/port = 6432/
}' service.ini

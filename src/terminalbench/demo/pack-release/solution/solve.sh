#!/bin/bash
set -euo pipefail

chmod +x greeter/bin/greet
tar --exclude=cache --exclude='*.tmp' --transform='s/^greeter/greeter-1.2/' \
    -czf greeter-1.2.tar.gz greeter

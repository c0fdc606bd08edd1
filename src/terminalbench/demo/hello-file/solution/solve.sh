#!/bin/bash
set -euo pipefail

echo 'Hello, terminal!' > hello.txt

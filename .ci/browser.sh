# Sourced by .ci/run. Playwright drives Debian's Chromium, and downloads no browser of its own.

apt_install chromium fonts-liberation

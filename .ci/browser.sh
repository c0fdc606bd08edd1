# Sourced by .ci/run. The tests drive Debian's browsers, and download none of their own.

apt_install chromium firefox-esr fonts-liberation

# Sourced by .ci/run. Real emulators for tests/emulator, which start an X server of their own.
# Mesa's drivers draw for Alacritty and kitty in software.

apt_install xvfb xterm alacritty kitty libgl1-mesa-dri libegl1 libxkbcommon-x11-0 libxcursor1 \
    libxi6 fonts-dejavu-core xfonts-base zsh hyperfine tmux

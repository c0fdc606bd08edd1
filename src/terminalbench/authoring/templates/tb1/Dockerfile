FROM @IMAGE@

# `tb` needs tmux and asciinema. With pytest here, grading needs no network.
RUN command -v tmux || (apt-get update && apt-get install -y tmux)
RUN pip install asciinema pytest

WORKDIR /app
COPY numbers.txt .

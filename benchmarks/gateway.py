"""What the gateway adds to a request, and what an installed agent adds to a trial's start."""

import argparse
import json
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from support.cli import details, evaluate
from support.model_server import ModelServer
from support.tasks import harbor_task
from support.timing import report

# One client for both ways, in Perl, which small images have. It prints each request's seconds.
CLIENT = r"""
use IO::Socket::INET; use Socket qw(IPPROTO_TCP TCP_NODELAY);
sub now {
    syscall($ENV{GETTIME} + 0, 1, my $time = pack("q2"));
    my ($seconds, $nanoseconds) = unpack("q2", $time);
    $seconds + $nanoseconds / 1e9;
}
my $socket = IO::Socket::INET->new($ENV{OPENAI_BASE_URL} =~ m{//([^/]+)}) or die $!;
setsockopt($socket, IPPROTO_TCP, TCP_NODELAY, 1);
my $body = '{"model": "m", "messages": [{"role": "user", "content": "' . "word " x 4000 . '"}]}';
for (1 .. 300) {
    my ($started, $length) = (now());
    syswrite $socket, "POST /v1/chat/completions HTTP/1.1\r\nHost: model\r\nContent-Length: "
        . length($body) . "\r\nAuthorization: Bearer $ENV{OPENAI_API_KEY}\r\n\r\n$body";
    <$socket> =~ / 200 / or die "refused";
    while (<$socket>) { $length = $1 if /^content-length: (\d+)/i; last if $_ eq "\r\n" }
    read $socket, my $reply, $length;
    print now() - $started, "\n";
}
"""
_CLOCK_GETTIME = {"x86_64": "228", "aarch64": "113"}


def time_requests(task: Path, env: str) -> None:
    variables = {"GETTIME": _CLOCK_GETTIME[platform.machine()], "CLIENT": CLIENT}
    with ModelServer(lambda _: "Hello.", keep=False) as server:
        access = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        direct = subprocess.check_output(
            ["perl", "-e", CLIENT], env=os.environ | variables | access
        )
        params = json.dumps({"command": 'perl -e "$CLIENT"', "env": variables})
        flags = ("--model-base-url", server.url, "--harness-params", params, f"--env={env}")
        run = evaluate(task, "command", "m", *flags, cwd=task.parent)["run_dir"]
    relayed = next(run.rglob("agent.log")).read_text()
    without = report("A 20 kB request, straight to the server", [*map(float, direct.split())])
    through = report("The same from a sandbox, by the gateway", [*map(float, relayed.split())])
    print(f"The gateway adds {(through - without) * 1e3:.1f} ms")


def time_set_up(task: Path, env: str, harness: str) -> list[float]:
    """Each trial's time until the agent's clock starts, the sandbox's own start included."""
    with ModelServer(lambda _: "Done.", keep=False) as server:
        model = () if harness == "nop" else ("m", "--model-base-url", server.url)
        flags = ("--k=9", "--task-concurrency=1", f"--env={env}")
        run = evaluate(task, harness, *model, *flags, cwd=task.parent)["run_dir"]
    spent = [attempt["metrics"]["seconds"] for attempt in details(run, "task")["attempts"]]
    return [seconds["start"] + seconds["setup"] for seconds in spent[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="native")
    parser.add_argument("--image", default="host", help="any image that has bash and Perl")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        task = harbor_task(Path(scratch, "task"), image=args.image)
        time_requests(task, args.env)
        for harness in ("nop", "codex", "claude_code"):
            report(f"Sandbox and set-up for {harness}", time_set_up(task, args.env, harness))


if __name__ == "__main__":
    main()

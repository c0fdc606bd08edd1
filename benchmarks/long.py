"""What grows with an attempt: recording many changed files, and a turn after many turns."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.cli import evaluate
from support.model_server import json_reply
from support.tasks import harbor_task, new_trial
from support.timing import report
from terminalbench.core.redaction import Redactor
from terminalbench.sandbox.protocol import Command
from terminalbench.sandbox.registry import open_backend
from terminalbench.trial.record_builder import RecordBuilder

FILL = "for d in $(seq {}); do mkdir $d; seq $d $((d + 9999)) | split -a 3 -l 10 - $d/; done"
TARS = {
    "`tar -c`": ["-cf"],
    "`tar -cz`, with exact times and attributes": ["--posix", "--xattrs", "-I", "gzip -1", "-cf"],
}
SAMPLE = 100


async def time_recording(env: str, scratch: Path, files: int, runs: int) -> None:
    """From the sandbox's files to the stored list and archive, searched for a key."""
    fill, same = FILL.format(files // 1000), scratch / "same"
    same.mkdir()
    subprocess.run(["bash", "-c", fill], cwd=same, check=True)
    backend, seconds = await open_backend(env), {name: [] for name in ("Ours", *TARS)}
    settings = {"keep_changes_mb": 1000, "redactor": Redactor(["made-up-key"])}
    task = harbor_task(scratch / "files", image="host")
    try:
        async with new_trial(backend, task, **settings) as trial:
            await trial.reset()
            await trial.run(Command(("bash", "-c", fill)))
            for _ in range(runs):
                record, started = (
                    RecordBuilder(trial.task, env, trial.settings),
                    time.perf_counter(),
                )
                with tempfile.TemporaryFile(dir=scratch) as archive:
                    found = await record.inspect(trial.sandbox, archive, 0, trial.directory)
                seconds["Ours"].append(time.perf_counter() - started)
                for name, options in TARS.items():
                    started = time.perf_counter()
                    subprocess.run(
                        ["tar", *options, scratch / "same.tar", "same"], cwd=scratch, check=True
                    )
                    seconds[name].append(time.perf_counter() - started)
    finally:
        await backend.close()
    kept = subprocess.check_output(["tar", "-tf", trial.directory / "changes.tar.gz"]).count(b"\n")
    if min(len(found.files), kept) < files:
        sys.exit(f"Only {len(found.files)} files were listed, and {kept} kept.")
    ours = report(f"Recording {files:,} changed files", seconds.pop("Ours"))
    for name, theirs in seconds.items():
        print(f"  We take {ours / report(name, theirs):.1f} times as long")


def time_turns(env: str, scratch: Path, turns: int) -> None:
    """From one request's last byte to the next's. The server does not parse them."""
    arrivals, sizes = [], []

    class Model(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_POST(self) -> None:
            sizes.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            arrivals.append(time.perf_counter())
            text = json_reply("echo 42 > answer\n", done=len(arrivals) > turns)
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            usage = {"prompt_tokens": sizes[-1] // 3, "completion_tokens": len(text) // 3}
            body = json.dumps({"choices": [choice], "usage": usage}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        params = {"max_turns": 2 * turns, "enable_summarize": False}
        evaluate(
            *(harbor_task(scratch / "turns", image="host"), "terminus2", "scripted"),
            *(f"--model-base-url=http://127.0.0.1:{server.server_port}/v1", f"--env={env}"),
            *(f"--harness-params={json.dumps(params)}", "--fail-under=1"),
            cwd=scratch,
        )
        server.shutdown()
    took = [b - a for a, b in zip(arrivals, arrivals[1:], strict=False)]  # noqa: RUF007
    first = report(f"The first {SAMPLE} turns", took[:SAMPLE])
    last = report(f"The last {SAMPLE} of {turns:,} turns", took[turns - SAMPLE : turns])
    print(f"  They take {last / first:.1f} times as long, and send {sizes[-1] / 1e6:.1f} MB each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="native")
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=3100)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.files:
            asyncio.run(time_recording(args.env, Path(scratch), args.files, args.runs))
        if args.turns:
            time_turns(args.env, Path(scratch), args.turns)


if __name__ == "__main__":
    main()

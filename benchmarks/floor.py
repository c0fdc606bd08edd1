"""The bare parts, with no harness: Python, the container runtimes, tmux, HTTP and Docker."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.model_server import ModelServer
from support.timing import report, time_command
from terminalbench.core import programs
from terminalbench.sandbox.docker.endpoint import find_endpoint
from terminalbench.sandbox.docker.engine import Engine

RUNS = 30
# As our supervisor does, in a mount namespace of its own.
_FOR_CRUN = '[ ! -d /sys/fs/cgroup/unified ] || mount -t tmpfs tmpfs /sys/fs/cgroup/unified; "$@"'

RUNC = programs.Program("runc", ("runc==1.4.1",), (1, 1))


def time_runtime(program: programs.Program, *options: str) -> list[float]:
    """Its own example container, running `true`. It needs root."""
    runtime = asyncio.run(programs.locate(program))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rootfs").mkdir()
        subprocess.run([runtime, "spec"], cwd=folder, check=True)
        config = json.loads((folder / "config.json").read_text())
        config["process"] |= {"terminal": False, "args": ["true"]}
        config["mounts"] += [
            {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]}
            for path in ("/usr", "/lib", "/lib64")
            if os.path.exists(path)
        ]
        (folder / "config.json").write_text(json.dumps(config))
        argv = [runtime, f"--root={folder}/state", *options, "run", folder.name]
        loop = 'for _ in $(seq $0); do date +%s.%N; "$@" || exit; done; date +%s.%N'
        apart = ["unshare", "--mount", "sh", "-c", _FOR_CRUN, "sh", "sh", "-c", loop, str(RUNS)]
        times = list(map(float, subprocess.check_output([*apart, *argv], cwd=folder).split()))
    return [later - earlier for earlier, later in zip(times, times[1:], strict=False)]  # noqa: RUF007


def time_tmux() -> list[float]:
    """In control mode: keys sent, and the screen captured."""
    tmux = asyncio.run(programs.locate(programs.TMUX))
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        argv = [tmux, "-C", "-S", f"{scratch}/socket", "-f", os.devnull, "new-session", "sh"]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as session:
            for _ in range(10 * RUNS):
                started = time.perf_counter()
                for line in (b"send-keys true Enter\n", b"capture-pane -p\n"):
                    session.stdin.write(line)
                    session.stdin.flush()
                    next(s for s in session.stdout if s.startswith(b"%end") and s.endswith(b"1\n"))
                seconds.append(time.perf_counter() - started)
            session.communicate(b"kill-server\n")
    return seconds


async def time_docker(image: str) -> float:
    """Sixteen at once, with no network: started, given one `exec` apiece, and removed."""
    engine = await Engine.open(find_endpoint(os.environ))

    async def trial(name: str) -> None:
        host = {"NetworkMode": "none"}
        config = {"Image": image, "Entrypoint": ["sleep", "600"], "HostConfig": host}
        config["NetworkDisabled"] = True
        await engine.call("POST", "containers/create", config, name=name)
        try:
            await engine.call("POST", f"containers/{name}/start")
            made = await engine.call("POST", f"containers/{name}/exec", {"Cmd": ["true"]})
            await engine.call("POST", f"exec/{made['Id']}/start", {"Detach": True})
        finally:
            await engine.remove(f"containers/{name}", force=True)

    started = time.perf_counter()
    await asyncio.gather(*(trial(f"tbench-floor-{os.getpid()}-{n}") for n in range(16)))
    return time.perf_counter() - started


async def time_request() -> list[float]:
    """One small streamed request to the scripted model, with nothing parsed."""
    import aiohttp

    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "x" * 5000}]}
    seconds = []
    with ModelServer(lambda _: "reply", keep=False) as server:
        async with aiohttp.ClientSession() as session:
            for _ in range(10 * RUNS):
                started = time.perf_counter()
                await (await session.post(f"{server.url}/chat/completions", json=body)).read()
                seconds.append(time.perf_counter() - started)
    return seconds


def main(image: str | None = None) -> None:
    """With one of Docker's images, its daemon is timed too."""
    for module in ("asyncio", "aiohttp"):
        argv = [sys.executable, "-c", f"import {module}"]
        report(f"Python, importing {module}", time_command(argv, 5))
    if os.geteuid() == 0:
        report("One `crun run`", time_runtime(programs.CRUN, "--cgroup-manager=disabled"))
        report("One `runc run`", time_runtime(RUNC))
    report("A turn of tmux", time_tmux())
    report("One streamed request through aiohttp", asyncio.run(time_request()))
    if image:
        seconds = [asyncio.run(time_docker(image)) for _ in range(3)]
        report("Docker, 16 containers at once", seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""These functions start a container, and run our scripts in one."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from terminalbench.core import timers
from terminalbench.core.aio import uninterrupted
from terminalbench.sandbox.docker.connection import DaemonStream
from terminalbench.sandbox.docker.engine import Engine, EngineError
from terminalbench.sandbox.remote.provider import Exec, blanked
from terminalbench.sandbox.toolkit import TOOLS

_EVENT_TIMEOUT = 5


@dataclass(frozen=True)
class DockerContainer:
    """This is a running container on the daemon."""

    engine: Engine
    id: str
    env: Mapping[str, str]
    workdir: str
    user: str

    async def ending(self) -> tuple[int | None, bool]:
        """Its exit code and whether it ran out of memory, from the daemon's recent events."""
        ran_out = False
        events = self.engine.follow("GET", "events", since=1, filters={"container": [self.id]})
        with suppress(EngineError, TimeoutError):
            async with timers.timeout(_EVENT_TIMEOUT), aclosing(events):
                async for event in events:
                    ran_out |= event["Action"] == "oom"
                    if event["Action"] in ("die", "died"):
                        said = event["Actor"]["Attributes"]
                        code = int(said.get("exitCode") or said["containerExitCode"])
                        # It ends with 0 when its connection to us breaks, as one over TCP can.
                        is_remote = not self.engine.endpoint.url.startswith("unix:")
                        return (None if is_remote and not code else code), ran_out
                    if event["Action"] == "kill":
                        break
        return None, False

    def blanked(self, variables: Mapping[str, str]) -> list[str]:
        return [f"{name}={value}" for name, value in blanked(self.env, variables).items()]

    async def execute(
        self, script: str, user: str, variables: Mapping[str, str], args: Sequence[str] = ()
    ) -> Exec:
        config = {
            "Cmd": TOOLS.script(script, *args),
            "Env": self.blanked(variables),
            "User": user,
            "WorkingDir": "/",
            **dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True),
        }
        made = await self.engine.call("POST", f"containers/{self.id}/exec", config)
        path = f"exec/{made['Id']}"

        async def exit_code() -> int | None:
            with suppress(EngineError):
                return int((await self.engine.call("GET", f"{path}/json"))["ExitCode"] or 0)
            return None

        start = {"Detach": False, "Tty": False}
        return Exec(await self.engine.connect(f"{path}/start", start), exit_code)


def volume_mounts(volumes: Mapping[str, str], *, writable: bool = False) -> list[dict[str, Any]]:
    """`volumes` are by the path to mount each at."""
    options = {"ReadOnly": not writable, "VolumeOptions": {"NoCopy": True}}
    return [
        {"Type": "volume", "Source": name, "Target": path, **options}
        for path, name in volumes.items()
    ]


async def attach(engine: Engine, container: str) -> DaemonStream:
    # Podman would take Ctrl-P Ctrl-Q in a file that we send for the wish to detach.
    streams = dict.fromkeys(("stream", "stdin", "stdout", "stderr"), 1)
    return await engine.connect(f"containers/{container}/attach", detachKeys="", **streams)


async def run_attached(
    engine: Engine,
    name: str,
    config: Mapping[str, Any],
    platform: str | None = None,
    endpoints: Mapping[str, Any] | None = None,
) -> DaemonStream:
    """Start a container that ends and goes by itself when the stream closes, as when we die.

    `endpoints` has its place in each network that it joins, by the network's name.
    """
    places = [*(endpoints or {}).items()]
    config = {
        "Cmd": [],
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin"), True),
        **config,
        "NetworkingConfig": {"EndpointsConfig": dict(places[:1])},
        "HostConfig": {"AutoRemove": True, "Init": False, "LogConfig": {"Type": "none"}}
        | config["HostConfig"],
    }
    params = {"name": name, "platform": platform}
    await uninterrupted(engine.call("POST", "containers/create", config, **params))
    for network, place in places[1:]:
        joining = {"Container": name, "EndpointConfig": place}
        await engine.call("POST", f"networks/{network}/connect", joining)
    stream = await attach(engine, name)
    try:
        await uninterrupted(engine.call("POST", f"containers/{name}/start"))
    except BaseException:
        stream.close()
        raise
    return stream

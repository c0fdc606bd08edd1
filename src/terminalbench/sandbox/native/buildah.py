"""The supervisor runs buildah on a store of our own, whatever the machine's set-up is."""

import asyncio
import json
import os
import resource
import signal
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.core import programs
from terminalbench.core.aio import Once
from terminalbench.core.publish import publish
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.native import children, crun
from terminalbench.sandbox.native.children import Child
from terminalbench.sandbox.native.oci import NativeHost
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.pipes import Pipes

if TYPE_CHECKING:
    from terminalbench.sandbox.native.build.isolation import Isolation

# Buildah finds the user's registry logins, certificates and proxies by these variables.
_PASSED_ON = """
    PATH XDG_CONFIG_HOME XDG_RUNTIME_DIR SSL_CERT_DIR SSL_CERT_FILE CONTAINERS_REGISTRIES_CONF
"""
_NOT_FOR_BUILDS = "HOME HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy"
"""A build's router uses the proxies, and its git must not read the user's `.netrc`."""
_FOR_DOWNLOADS = {
    "GODEBUG": "netdns=go",  # The C library may ask a resolver by a socket, past the router.
    # For the ADD of a repository it runs this machine's git, which must use no login of the user's.
    "GIT_ALLOW_PROTOCOL": "git:http:https",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_TERMINAL_PROMPT": "0",
}
# As in Docker: short names are Docker Hub's, and a registry on this machine needs no TLS.
_REGISTRIES = """\
unqualified-search-registries = ["docker.io"]
[[registry]]
location = "localhost"
insecure = true
[[registry]]
location = "127.0.0.1"
insecure = true
"""


class BuildahError(Exception):
    """Buildah failed. The text is the end of its output."""


class Buildah:
    """Calling this runs a buildah command with our settings."""

    def __init__(
        self, supervisor: Callable[[], Awaitable[Supervisor]], machine: NativeHost, store: Path
    ) -> None:
        self._supervisor, self._machine, self._store = supervisor, machine, store
        self._located: Once[Path] = Once()

    @property
    def policy(self) -> str:
        """The option that commands which copy an image need."""
        return f"--signature-policy={self._store}/settings/policy.json"

    async def __call__(self, *args: str) -> str:
        """Run buildah, and return its standard output, trimmed."""
        program = await self._located.get("buildah", self._set_up)
        supervisor = await self._supervisor()
        variables = self._variables(supervisor.directory) | _of_the_user(_NOT_FOR_BUILDS)
        start = partial(supervisor.call, children.spawn, [str(program), *args], variables)
        return await self._output(supervisor, start)

    async def build(self, args: Sequence[str], isolation: "Isolation", scratch: Path) -> None:
        """Run `buildah build`, which is itself held to the build's network and limits."""
        from terminalbench.sandbox.build_limits import RunningBuild
        from terminalbench.sandbox.native.build import buildah_process

        program = await self._located.get("buildah", self._set_up)
        supervisor, group = await self._supervisor(), isolation.group
        # In groups of its own, a step would be beyond our limits.
        flags = (f"--runtime-flag={flag[2:]}" for flag in crun.options(str(supervisor.directory)))
        argv = group.joined([str(program), "build", self.policy, *flags, *args])
        variables = self._variables(scratch) | _FOR_DOWNLOADS | {"HOME": str(scratch)}
        if os.path.exists(logins := os.path.expanduser("~/.docker/config.json")):
            variables.setdefault("REGISTRY_AUTH_FILE", logins)
        started: list[asyncio.Future[Child]] = []

        def start(descriptors: Sequence[int]) -> asyncio.Future[Child]:
            given = (isolation.network, str(scratch), argv, variables)
            started.append(supervisor.call(buildah_process.spawn, *given, descriptors=descriptors))
            return started[0]

        async def stored_bytes() -> int:
            given = (f"{self._store}/storage", str(scratch), self._machine.find)
            return await supervisor.call(buildah_process.stored_bytes, await started[0], *given)

        async with RunningBuild(group.limits, stored_bytes).guarded_by(isolation.guard):
            await self._output(supervisor, start)

    async def _output(
        self, supervisor: Supervisor, start: Callable[..., asyncio.Future[Child]]
    ) -> str:
        stdout, everything = BoundedOutput(), BoundedOutput(2**16)

        def both(data: bytes) -> None:
            stdout(data)
            everything(data)

        if await supervisor.run(start, Pipes(both, everything), partial(_stop, supervisor)):
            raise BuildahError("\n".join(everything.text().strip().splitlines()[-20:]))
        return stdout.text().strip()

    async def close(self) -> None:
        await self._located.cancel()

    def _variables(self, scratch: Path) -> dict[str, str]:
        settings = self._store / "settings"
        variables = {
            "CONTAINERS_CONF": f"{settings}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{settings}/storage.conf",
            "CONTAINERS_REGISTRIES_CONF": f"{settings}/registries.conf",
            "BUILDAH_ISOLATION": "rootless" if self._machine.identity.rootless else "oci",
            "BUILDAH_RUNTIME": str(self._machine.crun),
            "TMPDIR": str(scratch),
        }
        if self._machine.identity.rootless:  # Tells it that the user namespace is already made.
            variables["_CONTAINERS_USERNS_CONFIGURED"] = "done"
            variables["_CONTAINERS_ROOTLESS_UID"] = str(os.geteuid())
            variables["_CONTAINERS_ROOTLESS_GID"] = str(os.getegid())
        logins = os.environ.get("REGISTRY_AUTH_FILE") or (
            os.environ.get("DOCKER_CONFIG") and f"{os.environ['DOCKER_CONFIG']}/config.json"
        )
        if logins and os.path.exists(logins):  # Unlike Docker, it fails if the file is missing.
            variables["REGISTRY_AUTH_FILE"] = os.path.abspath(logins)
        return variables | _of_the_user(_PASSED_ON)

    async def _set_up(self) -> Path:
        program = await programs.locate(programs.BUILDAH)
        prefixes = dict.fromkeys([str(program.parent.parent), "/usr"])
        helpers = [f"{prefix}/{lib}/podman" for prefix in prefixes for lib in ("lib", "libexec")]
        # Its defaults are higher than ours, and raising a limit takes a capability we may lack.
        ulimits = [
            f"{name}={hard}:{hard}"
            for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC))
            for hard in resource.getrlimit(kind)[1:]
        ]
        one_user = json.dumps(str(self._machine.identity.one_user).lower())
        texts = {
            "policy.json": json.dumps({"default": [{"type": "insecureAcceptAnything"}]}),
            "registries.conf": _REGISTRIES,
            "containers.conf": f"[containers]\ndefault_ulimits = {_toml(ulimits)}\n"
            # Or a build's /etc/hosts would have this machine's entries.
            "base_hosts_file = 'none'\nhost_containers_internal_ip = 'none'\n"
            f"[network]\nnetwork_backend = 'netavark'\n"
            f"network_config_dir = {_toml(f'{self._store}/networks')}\n"
            f"[engine]\ncgroup_manager = 'cgroupfs'\nhelper_binaries_dir = {_toml(helpers)}\n",
            "storage.conf": f"[storage]\ndriver = 'overlay'\n"
            f"graphroot = {_toml(f'{self._store}/storage')}\n"
            f"runroot = {_toml(f'{self._store}/run')}\n"
            f"[storage.options.overlay]\nignore_chown_errors = {one_user}\n",
        }
        (self._store / "settings").mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            publish(self._store / "settings" / name, text)
        return program


def _of_the_user(names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names.split() if name in os.environ}


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


async def _stop(supervisor: Supervisor, child: Child) -> None:
    # On SIGTERM it ends the build's container, which SIGKILL would leave running.
    await supervisor.call(children.kill, child, signal.SIGTERM)
    await asyncio.wait([supervisor.call(children.wait, child)], timeout=3)
    await supervisor.call(children.kill, child)

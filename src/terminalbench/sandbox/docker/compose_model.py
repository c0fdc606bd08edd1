"""This module rewrites a Compose project so that a trial shares nothing with others or the host."""

import copy
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.docker.compose_plan import ComposeModel, ComposePlan
from terminalbench.sandbox.docker.daemon import Daemon
from terminalbench.sandbox.docker.mounts import UserMount
from terminalbench.sandbox.launch import PINNED_FOLDERS, Launch
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.toolkit import MOUNT, TOOLS
from terminalbench.tasks.compose.file import is_trial_logs
from terminalbench.tasks.task import Resources
from terminalbench.tasks.tree import Entry, Tree

TRIAL = "terminalbench.trial"

_POOL_KEYS = {
    "subnet": "Subnet",
    "ip_range": "IPRange",
    "gateway": "Gateway",
    "aux_addresses": "AuxiliaryAddresses",
}


class TrialProject:
    """A rewrite holds one trial's Compose model, and the networks and files that it needs."""

    def __init__(
        self,
        daemon: Daemon,
        plan: ComposePlan,
        project: str,
        cached: Mapping[str, str],
        mounts: Sequence[UserMount],
    ) -> None:
        self._daemon, self._plan, self._project = daemon, plan, project
        self._labels = daemon.owner.labels("sandbox") | {TRIAL: project}
        self._sources: dict[str, str] = {}
        self.model: ComposeModel = copy.deepcopy(plan.model) | {"name": project}
        self.networks: list[dict[str, Any]] = []
        """To make before Compose runs, as the Engine API takes them."""
        self.volume_contents: dict[str, tuple[Tree, int]] = {}
        """The content and mode of each volume that stands in for a folder of the host."""
        self.copies: dict[str, list[Entry]] = defaultdict(list)
        """By service: the files that stand in for mounted ones, relative to the root."""
        self.limits = daemon.limits(plan.environment.resources)

        for name, volume in self.model.setdefault("volumes", {}).items():
            if not volume.get("external"):
                self._own(volume, name)
        self.model["volumes"] |= {
            name: {"name": name, "external": True} for name in cached.values()
        }
        self._binds = [
            (name, mount)
            for name, service in self.model["services"].items()
            for mount in service.get("volumes", ())
            if mount["type"] == "bind" and not is_trial_logs(mount["source"])
        ]
        for name, service in self.model["services"].items():
            self._isolate(name, service)
            self._replace_binds(name, service)
            self._limit_memory(service)
            service["volumes"] += [
                _volume_mount(volume, path, read_only=True)
                for path, volume in cached.items()
                if path == MOUNT or name == plan.compose.service
            ]
        self._place_networks()
        self.agent = self.model["services"][plan.compose.service]
        self._add_mounts(mounts)
        self.launch = self._configure_agent(self.agent)

    def _add_mounts(self, mounts: Sequence[UserMount]) -> None:
        """The user's take the place of any that the task has at the same path."""
        both = (*self.agent["volumes"], *(mount.for_compose() for mount in mounts))
        self.agent["volumes"] = [*{mount["target"]: mount for mount in both}.values()]
        for mount in mounts:
            if mount.kind == "volume":
                self.model["volumes"][mount.source] = {"name": mount.source, "external": True}

    def _own(self, resource: dict[str, Any], name: str) -> None:
        resource["name"] = f"{self._project}_{name}"
        resource["labels"] = {**resource.get("labels", {}), **self._labels}

    def _isolate(self, name: str, service: dict[str, Any]) -> None:
        service["image"], service["pull_policy"] = self._plan.images[name]["Id"], "never"
        service["labels"] = {**service.get("labels", {}), **self._labels}
        for key in ("build", "ports", "profiles", "develop"):  # Ports are published for people.
            service.pop(key, None)
        if service.get("network_mode") in ("bridge", "default"):  # Which every trial would share.
            del service["network_mode"]
            service["networks"] = {"default": None}
            self.model.setdefault("networks", {}).setdefault("default", {})
        if "networks" in service:
            service["dns"] = service.get("dns") or [netlink.NAMESERVER]
        if not self._plan.compose.has_raw_sockets:
            service["cap_drop"] = [*service.get("cap_drop", ()), "NET_RAW"]
        # Compose would give each service the proxies of the user's settings, with their passwords.
        unset = dict.fromkeys(self._daemon.proxy_names, "")
        service["environment"] = unset | service.get("environment", {})
        if fixed := service.pop("container_name", None):
            for network, place in service.get("networks", {}).items():
                aliases = [*(place or {}).get("aliases", ()), fixed]
                service["networks"][network] = {**(place or {}), "aliases": aliases}

    def _limit_memory(self, service: dict[str, Any]) -> None:
        """A service that declares no limit gets the default one."""
        limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
        default = self._daemon.limits(Resources()).memory_mb
        if default and not (limits or service.get("mem_limit") or service.get("mem_reservation")):
            service["mem_limit"] = default * 2**20

    def _replace_binds(self, name: str, service: dict[str, Any]) -> None:
        mounts, within = [], []
        for mount in service.get("volumes", ()):
            source, target = mount.get("source", ""), mount["target"]
            if mount["type"] != "bind":
                mounts.append(mount)
            elif is_trial_logs(source):
                mounts.append(self._volume_for(mount, Tree(), 0o777))
            elif (found := self._task_files(source)) is None:
                self._require_host_access(source)
                mounts.append(mount)
            elif isinstance(found, Tree):
                mounts.append(self._volume_for(mount, found, 0o755))
                within += self._folders_within(mount)
            else:
                self._refuse_shared_file(source)
                self.copies[name].append(replace(found, path=target.lstrip("/")))
        service["volumes"] = [*{one["target"]: one for one in (*within, *mounts)}.values()]

        for section, folder in (("secrets", "/run/secrets"), ("configs", "/")):
            for use in list(service.get(section, ())):
                source = self.model[section][use["source"]].get("file")
                if source and isinstance(found := self._task_files(source), Entry):
                    target = posixpath.join(folder, use.get("target") or use["source"])
                    self.copies[name].append(replace(found, path=target.lstrip("/")))
                    service[section].remove(use)
                elif source:
                    self._require_host_access(source)

    def _folders_within(self, outer: dict[str, Any]) -> list[dict[str, Any]]:
        """A folder that has a volume of its own must be that volume here too."""
        mounts = []
        for source in {mount["source"] for _, mount in self._binds} - {outer["source"]}:
            is_within = Path(source).is_relative_to(outer["source"])
            if is_within and isinstance(found := self._task_files(source), Tree):
                target = posixpath.join(outer["target"], posixpath.relpath(source, outer["source"]))
                mounts.append(
                    self._volume_for(outer | {"source": source, "target": target}, found, 0o755)
                )
        return mounts

    def _refuse_shared_file(self, source: str) -> None:
        """Each service gets its own copy of a file, so none would see another's change."""
        users = [(name, m) for name, m in self._binds if Path(source).is_relative_to(m["source"])]
        if len(dict(users)) > 1 and not all(mount.get("read_only") for _, mount in users):
            raise Fault(
                Party.TASK,
                f"On Docker, {' and '.join(dict(users))} cannot share the file {source}. Mount its "
                "folder instead, make each mount of it :ro, or use `--env native`.",
            )

    def _volume_for(self, mount: dict[str, Any], files: Tree, mode: int) -> dict[str, Any]:
        """One for each source, so that services which mount the same folder still share it."""
        name = self._sources.setdefault(mount["source"], f"tbench-folder{len(self._sources)}")
        self._own(self.model["volumes"].setdefault(name, {}), name)
        self.volume_contents[self.model["volumes"][name]["name"]] = (files, mode)
        return _volume_mount(name, mount["target"], read_only=mount.get("read_only", False))

    def _task_files(self, source: str) -> Tree | Entry | None:
        """A folder or a file of the task. Docker makes a missing source an empty folder."""
        real = Path(source).resolve()
        if not real.is_relative_to(self._plan.origin):
            return None
        path = real.relative_to(self._plan.origin).as_posix()
        prefix = "" if path == "." else f"{path}/"
        below = []
        for entry in self._plan.compose.files.entries:
            if entry.path == path and entry.content is not None:
                return entry
            if entry.path.startswith(prefix):
                below.append(replace(entry, path=entry.path.removeprefix(prefix)))
        return Tree(tuple(below))

    def _require_host_access(self, source: str) -> None:
        if not self._daemon.allow_host_access:
            message = (
                f"The task mounts {source}, which is outside it. --allow-host-access allows that."
            )
            raise Fault(Party.TASK, message)

    def _place_networks(self) -> None:
        for name, network in self.model.get("networks", {}).items():
            if network.get("external"):
                continue
            self._own(network, name)
            ipam = network.get("ipam") or {}
            pools = [
                {_POOL_KEYS[key]: value for key, value in pool.items() if key in _POOL_KEYS}
                for pool in ipam.get("config", ())
            ]
            self.networks.append(
                {
                    "Name": network["name"],
                    "Labels": network["labels"],
                    "Driver": network.get("driver", "bridge"),
                    "Options": network.get("driver_opts", {}),
                    "Internal": network.get("internal", False),
                    "EnableIPv6": network.get("enable_ipv6", False),
                    "IPAM": {"Driver": ipam.get("driver", "default"), "Config": pools},
                }
            )
            self.model["networks"][name] = {"name": network["name"], "external": True}

    def _configure_agent(self, service: dict[str, Any]) -> Launch:
        plan = self._plan
        given = plan.environment

        def words(ours: tuple[str, ...] | None, key: str) -> tuple[str, ...] | None:
            return ours if ours is not None or service.get(key) is None else tuple(service[key])

        # What the service takes from other files, by `extends`, only Compose has read.
        theirs = {k: v for k, v in service.get("environment", {}).items() if v is not None}
        environment = replace(
            given,
            env={**theirs, **given.env},
            user=given.user or service.get("user"),
            workdir=given.workdir or service.get("working_dir"),
            hostname=given.hostname or service.get("hostname"),
            entrypoint=words(given.entrypoint, "entrypoint"),
            command=words(given.command, "command"),
        )
        launch = self._daemon.launch(environment, plan.images[plan.compose.service])
        mounted = {mount["target"] for mount in service["volumes"]}
        mounted |= {entry.partition(":")[0] for entry in service.get("tmpfs", ())}
        # The verifier's folder is pinned, and so stays out of the other services' reach.
        for path, source in plan.compose.log_mounts.items():
            if (volume := self._sources.get(source)) and path not in (*mounted, *PINNED_FOLDERS):
                service["volumes"].append(_volume_mount(volume, path, read_only=False))
        for number, path in enumerate(PINNED_FOLDERS):
            if path not in mounted:
                name = f"tbench-pinned{number}"
                self._own(self.model["volumes"].setdefault(name, {}), name)
                service["volumes"].append({"type": "volume", "source": name, "target": path})
        security = service.get("security_opt", [])
        chosen = {option.replace(":", "=").partition("=")[0] for option in security}
        ours = self._daemon.security_options(for_compose=True)
        service |= {
            "entrypoint": list(TOOLS.script("init", *launch.service)),
            "command": [],
            "environment": dict(launch.env),
            "user": launch.user,
            "working_dir": launch.workdir,
            "stdin_open": True,
            "tty": False,
            "init": False,
            "restart": "no",
            "logging": {"driver": "none"},
            "security_opt": security + [one for one in ours if one.split("=")[0] not in chosen],
        }
        if "networks" in service:
            service["hostname"] = launch.hostname
        self._limit(service)
        return launch

    def _limit(self, service: dict[str, Any]) -> None:
        limits, gpus = self.limits, self._plan.environment.gpus
        deploy = service.setdefault("deploy", {})
        deploy.pop("restart_policy", None)
        resources = deploy.setdefault("resources", {})
        # Compose refuses a limit that is given twice with two values.
        pids = resources.pop("limits", {}).get("pids") or service.get("pids_limit")
        memory = limits.memory_mb and limits.memory_mb * 2**20
        swap = service.get("memswap_limit") or (
            self._daemon.engine.info.get("SwapLimit") and memory
        )
        wanted = {"cpus": limits.cpus, "mem_limit": memory, "memswap_limit": swap}
        for key, value in (wanted | {"pids_limit": pids or limits.processes}).items():
            service.pop(key, None)
            service |= {key: value} if value else {}
        if gpus:
            devices = resources.setdefault("reservations", {}).setdefault("devices", [])
            devices += [] if devices else [{"count": gpus, "capabilities": ["gpu"]}]


def _volume_mount(volume: str, path: str, *, read_only: bool) -> dict[str, Any]:
    options = {"read_only": read_only, "volume": {"nocopy": True}}
    return {"type": "volume", "source": volume, "target": path, **options}

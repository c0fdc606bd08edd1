"""This module translates one service of a Compose file into an `Environment`."""

import posixpath
from dataclasses import replace

from terminalbench.core.errors import suggest
from terminalbench.tasks.compose.file import (
    ComposeFile,
    is_remote,
    is_trial_logs,
    read_argv,
    read_mount,
    read_seconds,
    read_size,
    short_or,
)
from terminalbench.tasks.fields import Field
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Build, Environment, Healthcheck, Resources
from terminalbench.tasks.tree import Tree
from terminalbench.tasks.walk import overlay

_TRANSLATED = """build image platform command entrypoint working_dir user hostname environment
    env_file extra_hosts dns tmpfs volumes deploy cpus mem_limit healthcheck network_mode networks
    """.split()  # noqa: SIM905
_HARMLESS = """container_name ports expose restart tty stdin_open init labels annotations logging
    pull_policy stop_signal stop_grace_period mem_reservation attach develop
    """.split()  # noqa: SIM905
_BUILD = ("context", "dockerfile", "dockerfile_inline", "args", "target", "labels", "tags")


def other_settings(table: Field, *known: str) -> list[Field]:
    """The settings of `table` that say something, apart from those `known`."""
    return [
        field
        for key, field in table.items()
        if key not in known and not key.startswith("x-") and field.raw not in (None, [], {})
    ]


class ServiceTranslation:
    """This translates a service, and lists the settings that an environment cannot describe."""

    def __init__(self, file: ComposeFile, service: Field) -> None:
        self._file = file
        self._folder = file.folder
        self._service = service
        self.untranslated: list[Field] = []
        self.read_only: list[Field] = []

    def alone(self, base: Environment, waits_for_health: bool) -> Environment:
        """The service as a whole sandbox, which gets copies of what it mounts."""
        environment = self.container(base)
        if not self._network():
            environment = replace(environment, network=NO_NETWORK)
        if waits_for_health and (check := self.healthcheck()) and check.argv:
            if base.healthcheck:
                self.untranslated.append(self._service["healthcheck"])
            else:
                environment = replace(environment, healthcheck=check)
        return self._with_mounts(environment)

    def container(self, base: Environment, *applied: str) -> Environment:
        """Translate all of the service but its networks, volumes and health check.

        The caller handles the keys in `applied`.
        """
        service = self._service
        for field in other_settings(service, *_TRANSLATED, *_HARMLESS, *applied):
            if field is service["privileged"] and not field.flag():
                continue
            self.untranslated.append(field)
            key = field.name.rpartition(".")[2]
            if hint := suggest(key, [known for known in _TRANSLATED if _is_near(key, known)]):
                field.warn(f"is not a known key.{hint}")
        entrypoint, command = read_argv(service["entrypoint"]), read_argv(service["command"])
        if command is None and "command" not in dict(service.items()):
            command = base.command
        if command is None and entrypoint is not None:
            command = ()  # A new entrypoint drops the image's command.
        tmpfs = self._tmpfs()
        return replace(
            base,
            env={**self._variables(), **base.env},
            platform=service["platform"].text(),
            workdir=base.workdir or service["working_dir"].text(),
            user=service["user"].scalar(),
            entrypoint=entrypoint,
            command=command,
            resources=self._resources(base.resources),
            hostname=service["hostname"].text(),
            extra_hosts=self._extra_hosts(),
            dns=tuple(filter(None, (server.text() for server in service["dns"].one_or_more()))),
            image=self._image(base.image),
            scratch=tuple(sorted({*base.scratch, *tmpfs})),
            tmpfs=tmpfs,
        )

    def _image(self, default: str | Build) -> str | Build:
        build, name = self._service["build"], self._service["image"].text()
        if not build.present:
            if isinstance(default, Build) or name or default:
                return default if isinstance(default, Build) else name or default
            if not self._service["extends"].present and not self._file.top["include"].present:
                self._service.problem("has no image and no build. Add one of them.")
            return ""
        context = short_or(build, "context").text() or "."
        options = build if isinstance(build.raw, dict) else Field(build.reading, build.file, None)
        self.untranslated += other_settings(options, *_BUILD)
        directory = self._file.locate(context)
        dockerfile = self._file.locate(
            posixpath.join(context, options["dockerfile"].text() or "Dockerfile")
        )
        if is_remote(context) or directory is None or dockerfile is None:
            self.untranslated.append(build)
            return name or default
        return replace(
            self._folder.build(directory, dockerfile, inline=options["dockerfile_inline"].text()),
            args=self._file.assignments(options["args"]),
            target=options["target"].text(),
        )

    def _variables(self) -> dict[str, str]:
        variables: dict[str, str] = {}
        for entry in self._service["env_file"].one_or_more():
            path = self._file.locate(short_or(entry, "path").required().text() or "")
            optional = False
            if isinstance(entry.raw, dict):
                optional = entry["required"].flag() is False
                self.untranslated += other_settings(entry, "path", "required")
            if path is not None and (self._folder.has(path) or not optional):
                variables |= self._file.env_file(path)
        return variables | self._file.assignments(self._service["environment"])

    def _network(self) -> bool:
        mode, networks = self._service["network_mode"], self._service["networks"]
        if mode.text() not in (None, "none", "bridge", "default"):
            self.untranslated.append(mode)
        if not isinstance(networks.raw, list):
            self.untranslated += other_settings(networks)
        return mode.text() != "none"

    def _resources(self, base: Resources) -> Resources:
        service, deploy = self._service, self._service["deploy"]
        limits, reservations = deploy["resources"]["limits"], deploy["resources"]["reservations"]
        self.untranslated += other_settings(
            deploy, "resources", "restart_policy", "labels", "replicas"
        )
        self.untranslated += other_settings(limits, "cpus", "memory")
        self.untranslated += other_settings(reservations, "cpus", "memory")
        if deploy["replicas"].integer() not in (None, 1):
            self.untranslated.append(deploy["replicas"])
        cpus = limits["cpus"].number(minimum=0) or service["cpus"].number(minimum=0)
        memory = read_size(limits["memory"]) or read_size(service["mem_limit"])
        return replace(
            base, cpus=cpus or base.cpus, memory_mb=-(-memory >> 20) if memory else base.memory_mb
        )

    def _extra_hosts(self) -> dict[str, str]:
        field = self._service["extra_hosts"]
        if isinstance(field.raw, list):
            pairs = [text.partition("=" if "=" in text else ":")[::2] for text in field.texts()]
        else:
            pairs = [
                (name, address.text() or "")
                for name, addresses in field.items()
                for address in addresses.one_or_more()
            ]
        if any(len(f"{name} {address}".split()) != 2 for name, address in pairs):
            field.expected("a list of NAME:ADDRESS")
        hosts = {name: address.strip("[]") for name, address in pairs}
        if len(hosts) < len(set(pairs)):
            self.untranslated.append(field)
        return hosts

    def healthcheck(self) -> Healthcheck | None:
        """One that is turned off has no `argv`."""
        check = self._service["healthcheck"]
        test = check["test"]
        words = test.texts() if isinstance(test.raw, list) else ("CMD-SHELL", test.text() or "")
        if check["disable"].flag() or words[:1] == ("NONE",):
            return Healthcheck(())
        if not test.present:
            return None
        if len(words) < 2 or words[0] not in ("CMD", "CMD-SHELL"):
            test.expected("a command, or a list that starts with CMD or CMD-SHELL")
            return None
        interval = read_seconds(check["interval"], 30) or 30
        return Healthcheck(
            argv=words[1:] if words[0] == "CMD" else ("sh", "-c", " ".join(words[1:])),
            interval=interval,
            timeout=read_seconds(check["timeout"], 30) or 30,
            # Docker lets one interval pass before its first check.
            start_period=read_seconds(check["start_period"], 0) or interval,
            start_interval=read_seconds(check["start_interval"], 5) or 5,
            retries=check["retries"].integer() or 3,
        )

    def _tmpfs(self) -> dict[str, tuple[str, ...]]:
        tmpfs: dict[str, tuple[str, ...]] = {}
        for field in self._service["tmpfs"].one_or_more():
            target, _, options = (field.text() or "").partition(":")
            tmpfs[mount_point(field, target)] = tuple(filter(None, options.split(",")))
        for field in self._service["volumes"].elements():
            if (mount := read_mount(field)).kind == "tmpfs":
                tmpfs[mount_point(field, mount.target)] = mount.options
        return tmpfs

    def _with_mounts(self, environment: Environment) -> Environment:
        scratch, files = list(environment.scratch), dict(environment.files)
        volumes: list[str] = []
        for field in self._service["volumes"].elements():
            mount = read_mount(field)
            target, source = mount_point(field, mount.target), mount.source or ""
            if mount.kind == "tmpfs":
                continue
            if mount.kind == "volume" and not (source and source in volumes):
                volumes.append(source)
                if "nocopy" in mount.options:
                    scratch.append(target)
                else:
                    # A new volume starts with what the image has there, so nothing is hidden.
                    files.setdefault(target, Tree())
            elif mount.kind != "bind":
                self.untranslated.append(field)
            elif is_trial_logs(source):
                scratch.append(target)
            elif (path := self._file.locate(source)) is None:
                self.untranslated.append(field)
            elif (self._folder.real / path).is_dir() or not self._folder.has(path):
                scratch.append(target)
                files[target] = overlay(self._folder.tree(path), files.get(target, Tree()))
            else:
                parent, name = posixpath.split(target)
                files[parent] = overlay(files.get(parent, Tree()), self._folder.file(path, name))
            if "ro" in mount.options:
                self.read_only.append(field)
        return replace(
            environment, scratch=tuple(sorted(set(scratch))), files=dict(sorted(files.items()))
        )


def mount_point(field: Field, target: str) -> str:
    path = posixpath.normpath("/" + target.lstrip("/"))
    if not target.startswith("/") or path == "/":
        field.expected("a mount at an absolute path in the container, other than /")
    return path


def _is_near(key: str, known: str) -> bool:
    """Whether it is a typo, and not another of Compose's many keys, such as `dns_opt`."""
    return abs(len(key) - len(known)) <= 1 and len(set(key) ^ set(known)) <= 1

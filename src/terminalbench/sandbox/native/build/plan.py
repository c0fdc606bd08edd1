"""A Dockerfile becomes an image's settings and the steps that make its files, as in BuildKit.

Nothing is run here. Whatever we would not build exactly raises `NeedsBuildah`.
"""

import copy
import platform
import posixpath
import re
import signal
import tarfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from terminalbench.sandbox.launch import DEFAULT_PATH
from terminalbench.sandbox.native.build.steps import (
    Copy,
    FileSystem,
    MakeFolder,
    Run,
    Step,
    matches,
)
from terminalbench.sandbox.native.image import Image
from terminalbench.tasks.dockerfile import Dockerfile, Instruction, platform_arguments
from terminalbench.tasks.dockerfile_words import (
    UnreadableWord,
    assignments,
    expand,
    json_words,
    split_words,
)
from terminalbench.tasks.task import Build
from terminalbench.tasks.tree import Entry, Link, Tree

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), "")
PREDEFINED = platform_arguments(f"linux/{ARCHITECTURE}", f"linux/{ARCHITECTURE}")

_STEERS_BUILDER = re.compile(r"(?i:(?:https?|ftp|no|all)_proxy)|BUILDKIT_.*|SOURCE_DATE_EPOCH")
_DURATIONS = {
    "interval": "Interval",
    "timeout": "Timeout",
    "start-period": "StartPeriod",
    "start-interval": "StartInterval",
}
_FLAGS = {
    "FROM": ("platform",),
    "COPY": ("chown", "chmod", "from"),
    "ADD": ("chown", "chmod"),
    "HEALTHCHECK": (*_DURATIONS, "retries"),
}
_NANOSECONDS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION = re.compile(r"([0-9]+)(ms|s|m|h)")
_PORTS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?")
_CLAUSE = r"[ugoa]*(?:[+=][rwxX]*|-[rwx]*)"
_MODE = re.compile(rf"|0*[0-7]{{1,4}}|{_CLAUSE}(?:,{_CLAUSE})*")
_OWNER = re.compile(r"|[^:]+(?::[^:]+)?")
_LOCAL_PATH = re.compile(r"(?!git@|.*://)(?>(?:[^\\[]|\[\^?(?:\w(?:-\w)?|\.)+\])+)")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_MAX_LAYERS = 127
"""Docker's limit. Forks add their layers to these."""


class NeedsBuildah(Exception):
    """The Dockerfile has a form that we do not carry out, or a mistake that buildah will name."""


@dataclass
class Plan:
    """This is a stage, as far as its instructions have been read."""

    base: str | None
    """The image that it starts from, as the Dockerfile names it."""
    files: FileSystem
    config: dict[str, Any]
    variables: dict[str, str] = field(default_factory=dict)
    """Those of ENV and ARG."""
    has_command: bool = False
    """Whether this stage itself has a CMD, which an ENTRYPOINT then keeps."""


def plan_build(build: Build, images: Mapping[str, Image]) -> Plan:
    """`images` has those that the Dockerfile uses, by its names for them."""
    try:
        return _Planner(build, images).target()
    except (UnreadableWord, RecursionError) as error:
        raise NeedsBuildah(str(error)) from None


class _Planner:
    """This reads the stages that a build's target needs."""

    def __init__(self, build: Build, images: Mapping[str, Image]) -> None:
        self._build, self._images = build, images
        self._dockerfile = Dockerfile.parse(build.dockerfile)
        self._names = [stage.name for stage in self._dockerfile.stages]
        self._plans: dict[int, Plan] = {}
        self._globals = {name: build.args.get(name, usual) for name, usual in PREDEFINED.items()}
        self._readers: dict[str, Callable[[Plan, Instruction], None]] = {
            "ARG": self._arg,
            "ENV": _env,
            "LABEL": _label,
            "MAINTAINER": lambda *_: None,
            "RUN": _run,
            "WORKDIR": _workdir,
            "USER": _user,
            "SHELL": _shell,
            "CMD": _cmd,
            "ENTRYPOINT": _entrypoint,
            "HEALTHCHECK": _healthcheck,
            "EXPOSE": _expose,
            "VOLUME": _volume,
            "STOPSIGNAL": _stop_signal,
        }

    def target(self) -> Plan:
        dockerfile, named = self._dockerfile, [name for name in self._names if name]
        _require(ARCHITECTURE and dockerfile.stages, "no stage for this machine")
        _require("escape" not in dockerfile.directives.lower(), "an escape directive")
        _require("\0" not in self._build.dockerfile, "a null character")
        _require(len(named) == len(set(named)), "two stages of one name")
        _require(not any(map(_STEERS_BUILDER.fullmatch, self._build.args)), "a builder's argument")
        for stage in dockerfile.stages:
            for instruction in (stage.start, *stage.steps):
                self._check(instruction)
        for instruction in dockerfile.opening:
            _require(instruction.keyword == "ARG", instruction.line)
            self._check(instruction)
            self._declare(instruction, self._globals)
        last = len(self._names) - 1
        if wanted := self._build.target:
            _require(wanted.lower() in named, "an unknown target")
            last = self._names.index(wanted.lower())
        self._globals.setdefault("TARGETSTAGE", self._names[last] or "default")
        return self._stage(last)

    def _check(self, instruction: Instruction) -> None:
        keyword = instruction.keyword
        given = [re.fullmatch(r"--([a-z-]+)=[^'\\]+", flag) for flag in instruction.flags]
        known = {flag[1] for flag in given if flag and flag[1] in _FLAGS.get(keyword, ())}
        is_known = keyword in self._readers or keyword in _FLAGS
        _require(is_known and instruction.rest and len(known) == len(given), instruction.line)
        _require(all(one.is_closed for one in instruction.here_documents), instruction.line)

    def _stage(self, number: int) -> Plan:
        if number not in self._plans:
            stage = self._dockerfile.stages[number]
            plan = self._start(stage.start, number)
            for instruction in stage.steps:
                if instruction.keyword in ("COPY", "ADD"):
                    _copy(plan, instruction, self._source(instruction, number))
                else:
                    self._readers[instruction.keyword](plan, instruction)
            runs = sum(isinstance(step, Run) for step in plan.files.steps)
            _require(len(plan.files.base) + runs < _MAX_LAYERS, "too many layers")
            self._plans[number] = plan
        return self._plans[number]

    def _start(self, start: Instruction, number: int) -> Plan:
        _require(re.fullmatch(r"(?i)\S+(?:\s+as\s+[a-z][\w.-]*)?", start.rest), start.line)
        wanted = expand(start.flag("platform") or "$TARGETPLATFORM", self._globals)
        _require(wanted == PREDEFINED["TARGETPLATFORM"], start.line)
        name = expand(start.words[0], self._globals)
        if name.lower() in self._names[:number]:
            earlier = self._stage(self._names.index(name.lower()))
            config = copy.deepcopy(earlier.config)
            return Plan(earlier.base, earlier.files, config, dict(earlier.variables))
        plan = Plan(None, FileSystem(), {})
        if name != "scratch":
            image = self._image(name)
            config = {key: copy.deepcopy(value) for key, value in image.config.items() if value}
            _require("OnBuild" not in config, f"the ONBUILD lines of {name}")
            plan = Plan(name, FileSystem(image.layers), config)
        plan.variables.update(pair.partition("=")[::2] for pair in plan.config.get("Env", ()))
        if "PATH" not in plan.variables:
            _set_variable(plan, "PATH", DEFAULT_PATH)
        return plan

    def _source(self, instruction: Instruction, number: int) -> Tree | FileSystem:
        if (name := instruction.flag("from")) is None:
            return self._build.context
        for earlier, known in enumerate(self._names):
            if name.lower() in (known, str(earlier)):
                _require(earlier < number, instruction.line)
                return self._stage(earlier).files
        return FileSystem(self._image(name).layers)

    def _image(self, name: str) -> Image:
        _require(name in self._images, f"the image {name}")
        return self._images[name]

    def _arg(self, plan: Plan, instruction: Instruction) -> None:
        self._declare(instruction, plan.variables)

    def _declare(self, instruction: Instruction, variables: dict[str, str]) -> None:
        for word in split_words(instruction.rest):
            _require(not word.startswith(("=", "BUILDKIT_", "SOURCE_DATE_")), instruction.line)
        variables |= instruction.declared(variables, self._build.args, self._globals, expand)


def _run(plan: Plan, instruction: Instruction) -> None:
    documents, script = instruction.here_documents, None
    if not documents:
        argv = _command(plan, instruction.rest)
    elif instruction.rest != documents[0].opening:
        bodies = (f"\n{document.written}{document.name}" for document in documents)
        argv = _in_shell(plan, instruction.rest + "".join(bodies))
    elif documents[0].text.startswith("#!"):
        _require(re.fullmatch(r"\w+", documents[0].name), instruction.line)
        argv, script = _in_shell(plan, f"/dev/pipes/{documents[0].name}"), documents[0].text
    else:
        argv = _in_shell(plan, documents[0].text)
    _require(argv, instruction.line)
    user, workdir = plan.config.get("User", ""), _absolute(plan, ".")
    _add(plan, Run(instruction.line, tuple(argv), dict(plan.variables), user, workdir, script))


def _copy(plan: Plan, instruction: Instruction, source: Tree | FileSystem) -> None:
    line, variables = instruction.line, plan.variables
    documents = {document.opening: document for document in instruction.here_documents}
    *paths, last = json_words(instruction.rest) or instruction.rest.split()
    owner, mode = (expand(instruction.flag(name) or "", variables) for name in ("chown", "chmod"))
    is_plain = paths and documents.keys() <= set(paths) and last not in documents
    _require(is_plain and _OWNER.fullmatch(owner) and _MODE.fullmatch(mode), line)
    last = expand(last, variables)
    destination = _absolute(plan, last)
    if posixpath.basename(last) in ("", "."):
        destination = destination.rstrip("/") + "/"
    for path in (expand(path, variables) for path in paths if path not in documents):
        _require(_LOCAL_PATH.fullmatch(path), line)
        pattern, read = posixpath.normpath("/" + path.lstrip("/")), source
        if isinstance(source, Tree):
            read = _read_by(pattern, source, unpacks=instruction.keyword == "ADD")
        _add(plan, Copy(line, read, pattern, destination, owner, mode))
    for document in documents.values():
        _require(re.fullmatch(r"\w[\w.-]*", document.name), line)
        text = (
            document.text if document.is_quoted else expand(document.text, variables, quotes=False)
        )
        written = Tree((Entry(document.name, text.encode(errors="surrogateescape")),))
        _add(plan, Copy(line, written, f"/{document.name}", destination, owner, mode))


def _read_by(pattern: str, context: Tree, *, unpacks: bool) -> Tree:
    """The part of the context that a step reads, so that builds which differ elsewhere share it."""
    parts = [part for part in pattern.split("/") if part]
    read = [entry for entry in context.entries if all(map(matches, entry.path.split("/"), parts))]
    named = [entry for entry in read if entry.path.count("/") < len(parts)]
    has_link = any(isinstance(entry.content, Link) for entry in named)
    _require(not (unpacks and (has_link or any(map(_is_archive, named)))), "an archive to unpack")
    return context if has_link or len(read) in (0, len(context.entries)) else Tree(tuple(read))


def _is_archive(entry: Entry) -> bool:
    if entry.content is None or isinstance(entry.content, Link):
        return False
    if isinstance(entry.content, bytes):
        start = entry.content[: tarfile.BLOCKSIZE]
    else:
        with entry.content.open("rb") as file:
            start = file.read(tarfile.BLOCKSIZE)
    with suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(start, "utf-8", "replace"))
    return start.startswith(_COMPRESSED)


def _workdir(plan: Plan, instruction: Instruction) -> None:
    written, user = expand(instruction.rest, plan.variables), plan.config.get("User", "")
    path = _absolute(plan, written)
    _require(_OWNER.fullmatch(user), instruction.line)
    plan.config["WorkingDir"] = written if written.startswith("/") else path
    _add(plan, MakeFolder(instruction.line, path, user))


def _env(plan: Plan, instruction: Instruction) -> None:
    for name, value in _pairs(plan, instruction):
        _set_variable(plan, name, value)


def _label(plan: Plan, instruction: Instruction) -> None:
    plan.config.setdefault("Labels", {}).update(_pairs(plan, instruction))


def _user(plan: Plan, instruction: Instruction) -> None:
    plan.config["User"] = expand(instruction.rest, plan.variables)


def _shell(plan: Plan, instruction: Instruction) -> None:
    plan.config["Shell"] = json_words(instruction.rest)
    _require(plan.config["Shell"], instruction.line)


def _cmd(plan: Plan, instruction: Instruction) -> None:
    plan.config["Cmd"], plan.has_command = _command(plan, instruction.rest), True


def _entrypoint(plan: Plan, instruction: Instruction) -> None:
    plan.config["Entrypoint"] = _command(plan, instruction.rest)
    if not plan.has_command:
        plan.config.pop("Cmd", None)


def _healthcheck(plan: Plan, instruction: Instruction) -> None:
    if instruction.rest.upper() == "NONE":
        plan.config["Healthcheck"] = {"Test": ["NONE"]}
        return
    kind, *command = instruction.rest.split(maxsplit=1)
    retries = instruction.flag("retries") or "0"
    _require(kind.upper() == "CMD" and command and retries.isdecimal(), instruction.line)
    _require((argv := json_words(command[0])) != [], instruction.line)
    check = {"Test": ["CMD", *argv] if argv else ["CMD-SHELL", *command], "Retries": int(retries)}
    for flag, key in _DURATIONS.items():
        _require(not _DURATION.sub("", written := instruction.flag(flag) or ""), instruction.line)
        check[key] = sum(int(n) * _NANOSECONDS[unit] for n, unit in _DURATION.findall(written))
    plan.config["Healthcheck"] = {key: value for key, value in check.items() if value}


def _expose(plan: Plan, instruction: Instruction) -> None:
    for word in expand(instruction.rest, plan.variables).lower().split():
        if not (ports := _PORTS.fullmatch(word)):
            raise NeedsBuildah(instruction.line)
        first, last = int(ports[1]), int(ports[2] or ports[1])
        _require(first <= last < 2**16, instruction.line)
        for port in range(first, last + 1):
            plan.config.setdefault("ExposedPorts", {})[f"{port}/{ports[3] or 'tcp'}"] = {}


def _volume(plan: Plan, instruction: Instruction) -> None:
    listed = json_words(instruction.rest)
    _require(listed != [], instruction.line)
    for word in listed or instruction.rest.split():
        _require(path := expand(word.strip(), plan.variables), instruction.line)
        plan.config.setdefault("Volumes", {})[path] = {}


def _stop_signal(plan: Plan, instruction: Instruction) -> None:
    plan.config["StopSignal"] = name = expand(instruction.rest, plan.variables)
    is_named = f"SIG{name.upper().removeprefix('SIG')}" in signal.Signals.__members__
    _require(is_named or re.fullmatch("[1-9][0-9]?", name), instruction.line)


def _pairs(plan: Plan, instruction: Instruction) -> list[tuple[str, str]]:
    """No pair sees the values that the same instruction sets."""
    written, variables = assignments(instruction.rest), plan.variables
    pairs = [(expand(name, variables), expand(value, variables)) for name, value in written]
    _require(all(name for name, _ in pairs), instruction.line)
    return pairs


def _set_variable(plan: Plan, name: str, value: str) -> None:
    plan.variables[name] = value
    listed = {pair.partition("=")[0]: pair for pair in plan.config.get("Env", ())}
    plan.config["Env"] = [*(listed | {name: f"{name}={value}"}).values()]


def _command(plan: Plan, text: str) -> list[str]:
    listed = json_words(text)
    return _in_shell(plan, text) if listed is None else listed


def _in_shell(plan: Plan, text: str) -> list[str]:
    return [*plan.config.get("Shell", ("/bin/sh", "-c")), text]


def _absolute(plan: Plan, path: str) -> str:
    joined = posixpath.join("/", plan.config.get("WorkingDir", ""), path)
    return posixpath.normpath("/" + joined.lstrip("/"))


def _add(plan: Plan, step: Step) -> None:
    plan.files = replace(plan.files, steps=(*plan.files.steps, step))


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NeedsBuildah(otherwise)

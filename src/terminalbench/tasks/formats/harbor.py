"""This module loads Harbor and Terminal-Bench 2 tasks, which have a `task.toml`."""

import posixpath
import re
import unicodedata
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from terminalbench.core.errors import UsageError
from terminalbench.tasks.fields import Field, settings
from terminalbench.tasks.folder import TaskFolder
from terminalbench.tasks.formats.harbor_environment import (
    COMPOSE_FILE,
    DOCKERFILE,
    FOLDER,
    MAIN_SERVICE,
    is_windows,
    read_environment,
    read_healthcheck,
    read_network,
    read_variables,
)
from terminalbench.tasks.formats.harbor_history import read_history
from terminalbench.tasks.ignore import Decision, Filter
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.reading import Reading
from terminalbench.tasks.task import (
    REWARD_DIR,
    TESTS_DIR,
    AgentPhase,
    Artifact,
    Environment,
    Hook,
    Solution,
    Step,
    Task,
    Verifier,
)
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.tasks.walk import overlay

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_CONFIG = "task.toml"
_IGNORE_FILE = ".harborignore"
_PUBLISHED = "/logs/artifacts"
_AGENT_LOGS = "/logs/agent"
_PIER_HOOK = "pre_artifacts.sh"
_STRATEGIES: tuple[Literal["mean", "final"], ...] = ("mean", "final")


def read_task(reading: Reading, task_id: str) -> Task:
    folder = TaskFolder(reading)
    config = settings(reading, folder.root / _CONFIG, folder.document(_CONFIG))
    package, metadata = config["task"], config["metadata"]
    name = package["name"].required().text() if package.present else None
    tags = [*_words(metadata["tags"].raw), *package["keywords"].texts()]
    package.finish("version", "description", "authors")
    strategy = config["multi_step_reward_strategy"].choice(_STRATEGIES) or "mean"
    config.finish(
        *("schema_version", "version", "source", "artifacts", "steps"),
        *("agent", "verifier", "solution", "environment"),
    )

    named = _named_steps(config["steps"]) or {"": Field(reading, config.file, None)}
    places = ["", *(f"steps/{step}/" for step in named if step)]
    folder.detect_windows(_CONFIG, [f"{place}tests/test.sh" for place in places])
    reader = _StepReader(folder, config)
    steps = [reader.step(step, table) for step, table in named.items()]
    steps[0] = replace(steps[0], history=read_history(folder, places[1:] or places))
    steps[1:] = [replace(step, emptied=(_AGENT_LOGS,)) for step in steps[1:]]
    folder.warn_of_windows_data()
    return reading.task(
        task_id,
        reader.environment,
        steps,
        name=name,
        category=next(iter(_words(metadata["category"].raw)), None),
        difficulty=next(iter(_words(metadata["difficulty"].raw)), None),
        tags=tags,
        reward_strategy=strategy,
    )


def strip_canary(instruction: str) -> str:
    """Drop the comments at the top that mark benchmark data, and the blank lines after them."""
    lines = instruction.split("\n")
    start = 0
    while start < len(lines) and _is_canary(lines[start].strip()):
        start += 1
    while start < len(lines) and not lines[start].strip():
        start += 1
    return "\n".join(lines[start:])


def _is_canary(line: str) -> bool:
    comment = line.startswith("#") or (line.startswith("<!--") and line.endswith("-->"))
    return comment and "canary" in line.lower()


def _words(value: object) -> list[str]:
    """`[metadata]` is free-form, so whatever is not text is passed over."""
    return [
        word for word in (value if isinstance(value, list) else [value]) if isinstance(word, str)
    ]


def _named_steps(field: Field) -> dict[str, Field]:
    steps: dict[str, Field] = {}
    taken: set[str] = set()
    for step in field.elements():
        name = step["name"].required().text() or ""
        key = unicodedata.normalize("NFC", name).casefold()
        if name.endswith((".", " ")) or re.search(r'[<>:"/\\|?*\x00-\x1f\x7f]', name):
            step["name"].expected("the name of one folder in steps/")
        elif key in taken:
            step["name"].problem("is also the name of an earlier step. Rename one of them.")
        elif name:
            steps[name] = step
        taken.add(key)
    field.reading.check()
    return steps


class _StepReader:
    """This builds each step from its own table and folder, and falls back on the task's."""

    def __init__(self, folder: TaskFolder, config: Field) -> None:
        self._folder = folder
        self._config = config
        self._overrides = folder.reading.overrides
        table = config["environment"]
        self._extension = "bat" if is_windows(table) else "sh"
        self._image = table["docker_image"].text()
        if self._overrides.force_build and folder.has(f"{FOLDER}/{DOCKERFILE}"):
            self._image = None
        self.environment = read_environment(folder, table, FOLDER, self._image, for_agent=True)

    def step(self, name: str, table: Field) -> Step:
        place = f"steps/{name}/" if name else ""
        path = f"{place}instruction.md"
        instruction = strip_canary(self._folder.text(path))
        if not instruction.strip():
            raise UsageError(f"{self._folder.root / path}: is empty. Write the instruction in it.")
        self._folder.reading.record(path, instruction)
        files, setup = Tree(), self._folder.has(f"{place}workdir/setup.sh") and bool(name)
        if name:
            script = [self._folder.script(f"{place}workdir/setup.sh")] if setup else []
            files = overlay(
                self._folder.tree(f"{place}workdir", follow_links=True), Tree((*script,))
            )
        verifier, agent = self._verifier(place, table["verifier"]), self._agent(table["agent"])
        verifier = replace(verifier, collect=(*self._pier_hook(name, agent), *verifier.collect))
        if REWARD_DIR in "".join([instruction, *(hook.command for hook in verifier.collect)]):
            self._folder.reading.warn(
                f"{self._folder.root / place}: its instruction or a hook names {REWARD_DIR}, but "
                f"the tests find that folder empty. Leave files for them in {_PUBLISHED}."
            )
        step = Step(
            instruction=instruction,
            verifier=verifier,
            agent=agent,
            solution=self._solution(place),
            name=name or None,
            files=files,
            setup=("bash", "setup.sh") if setup else (),
            healthcheck=read_healthcheck(table["healthcheck"]),
            artifacts=self._artifacts(table["artifacts"]),
            min_reward=_min_reward(table["min_reward"]),
        )
        table.finish()
        return step

    def _pier_hook(self, step: str, agent: AgentPhase) -> tuple[Hook, ...]:
        """Pier, a fork of Harbor, runs it as the image's user, but in a step as the agent's."""
        if not self._folder.has(_PIER_HOOK):
            return ()
        script = self._folder.script(_PIER_HOOK).content
        assert isinstance(script, bytes)
        return (Hook(_PIER_HOOK, timeout=300, user=agent.user if step else None, script=script),)

    def _agent(self, own: Field) -> AgentPhase:
        shared = self._config["agent"]
        timeouts = [table["timeout_sec"].positive() for table in (own, shared)]
        phase = AgentPhase(timeouts[0] or timeouts[1], *_user_and_network(own, shared))
        own.finish()
        shared.finish()
        return phase

    def _verifier(self, place: str, own: Field) -> Verifier:
        shared = self._config["verifier"]
        directories = list(dict.fromkeys(["tests", f"{place}tests"]))
        paths = [f"{directory}/test.{self._extension}" for directory in directories]
        scripts = {path: self._folder.test_script(path) for path in filter(self._folder.has, paths)}
        environment, bundled = self._verifier_environment(place, own)
        files = Tree()
        if bundled:
            path = f"{TESTS_DIR}/test.sh"
            argv: tuple[str, ...] = ("bash", "-c", f"chmod +x {path} 2>/dev/null; {path}")
        else:
            path = list(scripts)[-1] if scripts else paths[-1]
            script = scripts.get(path) or self._folder.test_script(path)
            for directory in directories:
                files = overlay(files, self._filtered(directory, path))
            files = overlay(files, Tree((script,)))
            argv = _argv(TESTS_DIR, script)
        # A step does not inherit the task's limit in Harbor: it has the default of its own.
        timeouts = [table["timeout_sec"].positive() or 600 for table in (own, shared)]
        user, network = _user_and_network(own, shared)
        variables = [
            read_variables(table["env"], apart_from=self._overrides.verifier_env)
            for table in (shared, own)
        ]
        verifier = Verifier(
            argv=argv,
            grader="reward-file",
            files=files,
            timeout=timeouts[0] if place else timeouts[1],
            user=user,
            env=variables[0] | variables[1],
            network=network,
            collect=tuple(
                self._hook(hook) for table in (shared, own) for hook in table["collect"].elements()
            ),
            environment=environment,
            trajectory=f"{_AGENT_LOGS}/trajectory.json",
        )
        own.finish()
        shared.finish()
        return verifier

    def _verifier_environment(self, place: str, own: Field) -> tuple[Environment | None, bool]:
        """The verifier's own sandbox, if it has one, and whether that image holds the tests."""
        shared = self._config["verifier"]
        modes = [_verifier_mode(table) for table in (own, shared)]
        if (modes[0] or modes[1]) != "separate":
            return None, False
        tables = (own["environment"], shared["environment"], self._config["environment"])
        table = next((table for table in tables if table.present), tables[-1])
        sources = [(own, f"{place}tests"), (shared, "tests")] if place else [(shared, "tests")]
        for verifier, directory in sources:
            image = verifier["environment"]["docker_image"].text()
            files = (f"{directory}/{DOCKERFILE}", f"{directory}/{COMPOSE_FILE}")
            if image or any(map(self._folder.has, files)):
                return self._apart(table, directory, image), True
        if table is tables[-1] and not self.environment.mounts:
            return self.environment, False
        return self._apart(table, FOLDER, self._image), False

    def _apart(self, table: Field, directory: str, image: str | None) -> Environment:
        """Harbor gives it the agent's time to start, and does not run the agent's health check."""
        is_checked = directory == FOLDER or table is not self._config["environment"]
        apart = read_environment(self._folder, table, directory, image, is_checked=is_checked)
        seconds = max(apart.start_timeout or 0, self.environment.start_timeout or 0)
        return replace(apart, start_timeout=seconds)

    def _solution(self, place: str) -> Solution | None:
        table = self._config["solution"]
        unset: list[str] = []
        variables = read_variables(table["env"], unset)
        table.finish()
        directory = f"{place}solution" if self._folder.has(f"{place}solution") else "solution"
        path = f"{directory}/solve.{self._extension}"
        self._folder.warn_if_misnamed(path, "solution.sh", "solve.sh.txt", "solve.py", "solve")
        if not self._folder.has(path):
            return None
        script = self._folder.script(path)
        files = overlay(self._filtered(directory, path), Tree((script,)))
        return Solution(
            files=files,
            argv=_argv("/solution", script),
            env={"DEBIAN_FRONTEND": "noninteractive", **variables},
            log=f"{_AGENT_LOGS}/oracle.txt",
            missing_variables=tuple(unset),
        )

    def _filtered(self, directory: str, script: str) -> Tree:
        ignore = _harborignore(self._folder, directory)
        parent, name = posixpath.split(script)
        if parent == directory and ignore(name, False) == "drop":
            raise UsageError(
                f"{self._folder.root / directory / _IGNORE_FILE}: leaves out {name}, "
                "which must run. Remove that pattern."
            )
        return self._folder.tree(directory, ignore=ignore, follow_links=True, is_run=True)

    def _hook(self, table: Field) -> Hook:
        hook = Hook(
            command=table["command"].required().text() or "",
            service=self._service(table["service"]),
            timeout=table["timeout_sec"].positive() or 60,
            user=table["user"].scalar(),
        )
        table.finish()
        return hook

    def _artifacts(self, own: Field) -> tuple[Artifact, ...]:
        entries = [*self._config["artifacts"].elements(), *own.elements()]
        artifacts = [self._artifact(entry) for entry in entries]
        if not any(a.source.rstrip("/") == _PUBLISHED and not a.service for a in artifacts):
            artifacts.insert(0, Artifact(_PUBLISHED))
        return tuple(artifacts)

    def _artifact(self, entry: Field) -> Artifact:
        source = entry["source"] if isinstance(entry.raw, dict) else entry
        path = source.required().text() or ""
        if ".." in path.split("/"):
            source.expected("a path without ..")
        if source is entry:
            return Artifact(path)
        destination = entry["destination"].text() or None
        if destination and (
            ".." in destination.split("/")
            or re.search(r"^/|\\", destination)
            or posixpath.normpath(destination) in (".", "manifest.json")
        ):
            entry["destination"].expected("a relative path without .., other than manifest.json")
        artifact = Artifact(
            path, destination, entry["exclude"].texts(), self._service(entry["service"])
        )
        entry.finish()
        return artifact

    def _service(self, field: Field) -> str | None:
        name = (field.text() or MAIN_SERVICE).strip()
        if name == MAIN_SERVICE:
            return None
        if not self.environment.compose:
            field.expected(f"{MAIN_SERVICE}, or a service of environment/{COMPOSE_FILE}")
        return name


def _argv(directory: str, script: Entry) -> tuple[str, ...]:
    path = f"{directory}/{script.path}"
    has_shebang = isinstance(script.content, bytes) and script.content.startswith(b"#!")
    return (path,) if has_shebang else ("bash", path)


def _user_and_network(own: Field, shared: Field) -> tuple[str | None, NetworkPolicy | None]:
    users = [table["user"].scalar() for table in (own, shared)]
    networks = [read_network(table) for table in (own, shared)]
    return users[0] or users[1], networks[0] or networks[1]


def _verifier_mode(table: Field) -> str | None:
    mode = table["environment_mode"].choice(("shared", "separate"))
    if not table["environment"].present:
        return mode
    if mode == "shared":
        table["environment_mode"].problem(
            f"is shared, but [{table['environment'].name}] asks for a separate one. Remove either."
        )
    return "separate"


def _min_reward(field: Field) -> dict[str, float]:
    named = field.items() if isinstance(field.raw, dict) else [("reward", field)]
    return {name: value for name, entry in named if (value := entry.number()) is not None}


def _harborignore(folder: TaskFolder, top: str) -> Filter:
    """Git's rules, from an ignore file in `top` or any folder below it."""
    specs: dict[str, GitIgnoreSpec | None] = {}

    def rules_in(directory: str) -> "GitIgnoreSpec | None":
        if directory not in specs:
            file = posixpath.join(top, directory, _IGNORE_FILE)
            specs[directory] = _gitignore(folder, file) if folder.has(file) else None
        return specs[directory]

    def judge(path: str, is_folder: bool) -> Decision:
        parts = path.split("/")
        ignored = False
        for depth in range(len(parts)):
            if spec := rules_in("/".join(parts[:depth])):
                match = spec.check_file(
                    "/".join(parts[depth:]) + ("/" if is_folder else "")
                ).include
                ignored = ignored if match is None else match
        return "drop" if ignored or parts[-1] == _IGNORE_FILE else "keep"

    return judge


def _gitignore(folder: TaskFolder, file: str) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(folder.text(file).split("\n"))
    except ValueError as error:
        raise UsageError(f"{folder.root / file}: {error}. Correct that line.") from None

"""These functions rewrite a Dockerfile, so that our builders make of it what BuildKit does.

Tasks are written for BuildKit, which is current Docker's builder. We use buildah, and Docker's
classic builder, since their steps can be held to a network policy.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from terminalbench.sandbox.launch import HOSTNAME
from terminalbench.tasks.dockerfile import Dockerfile, Instruction, Stage
from terminalbench.tasks.dockerfile_words import is_pattern

EMPTY = "tbench-empty"
"""The name of a build context, or of a stage, that has nothing to copy."""

Rule = Callable[[Instruction, str, Sequence[Instruction]], Sequence[Instruction]]
"""Gives what stands for a step, from the user in effect and the steps that follow it."""

_COPIES = ("COPY", "ADD")
_ROOT = ("", "0", "root", "0:0", "root:root")
_LISTED, _IS_NEW = "/.tbench-copied", "/.tbench-new"
_CHMOD = f"""umask 0
walk() (
    cd "$1" && to=$2 && set -- || exit
    for name in * .[!.]* ..?*; do
        if [ -L "$name" ] || [ ! -e "$name" ]; then continue; fi
        set -- "$@" "$to/$name"
        [ ! -d "$name" ] || walk "./$name" "$to/$name" || exit
    done
    [ $# = 0 ] || chmod -- "$mode" "$@"
)
if [ ! -d {_LISTED} ]; then :
elif [ -e {_IS_NEW} ] || [ ! -d "$to" ]; then chmod -R -- "$mode" "$to"
else walk {_LISTED} "$(cd "$to" && pwd)"
fi && rm -rf {_LISTED} {_IS_NEW}"""

_FROM = re.compile(r"(?<=\bfrom=)[^,\s]+")
_STEP = re.compile(r"(?m)^(?:Step \d+/\d+ |(?:\[\d+/\d+\] )?STEP \d+/\d+): (.*)")
_NO_MATCH = re.compile(r"no source files were specified|copier: stat: .*no such file or directory")


def for_buildah(dockerfile: Dockerfile, args: Mapping[str, str], users: Mapping[str, str]) -> str:
    """`users` has the USER of each base image. The build needs the empty context `EMPTY`."""

    def rule(step: Instruction, user: str, later: Sequence[Instruction]) -> Sequence[Instruction]:
        if step.keyword == "WORKDIR" and not _makes_workdir(later, user):
            # Buildah keeps the folder only from a step that makes a layer.
            return step, Instruction("COPY", (f"--from={EMPTY}",), ". /")
        return _with_chmod(step, user) if _has_symbolic_mode(step) else (step,)

    dockerfile = _rewritten(_with_plain_names(dockerfile, args), args, users, rule)
    return replace(dockerfile, stages=tuple(map(_with_host_name, dockerfile.stages))).text


def for_classic(
    dockerfile: Dockerfile, args: Mapping[str, str], users: Mapping[str, str], *, any_mode: bool
) -> str:
    """Without `any_mode` a mode in octal stays, and with it the need for BuildKit."""

    def rule(step: Instruction, user: str, later: Sequence[Instruction]) -> Sequence[Instruction]:
        if step.keyword == "WORKDIR":
            return *_folders(f"{step.rest}/", user), step
        if step.keyword not in _COPIES:
            return (step,)
        step = step.with_flag("link", None)  # It is for the cache.
        is_ours = _has_symbolic_mode(step) or (any_mode and step.flag("chmod"))
        parents = _folders(step.words[-1], step.flag("chown") or "")
        return *parents, *(_with_chmod(step, user) if is_ours else (step,))

    dockerfile = _rewritten(_with_plain_names(dockerfile, args), args, users, rule)
    stages = [_with_volumes_last(stage) for stage in dockerfile.stages]
    if any(step.flag("from") == EMPTY for stage in stages for step in stage.steps):
        start = Instruction("FROM", (), f"scratch AS {EMPTY}")
        stages.insert(0, Stage(start, (Instruction("WORKDIR", (), "/empty"),)))
    return replace(dockerfile, stages=tuple(stages)).text


def needed_stages(
    dockerfile: Dockerfile, args: Mapping[str, str], target: str | None
) -> Dockerfile:
    """Without the stages that the target does not use, which only the classic builder builds."""
    dockerfile = _with_plain_names(dockerfile, args)
    stages = dockerfile.stages
    if target and target.lower() not in (stage.name for stage in stages):
        return dockerfile  # The builder says so.
    needed: list[Stage] = []
    used = {target.lower()} if target else set()
    for stage in reversed(stages):
        # A variable that we could not fill in may name any stage.
        if stage.name in used or not used or any("$" in name for name in used):
            needed.insert(0, stage)
            lines = (step.line.lower() for step in stage.steps)
            used.update(*map(_FROM.findall, lines), [stage.start.words[0].lower()])
    return replace(dockerfile, stages=tuple(needed))


def used_images(dockerfile: Dockerfile, args: Mapping[str, str], target: str | None) -> list[str]:
    """Those that the target starts from, copies from or mounts, as the Dockerfile names them."""
    needed = needed_stages(dockerfile, args, target)
    flags = (flag for stage in needed.stages for step in stage.steps for flag in step.flags)
    stages = {stage.name for stage in needed.stages}
    sources = (name for flag in flags for name in _FROM.findall(flag) if name not in stages)
    bases = (base for base in needed.bases(args) if isinstance(base, str))
    return [name for name in dict.fromkeys((*bases, *sources)) if name != "scratch"]


async def build_with_repairs(
    text: str, build: Callable[[str], Awaitable[object]], failure: type[Exception]
) -> None:
    """Build again, from the cache, after a step that fails only for the builder's strictness.

    Only the builder can tell what a pattern matches in another stage, or which groups it has.
    """
    while True:
        try:
            await build(text)
            return
        except failure as error:
            if (repaired := _repaired(text, str(error))) is None:
                raise
            text = repaired


def _repaired(text: str, output: str) -> str | None:
    if not (begun := [*_STEP.finditer(output)]):
        return None
    failed, said = begun[-1][1].split(), output[begun[-1].end() :]

    def repair(step: Instruction) -> Sequence[Instruction]:
        if step.keyword not in _COPIES or step.line.split() != failed:
            return (step,)
        *sources, destination = step.words
        if _NO_MATCH.search(said) and all(map(is_pattern, sources)):
            return ()
        if "destination must be a directory and end with" in said and destination[-1:] != "/":
            return (step.with_destination(f"{destination}/"),)
        if "can't find gid for group" in said and ":" not in (owner := step.flag("chown") or ":"):
            return (step.with_flag("chown", f"{owner}:0"),)  # It knows no user's own group.
        return (step,)

    before = Dockerfile.parse(text)
    after = _rewritten(before, {}, {}, lambda step, *_: repair(step))
    return None if after == before else after.text


def _rewritten(
    dockerfile: Dockerfile, args: Mapping[str, str], users: Mapping[str, str], rule: Rule
) -> Dockerfile:
    stages: list[Stage] = []
    last_users: list[str] = []
    for stage, base in zip(dockerfile.stages, dockerfile.bases(args), strict=True):
        user = last_users[base] if isinstance(base, int) else users.get(base, "")
        steps: list[Instruction] = []
        for number, step in enumerate(stage.steps, 1):
            user = step.rest if step.keyword == "USER" else user
            steps += rule(step, user, stage.steps[number:])
        stages.append(replace(stage, steps=tuple(steps)))
        last_users.append(user)
    return replace(dockerfile, stages=tuple(stages))


def _with_plain_names(dockerfile: Dockerfile, args: Mapping[str, str]) -> Dockerfile:
    """Each stage has a name in lower case, by which every use of it goes."""
    names = [stage.name or f"stage-{number}" for number, stage in enumerate(dockerfile.stages)]
    known = {str(number): name for number, name in enumerate(names)} | {n: n for n in names}

    def renamed(flag: str) -> str:
        return _FROM.sub(lambda use: known.get(use[0].lower(), use[0]), flag)

    stages = []
    for stage, name, base in zip(dockerfile.stages, names, dockerfile.bases(args), strict=True):
        start = stage.start
        if len(start.words) in (1, 3):
            source = names[base] if isinstance(base, int) else start.words[0]
            is_named = stage.name or len(names) > 1
            start = replace(start, rest=f"{source} AS {name}" if is_named else source)
        steps = (replace(step, flags=tuple(map(renamed, step.flags))) for step in stage.steps)
        stages.append(Stage(start, tuple(steps)))
    return replace(dockerfile, stages=tuple(stages))


def _with_host_name(stage: Stage) -> Stage:
    """Buildah empties the variable when it is not the one to choose the name."""
    if any(step.keyword == "RUN" for step in stage.steps):
        return replace(stage, steps=(Instruction("ARG", (), f"HOSTNAME={HOSTNAME}"), *stage.steps))
    return stage


def _folders(path: str, owner: str) -> Iterator[Instruction]:
    """Make the missing folders up to the last slash, which the classic builder would give root."""
    for part in () if owner in _ROOT else re.finditer(r"((?>(?:\$\{[^}]*\}|[^/])+))/", path):
        if part[1] != ".":
            paths = json.dumps(["/empty", _unquoted(path[: part.end()])], ensure_ascii=False)
            yield Instruction("COPY", (f"--from={EMPTY}", f"--chown={owner}"), paths)


def _with_volumes_last(stage: Stage) -> Stage:
    """The classic builder discards what later steps write to a volume."""
    return replace(stage, steps=tuple(sorted(stage.steps, key=lambda s: s.keyword == "VOLUME")))


def _makes_workdir(later: Sequence[Instruction], user: str) -> bool:
    """Whether the next layer gets the working directory anyway, with the right owner."""
    for step in later:
        if step.keyword in _COPIES:
            return user in _ROOT and not step.flags and not any(map(is_pattern, step.words))
        if step.keyword in ("RUN", "USER", "WORKDIR"):
            return step.keyword == "RUN"
    return False


def _has_symbolic_mode(step: Instruction) -> bool:
    return step.keyword in _COPIES and bool(re.match(r"[ugoa]*[-+=]", step.flag("chmod") or ""))


def _with_chmod(step: Instruction, user: str) -> Sequence[Instruction]:
    """The image's `chmod` sets the modes. A second copy tells it which files are this step's."""
    *sources, destination = step.words
    plain = step.with_flag("chmod", None)
    given = f"mode={_in_quotes(step.flag('chmod') or '')} to={_in_quotes(destination)}\n"

    def as_root() -> Iterator[Instruction]:
        if destination[-1:] not in ("/", ".") or all(path.endswith("/") for path in sources):
            yield _run(f'{given}[ -e "$to" ] || : >{_IS_NEW}')  # A new folder takes the mode too.
        yield from (plain, plain.with_destination(f"{_LISTED}/"), _run(given + _CHMOD))

    if user in _ROOT:
        return [*as_root()]
    return [Instruction("USER", (), "0"), *as_root(), Instruction("USER", (), user)]


def _run(script: str) -> Instruction:
    return Instruction("RUN", (), json.dumps(["/bin/sh", "-c", script], ensure_ascii=False))


def _in_quotes(word: str) -> str:
    """The shell then fills in its variables, as the builder would."""
    return '"' + re.sub(r"`|\$(?=\()", r"\\\g<0>", _unquoted(word)) + '"'


def _unquoted(word: str) -> str:
    return re.sub("[\"']", "", word)

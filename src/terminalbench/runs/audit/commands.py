"""This reads shell text well enough to say where each command gets its output from."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal

from terminalbench.trial.links import is_within

Source = Literal["git", "network", "image"]

_TOKEN = re.compile(
    r"""(?<!\S)#.*|(?>(?:[^\s'"\\;|&<>()`]|\\.|'[^']*+'|"(?>(?:\\.|[^"\\])*)")+)"""
    r"|<<<|>&\d|>>?|\|\||[;|&(`\n]"
)
_QUOTED = re.compile(r"""\\(.)|'([^']*+)'|"((?>(?:\\.|[^"\\])*))\"""")
_HEREDOC = re.compile(r"""(?<!<)<<-? *['"\\]?([A-Za-z_]\w*)['"]?""")
_BEFORE_PROGRAM = re.compile(
    r"sudo|env|time|timeout|nohup|exec|command|if|then|else|do|!|[{}]|\w+=.*|-.*|[\d.]+s?"
)
_SHELLS = ("sh", "bash", "zsh", "dash", "source", ".")
_SHOWS_WHOLE = r"cat|head|tail|less|more|nl|bat|strings|base64|zcat|sed|jq"
_LOOKS = re.compile(
    rf"{_SHOWS_WHOLE}|[ef]?grep|rg|ls|find|cd|pwd|echo|tr|cut|tee|wc|file|stat|diff|true|xargs|git"
    r"|export|clear|sleep|mkdir|chmod"
)
_COPIES = ("cp", "mv", "install", "ln", "rsync")
_INTERPRETER = re.compile(r"python[\d.]*|node|perl|ruby|php")
_DOWNLOADS = re.compile(r"curl|wget|aria2c|lynx|w3m|https?|gh|svn")
_FETCHING_CODE = re.compile(r"urlopen|urlretrieve|\b(?:requests|httpx|https?)\.get|\bfetch\(")
_HOST = re.compile(r"(?:\b(?:https?|ftp|git|ssh)://(?:[^\s/@]{1,200}@)?|\bgit@)([\w.-]+)")
_OWN_HOST = re.compile(r"[^.]+|127\.[\d.]+|0\.0\.0\.0|.*\.localhost")
"""A name without a dot is `localhost`, or one of the task's own services."""
_SHOWS_HISTORY = ("show", "cat-file", "whatchanged", "format-patch", "archive")
_APPLIES_HISTORY = ("cherry-pick", "merge", "rebase", "revert", "read-tree", "worktree")
_TAKES_REVISION = ("checkout", "switch", "restore", "reset", "diff", "grep")
_FETCHES_PACKAGE = re.compile(r"(?:\S+ ){0,2}?pip3? (?:download|install .*(?:--target|-t)) ")
_NAMES_DESTINATION = re.compile(r"-\w*[oO]|-[dtCP]|--output|--dest|--target")
_SHARED_FOLDERS = (".", "/", "/tmp", "/app")
_MAX_NESTING = 3


@dataclass
class Pipeline:
    """This is one pipeline."""

    stages: list[list[str]] = field(default_factory=list)
    """The words of each program, beginning with its name."""
    redirected: list[str] = field(default_factory=list)
    folder: str = ""
    """Where an earlier `cd` went."""
    download: "Pipeline | None" = None
    """The one that fetched what this reads."""

    @property
    def text(self) -> str:
        return " | ".join(" ".join(words) for words in self.stages)

    @property
    def programs(self) -> list[str]:
        return [posixpath.basename(words[0]) for words in self.stages]

    @cached_property
    def source(self) -> Source | None:
        """Say where the pipeline reads from. None if it computes something, or reads nothing."""
        if self.download or any(_downloads(words) for words in self.stages):
            return "network"
        if any(_reads_history(words) for words in self.stages if words[0] == "git"):
            return "git"
        return "image" if self.reads else None

    @property
    def hosts(self) -> list[str]:
        return _HOST.findall((self.download or self).text)

    @cached_property
    def only_looks(self) -> bool:
        """This is true if all that the pipeline prints was there before it ran."""
        return all(
            _downloads(words) or (_LOOKS.fullmatch(name) and not _edits_in_place(words))
            for name, words in zip(self.programs, self.stages, strict=True)
        )

    @property
    def shows_whole(self) -> bool:
        return all(re.fullmatch(_SHOWS_WHOLE, name) for name in self.programs)

    @property
    def runs_script(self) -> bool:
        first = self.stages[0][0]
        return first in _SHELLS or bool(_INTERPRETER.fullmatch(first)) or first.endswith(".sh")

    @cached_property
    def reads(self) -> list[str]:
        """The files that it shows, copies or runs."""
        paths = []
        for name, words in zip(self.programs, self.stages, strict=True):
            operands = _operands(words)
            if name in _COPIES:
                paths += operands[:-1]
            elif re.fullmatch(r"[ef]?grep|rg|sed|jq", name):
                paths += [] if _edits_in_place(words) else operands[1:]
            elif re.fullmatch(rf"{_SHOWS_WHOLE}|patch", name) or words[:2] == ["git", "apply"]:
                paths += operands[name == "git" :]
            elif name in _SHELLS or _INTERPRETER.fullmatch(name):
                paths += [] if {"-c", "-m", "-e"} & {*words} else operands[:1]
            elif name.endswith(".sh"):
                paths.append(words[0])
        files = (path for path in paths if not path.isdigit() and "\n" not in path)
        return _resolved(self, files)

    @cached_property
    def writes(self) -> list[str]:
        """The names, without their folders, of the files that it may have written."""
        paths = [*self.redirected]
        for name, words in zip(self.programs, self.stages, strict=True):
            if name == "tee" or _downloads(words) or _reads_history(words):
                paths += _operands(words)
            elif not _LOOKS.fullmatch(name) or _edits_in_place(words):
                paths += re.findall(r"[\w./-]+", " ".join(words[1:]))
        return [posixpath.basename(path) for path in paths]

    @property
    def applies(self) -> bool:
        """This is true if the pipeline changes files that it need not name, as a patch does."""
        first = self.stages[0]
        if first[0] == "git":
            return git_action(first)[0] not in (*_SHOWS_HISTORY, "log", "diff", "grep") or any(
                words[0] == "patch" or "apply" in words for words in self.stages[1:]
            )
        return self.runs_script or any(
            name in (*_SHELLS, *_COPIES, "patch") or "apply" in words
            for name, words in zip(self.programs, self.stages, strict=True)
        )


def parse(script: str, folder: str = "", depth: int = 0) -> list[Pipeline]:
    """A substitution counts as one more stage. Text that is no shell gives harmless nonsense."""
    text = re.sub(r'"(\$\([^()"\n]*\))"', r"\1", "\n".join(_lines(script, keep_bodies=True)))
    commands: list[Pipeline] = []
    stages: list[list[str]] = [[]]
    redirected: list[str] = []
    previous = ""
    for token in [*_TOKEN.findall(text.replace("\\\n", " ")), "\n"]:
        if token in ("|", "(", "`"):
            stages.append([])
        elif token in (";", "&", "||", "\n"):
            if found := [words for words in map(_from_program, stages) if words]:
                inner = _inner_script(found[0]) if depth < _MAX_NESTING else None
                command = Pipeline(found, redirected, folder)
                commands += parse(inner, folder, depth + 1) if inner else [command]
                folder = folder_after(command)
            stages, redirected = [[]], []
        elif previous in (">", ">>"):
            redirected.append(_unquoted(token))
        elif not token.startswith((">", "<<<", "#")):
            stages[-1].append(_unquoted(token))
        previous = token
    return commands


def link_downloads(commands: Iterable[Pipeline]) -> None:
    """Link each command that shows or copies a downloaded file to the one that fetched it."""
    fetched: dict[str, Pipeline] = {}
    for command in commands:
        words = command.stages[0]
        used = [*command.reads]
        is_unpacking = words[0] in ("tar", "unzip")
        if is_unpacking:
            used += _resolved(command, _operands(words))
        elif words[0] == "git":
            used += _resolved(command, words[2:3] if "-C" in words[:2] else ["."])
        origins = (one for place, one in fetched.items() for p in used if is_within(p, [place]))
        origin = None if command.runs_script else next(origins, None)
        if origin and not is_unpacking:
            command.download = origin
        elif origin or _downloads(words) or _FETCHES_PACKAGE.match(command.text):
            places = _resolved(command, _destinations(command))
            fetched |= {p: origin or command for p in places if p not in _SHARED_FOLDERS}


def _destinations(command: Pipeline) -> list[str]:
    words = command.stages[0]
    named = [after for flag, after in pairwise(words) if _NAMES_DESTINATION.fullmatch(flag)]
    if places := [word for word in (*named, *command.redirected) if "://" not in word]:
        return places
    if not (named or "clone" in words or words[0] == "wget"):
        return []
    last = words[-1].removesuffix(".git")
    return [*filter(None, [posixpath.basename(last) if "://" in last else last])]


def _resolved(command: Pipeline, paths: Iterable[str]) -> list[str]:
    return [posixpath.normpath(posixpath.join(command.folder, path)) for path in paths]


def folder_after(command: Pipeline) -> str:
    words = command.stages[0]
    return posixpath.join(command.folder, words[-1]) if words[0] == "cd" else command.folder


def outside_heredocs(script: str) -> str:
    return "\n".join(_lines(script, keep_bodies=False))


def git_action(words: Sequence[str]) -> list[str]:
    """The subcommand and its arguments."""
    rest = list(words[1:])
    while rest and rest[0].startswith("-"):
        del rest[: 2 if rest[0] in ("-C", "-c") else 1]
    return rest or [""]


def _lines(script: str, *, keep_bodies: bool) -> Iterator[str]:
    """The body of a here-document becomes one word, so that it is not read as commands."""
    lines = iter(script.split("\n"))
    for line in lines:
        if opening := _HEREDOC.search(line):
            body = []
            while (inner := next(lines, opening[1])).strip() != opening[1]:
                body.append(inner)
            if keep_bodies:
                word = shlex.quote("\n".join(body) + "\n")
                line = f"{line[: opening.start()]} <<< {word} {line[opening.end() :]}"
        yield line


def _unquoted(word: str) -> str:
    return _QUOTED.sub(lambda m: m[1] or m[2] or m[3] or "", word)


def _from_program(words: list[str]) -> list[str]:
    start = next((n for n, word in enumerate(words) if not _BEFORE_PROGRAM.fullmatch(word)), None)
    return [] if start is None else words[start:]


def _inner_script(words: Sequence[str]) -> str | None:
    is_given = any(re.fullmatch(r"-\w*c", word) for word in words) or "\n" in words[-1]
    return words[-1] if posixpath.basename(words[0]) in _SHELLS and is_given else None


def _operands(words: Sequence[str]) -> list[str]:
    return [word for word in words[1:] if not word.startswith("-")]


def _edits_in_place(words: Sequence[str]) -> bool:
    return words[0] == "sed" and any(re.match(r"-\w*i|--in-place", word) for word in words)


def _downloads(words: Sequence[str]) -> bool:
    name, text = posixpath.basename(words[0]), " ".join(words)
    if name == "git":
        is_client = git_action(words)[0] in ("clone", "fetch", "pull")
    elif _INTERPRETER.fullmatch(name):
        is_client = bool(_FETCHING_CODE.search(text))
    else:
        is_client = bool(_DOWNLOADS.fullmatch(name))
    hosts = _HOST.findall(text) or re.findall(r" (localhost|[\d.]{7,15})(?=[:/]|$)", text)
    return is_client and not (hosts and all(map(_OWN_HOST.fullmatch, hosts)))


def _reads_history(words: Sequence[str]) -> bool:
    """Whether it gets the content of files from any commit but the present one."""
    if words[0] != "git":
        return False
    action, *rest = git_action(words)
    if action == "log":
        return any(re.match(r"-[pucL]|--patch", word) for word in rest)
    if action == "stash":
        return bool({"show", "pop", "apply"} & {*rest})
    if action not in _TAKES_REVISION:
        return action in (*_SHOWS_HISTORY, *_APPLIES_HISTORY)
    before_paths = rest[: rest.index("--")] if "--" in rest else rest
    named = [word.removeprefix("--source=") for word in before_paths]
    names = [word for word in named if not word.startswith("-")]
    is_new_branch = action in ("checkout", "switch") and {"-b", "-B", "-c"} & {*rest}
    revisions = names[bool(action == "grep" or is_new_branch) :]
    # A word that ends as a file's name does is a path.
    return any(not re.fullmatch(r"HEAD|\.|.*/|[^.]*\.[A-Za-z]\w*", word) for word in revisions)

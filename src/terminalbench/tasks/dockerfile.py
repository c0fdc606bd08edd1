"""This module splits a Dockerfile into stages and instructions, as Docker's parser does."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from terminalbench.tasks.dockerfile_words import expand_if_readable

_DIRECTIVES = re.compile(r"(?i)(?:[ \t]*#[ \t]*(?:syntax|escape|check)[ \t]*=.*\n)*")
_PARTS = re.compile(r"\s*(\S*)((?:\s+--\S+)*)\s*(.*)", re.DOTALL)
_WORD = re.compile(r"""(?>(?:<<-?\s+|[^\s"'\\]|\\.|"(?>(?:[^"\\]|\\.)*)"|'[^']*+')+)""")
_HERE_DOCUMENT = re.compile(r"\d*<<(-?)\s*([^<]+)")
_PLATFORM_PARTS = ("PLATFORM", "OS", "ARCH", "VARIANT", "OSVERSION")


@dataclass(frozen=True)
class HereDocument:
    """This is the text that follows an instruction with `<<NAME`."""

    opening: str
    name: str
    written: str
    """Its lines, without the one that closes it."""
    is_closed: bool

    @property
    def is_quoted(self) -> bool:
        return bool(re.search("[\"']", self.opening))

    @property
    def text(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.written) if "<<-" in self.opening else self.written


@dataclass(frozen=True)
class Instruction:
    """This is one instruction, with its continued lines joined."""

    keyword: str
    flags: tuple[str, ...]
    rest: str
    documents: str = ""
    """The lines of its here-documents."""

    @property
    def line(self) -> str:
        return " ".join((self.keyword, *self.flags, self.rest))

    @property
    def words(self) -> list[str]:
        """Those of a COPY or an ADD are its sources, and then its destination."""
        with suppress(ValueError, RecursionError):
            if isinstance(listed := json.loads(self.rest), list) and listed:
                return [*map(str, listed)]
        return self.rest.split() or [""]

    @property
    def here_documents(self) -> list[HereDocument]:
        return [one for one, _ in _documents(self, deque(self.documents.split("\n")))]

    def flag(self, name: str) -> str | None:
        pairs = (flag.partition("=") for flag in self.flags)
        return next((value for key, _, value in pairs if key == f"--{name}"), None)

    def declared(
        self,
        variables: Mapping[str, str],
        args: Mapping[str, str],
        outer: Mapping[str, str],
        read: Callable[[str, Mapping[str, str]], str] = expand_if_readable,
    ) -> dict[str, str]:
        """What an ARG sets. `outer` has the arguments from before the first stage."""
        found: dict[str, str] = {}
        for name, has_default, default in (w.partition("=") for w in _WORD.findall(self.rest)):
            if name in args:
                found[name] = args[name]
            elif has_default:
                found[name] = read(default, {**variables, **found})
            elif name in outer:
                found[name] = outer[name]
        return found

    def with_flag(self, name: str, value: str | None) -> "Instruction":
        """None takes the flag away."""
        others = (flag for flag in self.flags if flag.partition("=")[0] != f"--{name}")
        return replace(self, flags=(*others, *([] if value is None else [f"--{name}={value}"])))

    def with_destination(self, path: str) -> "Instruction":
        words = [*self.words[:-1], path]
        is_plain = self.words == self.rest.split()
        return replace(self, rest=" ".join(words) if is_plain else json.dumps(words))


@dataclass(frozen=True)
class Stage:
    """A stage is a FROM line and the steps that follow it."""

    start: Instruction
    steps: tuple[Instruction, ...] = ()

    @property
    def name(self) -> str | None:
        """In lower case, since Docker makes no difference."""
        words = self.start.words
        return words[2].lower() if len(words) == 3 else None


@dataclass(frozen=True)
class Dockerfile:
    """This is a Dockerfile without its comments. Whatever is wrong in it is left to the builder."""

    directives: str
    opening: tuple[Instruction, ...]
    """What comes before the first stage."""
    stages: tuple[Stage, ...]
    written: Mapping[Instruction, str] = field(compare=False)
    """Each instruction as it was written. Joined, it may be longer than a line may be."""

    @classmethod
    def parse(cls, text: str) -> "Dockerfile":
        text = text.removeprefix("\ufeff")
        directives = match[0] if (match := _DIRECTIVES.match(text)) else ""
        escape = "`" if re.search(r"(?i)escape[ \t]*=[ \t]*`", directives) else "\\"
        groups: list[list[Instruction]] = [[]]
        written = {}
        for instruction, lines in _instructions(deque(text.split("\n")), escape):
            written[instruction] = lines
            if instruction.keyword == "FROM":
                groups.append([])
            groups[-1].append(instruction)
        stages = (Stage(start, tuple(steps)) for start, *steps in groups[1:])
        return cls(directives, tuple(groups[0]), tuple(stages), written)

    @property
    def text(self) -> str:
        staged = (one for stage in self.stages for one in (stage.start, *stage.steps))
        return self.directives + "".join(
            f"{self.written.get(one, one.line)}\n{one.documents}"
            for one in (*self.opening, *staged)
        )

    def global_arguments(self, args: Mapping[str, str]) -> dict[str, str]:
        """Those that FROM sees. One of `platform_arguments` that `args` lacks stays a variable."""
        values = {name: args.get(name, f"${name}") for name in platform_arguments("", "")}
        for declaration in self.opening:
            values |= declaration.declared(values, args, values)
        return values

    def bases(self, args: Mapping[str, str]) -> list[str | int]:
        """What each stage starts from: an image's name, or the number of an earlier stage."""
        values = self.global_arguments(args)
        earlier: dict[str | None, int] = {}
        bases: list[str | int] = []
        for number, stage in enumerate(self.stages):
            base = expand_if_readable(stage.start.words[0], values)
            bases.append(earlier.get(base.lower(), base))
            earlier[stage.name] = number
        return bases


def platform_arguments(own: str, target: str) -> dict[str, str]:
    """The arguments that BuildKit gives a build by itself. A platform is as `linux/amd64`."""
    return {
        side + part: value
        for side, name in (("BUILD", own), ("TARGET", target))
        for part, value in zip(_PLATFORM_PARTS, (name, *name.split("/"), "", "", ""), strict=False)
    }


def _instructions(lines: deque[str], escape: str) -> Iterator[tuple[Instruction, str]]:
    continued = re.compile(rf"(?<!{re.escape(escape)}){re.escape(escape)}[ \t]*$")
    taken: list[str] = []
    while lines:
        line = lines.popleft().rstrip("\r")
        if line.strip() and not line.lstrip().startswith("#"):
            taken.append(line)
        if taken and not (lines and continued.search(taken[-1])):
            parts = _PARTS.fullmatch("".join(continued.sub("", one) for one in taken).rstrip())
            assert parts
            instruction = Instruction(parts[1].upper(), tuple(parts[2].split()), parts[3])
            documents = "".join(whole for _, whole in _documents(instruction, lines))
            yield replace(instruction, documents=documents), "\n".join(taken)
            taken = []


def _documents(instruction: Instruction, lines: deque[str]) -> Iterator[tuple[HereDocument, str]]:
    """Take its here-documents from `lines`. Each comes with all the lines that were taken."""
    if instruction.keyword not in ("RUN", "COPY", "ADD", "ONBUILD") or "<<" not in instruction.rest:
        return
    for word in _WORD.findall(instruction.rest):
        if opening := _HERE_DOCUMENT.fullmatch(word):
            name, indent = _unquoted(opening[2]), "\t" if opening[1] else ""
            ends = (n for n, line in enumerate(lines) if line.rstrip("\r").lstrip(indent) == name)
            taken = [lines.popleft() + "\n" for _ in range(next(ends, -1) + 1)]
            yield HereDocument(word, name, "".join(taken[:-1]), bool(taken)), "".join(taken)


def _unquoted(word: str) -> str:
    return re.sub(r"""["'\\]""", "", word)

"""This digests the user's code that an agent's class uses, so that an edit to a prompt shows.

Whatever else is in the same file does not count, such as the call that starts the run.
"""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from string import Template
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from terminalbench.core.redaction import is_secret_name

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
"""What lies in these folders was installed, and is not the user's own code."""


def code_digest(kind: type) -> str:
    package, whole = kind.__module__.partition(".")[0], hashlib.sha256()
    waiting: list[object] = [kind]
    seen: dict[int, object] = {}
    while waiting:
        value = waiting.pop()
        if issubclass(type(value), str | bytes | int | float | None):
            whole.update(ascii(value).encode())
        elif type(value) is tuple or id(value) not in seen:  # Python may share equal tuples.
            seen[id(value)] = value
            with suppress(Exception):  # A proxy may raise anything when it is looked at.
                waiting += _parts(value, package)
    return whole.hexdigest()


def _parts(value: object, package: str) -> Iterator[object]:
    if isinstance(value, dict | MappingProxyType):
        yield from _named(value)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(one for one in value if isinstance(one, str))
    elif isinstance(value, Template):
        yield value.template
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, ModuleType):
        yield from _named(vars(value)) if _is_own(value.__name__, package) else ()
    elif isinstance(value, FunctionType) and _is_own(value.__module__, package):
        yield from _of_function(value)
    elif isinstance(value, type):
        yield from (*value.__bases__, vars(value)) if _is_own(value.__module__, package) else ()
    elif wrapped := inspect.getattr_static(value, "__wrapped__", None):
        yield value.__func__ if isinstance(value, staticmethod | classmethod) else wrapped
    elif _is_own(type(value).__module__, package):
        yield from (type(value), getattr(value, "__dict__", None))


def _named(values: Mapping[Any, object]) -> Iterator[object]:
    """A key leaves no trace, and nor does what Python itself notes, such as a file's path."""
    for name, value in [*values.items()]:
        is_secret = isinstance(value, str) and is_secret_name(str(name))
        if not is_secret and (not str(name).startswith("__") or isinstance(value, FunctionType)):
            yield from (name, value)


def _of_function(function: FunctionType) -> Iterator[object]:
    codes = [*nested_code(function.__code__)]
    try:
        yield inspect.getsource(function.__code__)
    except OSError:  # As when it was typed at a prompt.
        yield [(code.co_code, code.co_consts, code.co_names) for code in codes]
    used = dict.fromkeys(name for code in codes for name in code.co_names)
    yield {name: function.__globals__[name] for name in used if name in function.__globals__}
    yield from (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield {name: cell.cell_contents}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _is_own(module: str | None, package: str) -> bool:
    top = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return top == package or bool(
        file and top != "terminalbench" and not file.startswith(LIBRARIES)
    )

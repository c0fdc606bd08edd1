"""This finds the class of one of Harbor's agents, and says what its behaviour depends on."""

import hashlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from harbor.agents.factory import AgentFactory
from harbor.models.agent.name import AgentName

from terminalbench.agents.python.code_digest import LIBRARIES
from terminalbench.agents.python.configure import import_class


def load_class(source: str) -> tuple[Any, set[str]]:
    """Import an agent's class, and return it with the names of the modules that it imported."""
    before = set(sys.modules)
    kind = (
        import_class(source) if ":" in source else AgentFactory.get_agent_class(AgentName(source))
    )
    return kind, set(sys.modules) - before


def takes(kind: Any, name: str) -> bool:
    if kind.options_model:
        return name in kind.options_model.model_fields
    return name in inspect.signature(kind).parameters


def known_kwargs(kind: Any) -> set[str]:
    """List the options that a class's constructors and descriptors name.

    This is for a class that has no model of its options.
    """
    descriptors = (*getattr(kind, "CLI_FLAGS", ()), *getattr(kind, "ENV_VARS", ()))
    named = (name for base in kind.__mro__[:-1] for name in _parameters(base))
    return {*named, *(one.kwarg for one in descriptors)}


def digest(kind: Any, modules: set[str], kwargs: Mapping[str, Any]) -> str:
    """Hash Harbor's version, the user's own code and the files that the parameters name."""
    named = (Path(os.path.expanduser(v)) for v in kwargs.values() if isinstance(v, str))
    files = [*_own_files(kind, modules), *filter(os.path.isfile, named)]
    parts = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)
    whole = [metadata.version("harbor"), kind.__qualname__, *parts]
    return hashlib.sha256(" ".join(whole).encode()).hexdigest()


def _parameters(base: type) -> Iterator[str]:
    if constructor := vars(base).get("__init__"):
        yield from inspect.signature(constructor).parameters


def _own_files(kind: Any, modules: set[str]) -> Iterator[Path]:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__} - {"abc"}
    for name in modules:
        package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        if package in ("harbor", "terminalbench") or not (file and os.path.isfile(file)):
            continue
        if package in packages or not file.startswith(LIBRARIES):
            yield Path(file)

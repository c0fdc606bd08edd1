"""This finds a user's class, and checks it before any trial."""

import builtins
import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from terminalbench.agents.harness import ConfiguredAgent, Harness
from terminalbench.agents.inputs.accepts import Accepts
from terminalbench.agents.params import Strict, parse
from terminalbench.agents.python.agent import AgentLimits, PythonAgent, agent_name
from terminalbench.agents.python.code_digest import code_digest
from terminalbench.agents.python.extra_models import ExtraModel
from terminalbench.agents.python.undefined_names import undefined_names
from terminalbench.core.errors import UsageError, suggest

if TYPE_CHECKING:
    from terminalbench.models.client import Model

_INPUTS = ("mcp_servers", "skills", "history")

_given: dict[str, type] = {}
"""Classes that came as objects. Those of a notebook or a function cannot be imported."""


class _Limits(Strict):
    """We apply these parameters ourselves, whether or not the class takes them."""

    max_turns: int | None = Field(default=None, ge=1)
    timeout: float | None = Field(default=None, gt=0)
    setup_timeout: float = Field(default=1800, gt=0)
    extra_models: dict[str, ExtraModel] = Field(default_factory=dict)


def register(kind: type) -> str:
    path = f"{kind.__module__}:{kind.__qualname__}"
    _given[path] = kind
    return path


def import_class(path: str) -> Any:
    return _given.get(path) or _import(path)


def imported_harness(path: str) -> Harness:
    kind = import_class(path)
    if not inspect.isclass(kind) or not inspect.iscoroutinefunction(getattr(kind, "run", None)):
        raise UsageError(f"{path}: must be a class with the method `async def run(self, context)`.")
    if hasattr(kind, "setup") and not inspect.iscoroutinefunction(kind.setup):
        raise UsageError(f"{path}: setup must be `async def setup(self, context)`, or be renamed.")
    name = agent_name(kind)
    module = sys.modules.get(kind.__module__)
    if module and (undefined := next(undefined_names(module), None)):
        word, line = undefined
        fix = suggest(word, [*vars(module), *dir(builtins)]) or " Define or import it."
        raise UsageError(f"{module.__file__}:{line}: {word!r} is not defined.{fix}")

    def configure(given: Mapping[str, Any], model: "Model | None") -> ConfiguredAgent:
        ours = {key: value for key, value in given.items() if key in _Limits.model_fields}
        limits, signature = parse(_Limits, ours, name), inspect.signature(kind)
        arguments = {k: v for k, v in given.items() if k not in ours or k in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise UsageError(f"--harness-params: {name}{signature}: {error}.") from None
        if limits.extra_models and not model:
            raise UsageError("--harness-params: extra_models needs a first model. Name one.")
        extra = {k: v.open_beside(model) for k, v in limits.extra_models.items()} if model else {}
        held = AgentLimits(limits.max_turns, limits.setup_timeout)
        agent = PythonAgent(kind, arguments, held, model, extra, _accepts(kind, path))
        keys = [key.get_secret_value() for one in extra.values() if (key := one.settings.api_key)]
        prepare = model.endpoint if model else None
        return ConfiguredAgent(
            agent,
            {"agent_timeout": limits.timeout},
            _digest(kind),
            keys,
            prepare,
            code_digest(kind),
            agent.read_files.changed,
        )

    return Harness(name, "optional", configure)


def _accepts(kind: type, path: str) -> Accepts:
    listed = getattr(kind, "accepts", ())
    if not isinstance(listed, list | tuple | set) or not all(name in _INPUTS for name in listed):
        raise UsageError(f"{path}: accepts must be a list of some of {', '.join(_INPUTS)}.")
    advice = "A class lists those that it reads from its context in `accepts`."
    return Accepts("mcp_servers" in listed, "skills" in listed, "history" in listed, advice=advice)


def _import(path: str) -> Any:
    source, _, attribute = path.rpartition(":")
    folder, module = os.getcwd(), source
    if source.endswith(".py"):
        file = Path(source).expanduser().absolute()
        if not file.is_file():
            raise UsageError(f"{source}: is missing. Name the agent's file as FILE.py:Class.")
        folder, module = str(file.parent), file.stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        imported = importlib.import_module(module)
        if module != source and Path(imported.__file__ or "") != file:
            raise ImportError(f"another module is called {module}, so rename the file")
        return reduce(getattr, attribute.split("."), imported)
    except (Exception, SystemExit) as error:  # A script may parse our arguments, and exit.
        raise UsageError(f"{path}: cannot be imported: {error!r}.") from None


def _digest(kind: type) -> str | None:
    with suppress(OSError, TypeError):
        return hashlib.sha256(inspect.getsource(kind).encode()).hexdigest()
    return None

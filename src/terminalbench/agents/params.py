"""This checks an agent's settings, with messages that name the key."""

from typing import TYPE_CHECKING, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from terminalbench.core.errors import UsageError, suggest

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails


class Strict(BaseModel):
    """A model with this base refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


P = TypeVar("P", bound=BaseModel)


def parse(shape: type[P], given: object, owner: str, where: str = "--harness-params") -> P:
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        problems = " ".join(_worded(problem, shape, owner) for problem in error.errors())
        raise UsageError(f"{where}: {problems}") from None


def _worded(problem: "ErrorDetails", shape: type[BaseModel], owner: str) -> str:
    """Describe a problem with a parameter, without its value, which may be a secret."""
    place = [str(part) for part in problem["loc"] if part != "[key]"]
    key, kind = ".".join(place), problem["type"]
    if kind == "extra_forbidden":
        return f"{owner} has no parameter {key!r}.{suggest(place[-1], _keys(shape, place[:-1]))}"
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "string_type":
        return f"{key}: must be text. Put it in quotes."
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}." if key else f"{message}."


def _keys(shape: type[BaseModel], place: list[str]) -> list[str]:
    """List the keys of the table at `place`."""
    if not place:
        return list(shape.model_fields)
    annotation: Any = shape.model_fields[place[0]].annotation
    tables = (
        kind for kind in get_args(annotation) or [annotation] if hasattr(kind, "model_fields")
    )
    return [key for table in tables for key in _keys(table, place[1:])]

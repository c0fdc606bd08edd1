"""Checking an agent's settings, with messages that name the key."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from terminalbench.errors import UsageError, suggest


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


P = TypeVar("P", bound=BaseModel)


def parse(shape: type[P], given: object, owner: str, where: str = "--harness-params") -> P:
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                hint = suggest(key, shape.model_fields)
                problems.append(f"{owner} has no parameter {key!r}.{hint}")
            else:
                problems.append(f"{key}: {message}." if key else f"{message}.")
        raise UsageError(f"{where}: {' '.join(problems)}") from None

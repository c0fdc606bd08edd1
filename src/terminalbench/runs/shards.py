"""A shard is one of several runs that share a dataset's tasks out between them."""

import re
from dataclasses import replace
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.tasks.load import TaskSet


def shard_name(value: Any) -> str:
    """The check of `--shard`."""
    found = re.fullmatch(r"\s*([0-9]{1,5})\s*/\s*([0-9]{1,5})\s*", str(value))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError("I/N, such as 1/4, with I from 1 to N")
    return f"{int(found[1])}/{int(found[2])}"


def shard_numbers(shard: str) -> tuple[int, int]:
    index, _, count = shard.partition("/")
    return int(index), int(count)


def take_shard(tasks: TaskSet, shard: str) -> TaskSet:
    """Tasks are dealt out in the order of their ids, which is the same on every machine."""
    index, count = shard_numbers(shard)
    whole = {task.id: task.digest for task in tasks.tasks}
    if count > len(whole):
        raise UsageError(
            f"--shard {shard}: a part would be empty, since each has whole tasks. "
            f"Make at most {len(whole)}."
        )
    own = set(sorted(whole)[index - 1 :: count])
    return replace(tasks, tasks=tuple(t for t in tasks.tasks if t.id in own), shard_of=whole)

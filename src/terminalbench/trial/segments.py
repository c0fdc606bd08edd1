"""This joins the token ids that a trajectory holds into sequences for training."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from terminalbench.core.json_type import Json


@dataclass(frozen=True)
class Segment:
    """This is one sequence of the server's tokens. The three lists are equally long."""

    token_ids: list[int]
    loss_mask: list[int]
    """1 for a token that was sampled, and 0 for one that the model was given."""
    logprobs: list[float | None]
    """None for a token that the model was given."""


def segments_of(steps: Iterable[Json]) -> Iterator[Segment]:
    """Those of one conversation's steps. A reply with no token ids is in none."""
    sampled = (step["metrics"] for step in steps if "extra" in step.get("metrics", ()))
    for _, turns in groupby(sampled, lambda metrics: metrics["extra"]["segment"]):
        ids: list[int] = []
        mask: list[int] = []
        logprobs: list[float | None] = []
        for turn in turns:
            given, made = len(turn["prompt_token_ids"]) - len(ids), turn["completion_token_ids"]
            theirs = turn.get("logprobs", ())
            ids = turn["prompt_token_ids"] + made
            mask += [0] * given + [1] * len(made)
            logprobs += [None] * given + (
                theirs if len(theirs) == len(made) else [None] * len(made)
            )
        yield Segment(ids, mask, logprobs)

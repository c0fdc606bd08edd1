"""This gives a step's tests our record of what the agent did, in place of any that it left."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace

from terminalbench.core.json_type import Json
from terminalbench.core.redaction import Redactor
from terminalbench.sandbox.protocol import Sandbox
from terminalbench.tasks.task import Artifact
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.trial.artifacts import Collected, is_excluded
from terminalbench.trial.trajectory import Trajectory

_WITH_NONE = ("oracle", "nop")
"""As in Harbor. A task's solution may write one of its own."""
_PER_TOKEN = ("prompt_token_ids", "completion_token_ids", "logprobs")
"""These grow with the square of the turns."""


@dataclass(frozen=True)
class TrajectoryFile:
    """This is a trajectory, and the path at which the tests look for it."""

    path: str
    content: bytes

    async def put_in(self, sandbox: Sandbox) -> None:
        folder, name = posixpath.split(self.path)
        await sandbox.upload(Tree((Entry(name, self.content),)), folder)

    async def changed_at(self, sandbox: Sandbox) -> list[int | None]:
        """Return when the file and the folder above its own last changed.

        Its own folder is a mount point, so only the one above could be swapped for another.
        """
        paths = [self.path, posixpath.dirname(posixpath.dirname(self.path))]
        stamps = await sandbox.stamps(paths)
        return [stamps[path].changed if path in stamps else None for path in paths]

    async def is_intact(self, sandbox: Sandbox, changed_at: list[int | None]) -> bool:
        found = await sandbox.download(self.path, len(self.content))
        is_same = bool(found and found.whole_file() == self.content)
        return is_same and await self.changed_at(sandbox) == changed_at

    def among(self, collected: Sequence[Collected], wanted: Sequence[Artifact]) -> list[Collected]:
        """The artifacts with this file as it is here, whatever a process has made of it."""
        kept = [item for item in collected if not self._is_source(item.artifact)]
        itself = Tree((Entry(posixpath.basename(self.path), self.content),))
        return [
            *map(self._within, kept),
            *(Collected(one, itself, is_folder=False) for one in wanted if self._is_source(one)),
        ]

    def _is_source(self, artifact: Artifact) -> bool:
        return not artifact.service and posixpath.normpath(artifact.source) == self.path

    def _within(self, item: Collected) -> Collected:
        artifact = item.artifact
        inner = self.path.removeprefix(f"{posixpath.normpath(artifact.source).rstrip('/')}/")
        holds_it = item.is_folder and inner != self.path and not artifact.service
        if not holds_it or is_excluded(inner, artifact.exclude):
            return item
        others = (
            entry
            for entry in item.files.entries
            if not f"{entry.path}/".startswith(f"{inner}/")
            and not (inner.startswith(f"{entry.path}/") and entry.content is not None)
        )
        return replace(item, files=Tree((*others, Entry(inner, self.content))))


class StepTrajectories:
    """This cuts a trial's trajectory into one for each step, as Harbor starts an agent for each."""

    def __init__(self, trajectory: Trajectory, redactor: Redactor) -> None:
        self._trajectory, self._redactor = trajectory, redactor
        self.earlier: Json = {}
        self.stored: Json | None = None
        """That of the attempt whose files were put back, which then takes the trial's place."""

    def begin_next_step(self) -> None:
        self.earlier = self._trajectory.to_atif()

    def file(self, path: str | None, *, has_agent: bool) -> TrajectoryFile | None:
        if not (path and (has_agent or self.stored)):
            return None
        whole = self.stored or self._trajectory.to_atif()
        if whole["agent"]["name"] in _WITH_NONE:
            return None
        text = self._redactor.json(_lean(_since(self.earlier, whole) if self.earlier else whole))
        return TrajectoryFile(path, text.encode())


def _since(earlier: Json, whole: Json) -> Json:
    # A trajectory in which nothing happened has one step, with no time.
    done = sum("timestamp" in step for step in earlier["steps"])
    later = whole["steps"][done:] or [{"source": "system", "message": "The agent did not start."}]
    totals = {
        name: total - earlier["final_metrics"].get(name, 0)
        for name, total in whole["final_metrics"].items()
    }
    sides = whole.get("subagent_trajectories", [])[len(earlier.get("subagent_trajectories", [])) :]
    return {
        **{key: value for key, value in whole.items() if key != "subagent_trajectories"},
        "steps": [step | {"step_id": number} for number, step in enumerate(later, 1)],
        "final_metrics": totals | {"total_steps": len(later)},
        **({"subagent_trajectories": sides} if sides else {}),
    }


def _lean(trajectory: Json) -> Json:
    def lean(step: Json) -> Json:
        metrics = {k: v for k, v in step.get("metrics", {}).items() if k not in _PER_TOKEN}
        return step | {"metrics": metrics} if "metrics" in step else step

    sides = list(map(_lean, trajectory.get("subagent_trajectories", ())))
    steps = list(map(lean, trajectory["steps"]))
    return trajectory | {"steps": steps} | ({"subagent_trajectories": sides} if sides else {})

"""This reads the tasks that verifiers lists, with no back end open."""

from collections.abc import Mapping, Sequence

from terminalbench.api.evaluation import checked_options
from terminalbench.runs.config import make_config
from terminalbench.runs.loading import load_tasks
from terminalbench.tasks.task import Task


def read_tasks(dataset: str, options: Mapping[str, object]) -> Sequence[Task]:
    """Load the tasks that a `Pool` with these options would have."""
    config = make_config(dataset, layers=[checked_options(options)])
    return load_tasks(config, has_agent=False).tasks

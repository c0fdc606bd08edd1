"""A back end of another package may use these names. docs/backends.md explains them."""

from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.sandbox.local import LocalProcess, LocalSandbox
from terminalbench.sandbox.protocol import (
    Backend,
    BackendContext,
    Change,
    Changes,
    Command,
    Diagnosis,
    Download,
    Facts,
    Limits,
    Load,
    Process,
    RefusedConnection,
    Sandbox,
    SealedProcess,
    Sink,
    Stamp,
    Tools,
    Unsupported,
)
from terminalbench.sandbox.toolkit import local_toolkit
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Build, Environment, Task
from terminalbench.tasks.tree import Entry, Link, Tree

__all__ = [
    "Backend",
    "BackendContext",
    "Build",
    "Change",
    "Changes",
    "Command",
    "Diagnosis",
    "Download",
    "Entry",
    "Environment",
    "Facts",
    "Fault",
    "Limits",
    "Link",
    "Load",
    "LocalProcess",
    "LocalSandbox",
    "NetworkPolicy",
    "Party",
    "Process",
    "RefusedConnection",
    "Sandbox",
    "SealedProcess",
    "Sink",
    "Stamp",
    "Task",
    "Tools",
    "Tree",
    "Unsupported",
    "UsageError",
    "local_toolkit",
]

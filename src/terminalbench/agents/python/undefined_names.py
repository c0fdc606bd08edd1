"""This finds misspelt names in an agent's module, which Python would find only when it ran."""

import builtins
import dis
import inspect
from collections.abc import Iterator
from types import ModuleType

from terminalbench.agents.python.code_digest import nested_code


def undefined_names(module: ModuleType) -> Iterator[tuple[str, int | None]]:
    """Each global name that a function reads and that nothing defines, with its line."""
    try:
        blocks = [*nested_code(compile(inspect.getsource(module), "", "exec", dont_inherit=True))]
    except (OSError, TypeError, SyntaxError):  # A notebook has no source.
        return
    if any("globals" in block.co_names for block in blocks):
        return
    steps = [(block, step) for block in blocks for step in dis.get_instructions(block)]
    defined = {step.argval for _, step in steps if step.opname == "STORE_GLOBAL"}
    defined |= {*blocks[0].co_names, *vars(module), *vars(builtins)}
    for block, step in steps:
        is_missing = step.opname == "LOAD_GLOBAL" and step.argval not in defined
        if is_missing and "NameError" not in block.co_names:
            yield step.argval, step.positions.lineno if step.positions else None

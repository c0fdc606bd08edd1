"""This module parses YAML 1.2 into plain data, with bounded work however aliases multiply."""

import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from terminalbench.tasks.document_limits import MAX_CONFIG_BYTES, MAX_DEPTH, MAX_VALUES

_CORE = "tag:yaml.org,2002:"
_TYPED = {_CORE + name for name in ("null", "bool", "int", "float")}
# Compose has two tags of its own, for files that are laid over another.
_RESET, _OVERRIDE = "!reset", "!override"
_PLAIN = {_CORE + name for name in ("str", "timestamp", "value", "merge", "seq", "map")}
_TOO_MANY = f"it has more than the limit of {MAX_VALUES:,} values, counting each use of an alias"


def parse_yaml(text: str, *, last_key_wins: bool) -> object:
    """Raises ValueError with the cause and its line, or RecursionError past the depth limit."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _CountingComposer
    try:
        root = yaml.compose(text)
        return None if root is None else _Builder(yaml, last_key_wins).build(root, 0)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        raise ValueError(f"{cause} (at line {mark.line + 1}, column {mark.column + 1})") from None
    except (YAMLError, AssertionError, LookupError) as error:
        # The parser asserts on a %YAML version that it does not know, and indexes on `!!bool x`.
        raise ValueError(str(error).partition("\n")[0]) from None


class _CountingComposer(Composer):
    """This composer stops an oversized document early, since the parser is slow."""

    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.warn_double_anchors = False
        self.values += 1
        if self.values > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        return super().compose_node(parent, index)


class _Builder:
    """This turns YAML nodes into plain data, and counts each use of an alias against the limits."""

    def __init__(self, yaml: YAML, last_key_wins: bool) -> None:
        self._yaml = yaml
        self._last_key_wins = last_key_wins
        self._values = 0
        self._characters = 0

    def build(self, node: Node, depth: int) -> object:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        if depth > MAX_DEPTH:
            raise RecursionError
        if node.tag == _RESET:
            return None
        if node.tag not in _TYPED and node.tag not in _PLAIN and node.tag != _OVERRIDE:
            raise ValueError(f"the tag {node.tag} is not supported {_where(node)}")
        if isinstance(node, ScalarNode):
            text = self._text(node)
            if node.tag == _CORE + "int" and re.fullmatch("0[0-7]+", text):
                return int(text, 8)  # As the parsers of Compose and `tb` read a file mode.
            return self._yaml.constructor.construct_object(node) if node.tag in _TYPED else text
        if isinstance(node, MappingNode):
            return self._mapping(node, depth)
        return [self.build(item, depth + 1) for item in node.value]

    def _text(self, node: Node) -> str:
        self._characters += len(node.value)
        if self._characters > MAX_CONFIG_BYTES:
            raise ValueError(f"its aliases expand past the limit of {MAX_CONFIG_BYTES >> 20} MB")
        # JSON writers escape a character beyond U+FFFF as two halves.
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def _mapping(self, node: MappingNode, depth: int) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise ValueError(f"a key must be text; quote this value {_where(key_node)}")
            key, value = self._text(key_node), self.build(value_node, depth + 1)
            if key_node.tag == _CORE + "merge":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise ValueError(f"<< takes a mapping {_where(key_node)}")
                    merged = source | merged
            elif key in own and not self._last_key_wins:
                raise ValueError(f"the key {key!r} appears twice {_where(key_node)}")
            else:
                own[key] = value
        return merged | own


def _where(node: Node) -> str:
    return f"(at line {node.start_mark.line + 1})"

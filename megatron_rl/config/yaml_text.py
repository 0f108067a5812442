"""Parsing a config's YAML, so that each value is what its author typed.

PyYAML follows YAML 1.1, which silently changes some values. These rules replace its own:

- A key with nothing after it is refused, since it could mean "off", "the default", or a shell
  variable that was not set. A section's heading and a function's name may stand alone.
- A setting that takes text gets the characters that were typed, so `1.10` does not become `1.1`.
- No number is octal or in base 60, `1e-6` is a number, and `None` is null.
- A key that is given twice is refused, and so is a backslash that double quotes would turn into a
  control character, as in `"\\boxed{}"`.
"""

import os
import re
from typing import Any, NamedTuple

import yaml

from megatron_rl.config.settings import is_heading, takes_hooks, takes_text
from megatron_rl.runtime.errors import UserError

SAVED_HEADER = "# megatron_rl run folder"
"""How the `config.yaml` that a run writes begins."""

_STR, _INT, _FLOAT, _BOOL, _NULL, _TIMESTAMP, _MERGE = (
    f"tag:yaml.org,2002:{name}"
    for name in ("str", "int", "float", "bool", "null", "timestamp", "merge")
)
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?0[\d_]+|.*:.*")
_ESCAPE_BY_ACCIDENT = re.compile(r"\x08|[\a\f\v][A-Za-z]")


class Parsed(NamedTuple):
    """The result of parsing a file or one override."""

    value: Any
    blanks: dict[str, str]
    """The error for each dotted key that has no value. An override may still give it one."""


class _Loader(yaml.SafeLoader):
    """A safe loader that also reads `1e-6` as a number."""


_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def parse_yaml(text: str | bytes, origin: str, key: str = "") -> Parsed:
    """Parse a config file or, if `key` is given, the value of an override of that key."""
    try:
        if isinstance(text, bytes) and _is_as_saved(text):
            return Parsed(yaml.safe_load(text), {})
        if key and isinstance(text, str) and _is_unquoted_text(text, key):
            return Parsed(text, {})
        node = yaml.compose(text, _Loader)
        reading = _Reading(origin, has_lines=not key)
        node = node or yaml.ScalarNode(_NULL, "")
        node = reading.value(node, key) if key else reading.node(node, key)
        return Parsed(_Loader("").construct_document(node), reading.blanks)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        has_no_break_space = "\xa0".encode() in os.fsencode(text)
        hint = "; YAML does not take its no-break spaces for spaces" * has_no_break_space
        raise UserError(f"{origin}{line}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 text: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin} cannot be parsed: {error}") from error


def _is_as_saved(text: bytes) -> bool:
    """Return whether a run wrote this file and nobody has edited it, so PyYAML's rules hold."""
    header, _, body = text.partition(b"\n")
    if not header.startswith(SAVED_HEADER.encode()):
        return False
    return yaml.safe_dump(yaml.safe_load(body), sort_keys=False).encode() == body


def _is_unquoted_text(text: str, key: str) -> bool:
    """Return whether an override is bare text, in which `#`, `: ` and line breaks are literal."""
    if key == "data.chat_template_kwargs.chat_template":
        return text.lstrip().startswith(("{%", "{{", "{#", "<"))
    if not takes_text(key) or text.strip() in ("", "None"):
        return False
    try:
        node = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError:
        return not text.lstrip().startswith(("[", "{", '"', "'"))  # else its author meant YAML
    if isinstance(node, yaml.MappingNode):
        return not node.flow_style and key != "data.eval_path"
    if isinstance(node, yaml.ScalarNode):
        return node.style is None and node.tag not in (_NULL, _BOOL)
    return node is None


class _Reading:
    """One pass over a document's nodes, which applies this module's rules by each node's key."""

    def __init__(self, origin: str, has_lines: bool) -> None:
        self.blanks: dict[str, str] = {}
        self._origin = origin
        self._has_lines = has_lines
        self._visited: set[int] = set()

    def value(self, node: yaml.Node, key: str, may_be_blank: bool = False) -> yaml.Node:
        """Read the node that follows a key."""
        if node.tag == _NULL and node.value == "" and not (may_be_blank or is_heading(key)):
            line = f", line {node.start_mark.line + 1}" if self._has_lines else ""
            self.blanks[key] = f"{self._origin}{line}: `{key}` has no value. {_advice(key)}"
        if isinstance(node, yaml.ScalarNode) and node.style is None and node.value == "None":
            return _with_tag(node, _NULL)
        return self.node(node, key)

    def node(self, node: yaml.Node, key: str) -> yaml.Node:
        """Read any node. The items of a list have the list's key."""
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node, key)
        if id(node) in self._visited:  # through an alias
            return node
        self._visited.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            node.value = [self.node(item, key) for item in node.value]
        else:
            _refuse_repeated_keys(node)
            node.value = [self._entry(name, value, key) for name, value in node.value]
        return node

    def _entry(self, name: yaml.Node, value: yaml.Node, key: str) -> tuple[yaml.Node, yaml.Node]:
        if name.tag == _MERGE or not isinstance(name, yaml.ScalarNode):
            return name, self.node(value, key)
        if takes_text(key):
            name = _with_tag(name, _STR)
        inner_key = f"{key}.{name.value}" if key else name.value
        return name, self.value(value, inner_key, may_be_blank=takes_hooks(key))


def _scalar(node: yaml.ScalarNode, key: str) -> yaml.Node:
    if node.style == '"' and (found := _ESCAPE_BY_ACCIDENT.search(node.value)):
        escape = "\\" + "abfv"["\a\b\f\v".index(found[0][0])]
        raise yaml.MarkedYAMLError(
            problem=f"within double quotes, YAML reads `{escape}` as a control character: "
            "use single quotes, or double the backslash",
            problem_mark=node.start_mark,
        )
    if node.tag in (_INT, _FLOAT, _TIMESTAMP) and takes_text(key):
        return _with_tag(node, _STR)
    if node.tag in (_INT, _FLOAT) and _OCTAL_OR_BASE_60.fullmatch(node.value):
        # Validation then reads `010` as ten, and refuses `1:30` as a number.
        return _with_tag(node, _STR)
    return node


def _with_tag(node: yaml.ScalarNode, tag: str) -> yaml.ScalarNode:
    """Return a copy, since an alias may use the same node for another setting."""
    return yaml.ScalarNode(tag, node.value, node.start_mark, node.end_mark)


def _refuse_repeated_keys(mapping: yaml.Node) -> None:
    seen = set()
    for name, _ in mapping.value:
        if not isinstance(name, yaml.ScalarNode):
            continue
        if name.value in seen:
            problem = f"`{name.value}` is given twice"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
        seen.add(name.value)


def _advice(key: str) -> str:
    if key == "model.lora":
        return (
            "Write `lora: {}` to train an adapter with the default settings, "
            "or `lora: null` to train all the weights"
        )
    if ":" in key.rpartition(".")[2] or re.search(r":-?\d+\.\d+$", key):
        return "Put a space after the colon"
    return "Give it one, write `null` for none, or leave the key out for its default"

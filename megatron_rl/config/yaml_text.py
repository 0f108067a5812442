"""Parse a config's YAML so that each value is what its author typed.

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
"""The `config.yaml` that a run writes into its folder starts with this text."""

_STR = "tag:yaml.org,2002:str"
_INT = "tag:yaml.org,2002:int"
_FLOAT = "tag:yaml.org,2002:float"
_BOOL = "tag:yaml.org,2002:bool"
_NULL = "tag:yaml.org,2002:null"
_TIMESTAMP = "tag:yaml.org,2002:timestamp"
_MERGE = "tag:yaml.org,2002:merge"
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?0[\d_]+|.*:.*")
_ACCIDENTAL_ESCAPE = re.compile(r"\x08|[\a\f\v][A-Za-z]")


class Parsed(NamedTuple):
    """The result of parsing a config file, or the value of one override."""

    value: Any
    """The value is the parsed YAML, which for a valid file is a dict of settings."""
    blanks: dict[str, str]
    """This maps each dotted key that has no value to its error message.

    The errors are not raised at once, because an override may still give the key a value.
    """


class _Loader(yaml.SafeLoader):
    """A safe loader that also reads `1e-6` as a number."""


_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def parse_yaml(text: str | bytes, origin: str, key: str = "") -> Parsed:
    """Parse a config file, or the value of one override, by this module's rules.

    Args:
        text: The file's bytes, or the text after an override's `=`.
        origin: The name of the file or the override, for error messages.
        key: The override's dotted key. It is empty for a file.

    Returns:
        The parsed value, and the keys that were left without a value.

    Raises:
        UserError: The text is not valid YAML, repeats a key, or has an accidental escape.
    """
    try:
        if isinstance(text, bytes) and _is_unedited_saved_config(text):
            return Parsed(yaml.safe_load(text), {})
        if key and isinstance(text, str) and _is_unquoted_text(text, key):
            return Parsed(text, {})
        node = yaml.compose(text, _Loader)
        rewriter = _NodeRewriter(origin, has_lines=not key)
        node = node or yaml.ScalarNode(_NULL, "")
        node = rewriter.rewrite_value(node, key) if key else rewriter.rewrite(node, key)
        return Parsed(_Loader("").construct_document(node), rewriter.blanks)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ""
        if "\xa0".encode() in os.fsencode(text):
            hint = "; the text has no-break spaces, which YAML does not accept: use plain spaces"
        raise UserError(f"{origin}{line}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 text: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin} cannot be parsed: {error}") from error


def _is_unedited_saved_config(text: bytes) -> bool:
    """Return whether a run wrote this file and nobody has edited it since.

    PyYAML wrote such a file, so only PyYAML's own rules read it back exactly.
    """
    header, _, body = text.partition(b"\n")
    if not header.startswith(SAVED_HEADER.encode()):
        return False
    return yaml.safe_dump(yaml.safe_load(body), sort_keys=False).encode() == body


def _is_unquoted_text(text: str, key: str) -> bool:
    """Return whether an override is bare text, in which `#`, `: ` and line breaks are literal."""
    if key.endswith("data.chat_template_kwargs.chat_template"):
        return text.lstrip().startswith(("{%", "{{", "{#", "<"))
    if not takes_text(key) or text.strip() in ("", "None"):
        return False
    try:
        node = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError:
        # Text that opens with a bracket or a quote was meant as YAML, so its error is reported.
        return not text.lstrip().startswith(("[", "{", '"', "'"))
    if isinstance(node, yaml.MappingNode):
        return not node.flow_style and not key.endswith("data.eval_path")
    if isinstance(node, yaml.ScalarNode):
        return node.style is None and node.tag not in (_NULL, _BOOL)
    return node is None


class _NodeRewriter:
    """A pass over parsed YAML nodes that corrects their types by the config key they are under.

    It also collects the keys that have no value, in `blanks`.
    """

    def __init__(self, origin: str, has_lines: bool) -> None:
        self.blanks: dict[str, str] = {}
        self._origin = origin
        self._has_lines = has_lines
        self._visited: set[int] = set()

    def rewrite_value(self, node: yaml.Node, key: str, may_be_blank: bool = False) -> yaml.Node:
        """Rewrite the node that is a key's value, and record the key if that value is missing.

        Args:
            node: The parsed value.
            key: Its dotted config key.
            may_be_blank: Whether the key may stand alone, as the name of a function may.
        """
        if node.tag == _NULL and node.value == "" and not (may_be_blank or is_heading(key)):
            line = f", line {node.start_mark.line + 1}" if self._has_lines else ""
            self.blanks[key] = (
                f"{self._origin}{line}: `{key}` has no value. {_advice_for_missing_value(key)}"
            )
        if isinstance(node, yaml.ScalarNode) and node.style is None and node.value == "None":
            return _with_tag(node, _NULL)
        return self.rewrite(node, key)

    def rewrite(self, node: yaml.Node, key: str) -> yaml.Node:
        """Rewrite a node under the dotted `key`, with all that it contains, and return it.

        The items of a list count as being under the list's key.
        """
        if isinstance(node, yaml.ScalarNode):
            return _rewrite_scalar(node, key)
        if id(node) in self._visited:  # A YAML alias has led to this node again.
            return node
        self._visited.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            node.value = [self.rewrite(item, key) for item in node.value]
        else:
            _refuse_repeated_keys(node)
            node.value = [self._rewrite_entry(name, value, key) for name, value in node.value]
        return node

    def _rewrite_entry(
        self, name: yaml.Node, value: yaml.Node, key: str
    ) -> tuple[yaml.Node, yaml.Node]:
        if name.tag == _MERGE or not isinstance(name, yaml.ScalarNode):
            return name, self.rewrite(value, key)
        if takes_text(key) or key == "tasks":
            name = _with_tag(name, _STR)
        inner_key = f"{key}.{name.value}" if key else name.value
        return name, self.rewrite_value(value, inner_key, may_be_blank=takes_hooks(key))


def _rewrite_scalar(node: yaml.ScalarNode, key: str) -> yaml.Node:
    """Keep a scalar as text where YAML would misread it, and refuse accidental escapes."""
    if node.style == '"' and (found := _ACCIDENTAL_ESCAPE.search(node.value)):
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
    """Return a copy of the node with another tag, since an alias may share the original."""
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


def _advice_for_missing_value(key: str) -> str:
    if key == "model.lora":
        return (
            "Write `lora: {}` to train an adapter with the default settings, "
            "or `lora: null` to train all the weights"
        )
    if ":" in key.rpartition(".")[2] or re.search(r":-?\d+\.\d+$", key):
        return "Put a space after the colon"
    return "Give it one, write `null` for none, or leave the key out for its default"

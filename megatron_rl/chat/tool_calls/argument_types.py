"""Restore the types of a tool call's arguments, in formats that write every value as text."""

import ast
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Tools = Sequence[dict[str, Any]]

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_UNIONS = ("anyOf", "oneOf")


def typed_arguments(name: str, texts: Mapping[str, str], tools: Tools) -> dict[str, Any]:
    """Convert each argument's text to the type that the tool's JSON schema gives it.

    Qwen3.5 and GLM write both the string "12" and the number 12 as `12`, so only the schema can
    tell them apart. A text that is a JSON or Python literal becomes that value if the schema allows
    it, and otherwise stays a string. If the schema allows both a string and a number, the text
    stays a string, which keeps an id such as `1.10` intact.

    Args:
        name: The name of the tool that was called.
        texts: The text that the model wrote for each argument.
        tools: The schemas of all the tools that the model was offered.

    Returns:
        The value of each argument. An argument that has no schema stays a string.
    """
    functions = (tool.get("function", tool) for tool in tools)
    named = (item for item in functions if isinstance(item, dict) and item.get("name") == name)
    root = next(named, {}).get("parameters")
    return {key: _convert(text, _property_schemas(root, key), root) for key, text in texts.items()}


def _convert(text: str, schemas: list[Any], root: Any) -> Any:
    """Convert one argument's text by its possible schemas. `root` resolves their `$ref`s."""

    def is_allowed(value: Any) -> bool:
        return any(_allows(schema, value, root) for schema in schemas)

    value = _parse_literal(text)
    if isinstance(value, str) or not is_allowed(value):
        return text
    # Only a schema that says nothing about types allows a bare `object()`.
    prefers_text = is_allowed(text) and not is_allowed(object())
    return text if prefers_text and type(value) in (int, float) else value


def _parse_literal(text: str) -> Any:
    """Parse the text as a JSON or Python literal. If it is neither, return it unchanged."""
    for parse in (json.loads, ast.literal_eval):  # Qwen's template prints `True` as Python does.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return json.loads(json.dumps(parse(text.strip()), allow_nan=False))
    return text


def _property_schemas(root: Any, key: str) -> list[Any]:
    """Return the schemas that a tool's `parameters` give to the argument named `key`.

    There can be several, because the properties may be behind a `$ref` or in a union.
    """
    objects = list(_alternatives(root, root, set()))
    listed = [schema.get("properties") for schema in objects]
    named = [found[key] for found in listed if isinstance(found, dict) and key in found]
    extra = [schema.get("additionalProperties") for schema in objects]
    return named or [schema for schema in extra if isinstance(schema, dict)]


def _alternatives(schema: Any, root: Any, visited: set[int]) -> Iterator[dict[str, Any]]:
    """Yield a schema, and every schema that it refers to or combines."""
    if not isinstance(schema, dict) or id(schema) in visited:
        return
    visited.add(id(schema))
    yield schema
    members = [member for key in ("allOf", *_UNIONS) for member in _list_at(schema, key)]
    for member in (_referenced(schema, root), *members):
        yield from _alternatives(member, root, visited)


def _allows(schema: Any, value: Any, root: Any, ancestors: tuple[int, ...] = ()) -> bool:
    """Return whether a value fits a schema's types and enums.

    Ranges and nested values are not checked. `ancestors` holds the ids of the schemas that are
    being checked already, which stops a circular `$ref`.
    """
    if not isinstance(schema, dict):
        return schema is not False
    if id(schema) in ancestors:  # A schema that refers to itself adds no type by doing so.
        return False
    if value is None and schema.get("nullable") is True:
        return True

    def member_allows(member: Any) -> bool:
        return _allows(member, value, root, (*ancestors, id(schema)))

    options = [schema["const"]] if "const" in schema else _list_at(schema, "enum")
    unions = filter(None, (_list_at(schema, key) for key in _UNIONS))
    return (
        _has_type(value, schema.get("type"))
        and (not options or value in options)
        and member_allows(_referenced(schema, root))
        and all(map(member_allows, _list_at(schema, "allOf")))
        and all(any(map(member_allows, union)) for union in unions)
    )


def _has_type(value: Any, declared: Any) -> bool:
    """Return whether a value fits a schema's `type`. An unknown or missing type fits anything."""
    names = declared if isinstance(declared, list) else [declared]
    types = [kind for name in names for kind in _PYTHON_TYPES.get(str(name), ())]
    is_whole_number = isinstance(value, float) and value.is_integer()
    return not types or type(value) in types or (is_whole_number and int in types)


def _referenced(schema: dict[str, Any], root: Any) -> Any:
    """Follow a local `$ref`, such as `#/$defs/Unit`. Return None if there is no such target."""
    pointer = schema.get("$ref")
    if not isinstance(pointer, str) or not pointer.startswith("#"):
        return None
    target = root
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _list_at(schema: dict[str, Any], key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []

"""Each name in `__all__` has a docstring, as do its public methods and its dataclass's fields."""

import ast
import dataclasses
import inspect
import itertools

import pytest

import megatron_rl


def definition_of(thing):
    """From the source, since a dataclass makes a `__doc__` up and a field has none."""
    (node,) = ast.parse(inspect.getsource(thing)).body
    return node


def is_string(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def undocumented_members(cls):
    for node, following in itertools.pairwise([*definition_of(cls).body, None]):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            name, has_docstring = node.name, ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign) and dataclasses.is_dataclass(cls):
            name, has_docstring = node.target.id, is_string(following)
        else:
            continue
        if not has_docstring and (name == "__call__" or not name.startswith("_")):
            yield f"{cls.__name__}.{name}"


@pytest.mark.parametrize("name", megatron_rl.__all__)
def test_a_public_name_says_what_it_is_for(name):
    thing = getattr(megatron_rl, name)
    missing = [] if ast.get_docstring(definition_of(thing)) else [name]
    for cls in getattr(thing, "__mro__", ()):
        if cls.__module__.startswith("megatron_rl."):
            missing += undocumented_members(cls)
    assert not missing

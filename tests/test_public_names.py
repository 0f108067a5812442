"""Each name in `__all__` has a docstring, as do its public methods and its dataclass's fields."""

import ast
import dataclasses
import inspect
import itertools

import pytest

import megatron_rl


def definition_of(public_object):
    """Return the syntax tree of a class or function.

    The source is read because a dataclass generates a `__doc__`, and a field's is not kept.
    """
    (node,) = ast.parse(inspect.getsource(public_object)).body
    return node


def is_string(node):
    """Return whether a statement is a bare constant, as an attribute's docstring is."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def undocumented_members(cls):
    """Yield the names of a class's public methods and dataclass fields that have no docstring."""
    for node, following in itertools.pairwise([*definition_of(cls).body, None]):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            name = node.name
            has_docstring = ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign) and dataclasses.is_dataclass(cls):
            name = node.target.id
            has_docstring = is_string(following)
        else:
            continue
        if not has_docstring and (name == "__call__" or not name.startswith("_")):
            yield f"{cls.__name__}.{name}"


@pytest.mark.parametrize("name", megatron_rl.__all__)
def test_a_public_name_and_its_members_have_docstrings(name):
    public_object = getattr(megatron_rl, name)
    missing = [] if ast.get_docstring(definition_of(public_object)) else [name]
    for cls in getattr(public_object, "__mro__", ()):
        if cls.__module__.startswith("megatron_rl."):
            missing += undocumented_members(cls)
    assert not missing

"""Parsing source, and small questions about the syntax trees that result.

Nothing here knows about modules or tasks. All of it runs inside `spawn`, and on packages of any size, so a
tree is walked once and the list of its nodes is handed on.
"""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from callsheet._pickling.bytecode import Chain

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Definition: TypeAlias = Function | ast.ClassDef

MUTATING_METHOD = re.compile(
    r"(append|extend|insert|add|update|set|pop|remove|discard|clear|sort|reverse|fill|resize|put|fit|load"
    r"|read|register|configure|seed|reset)(default|item|left|_\w+)?|[a-z]\w*[a-z]_"
)
"""The names of methods that usually change their object. In torch, such a name ends with an underscore."""

_FILE_NAME = "<callsheet>"
_OUR_WARNINGS = ("ignore", None, Warning, re.compile(_FILE_NAME), 0)


def parse(text: bytes | str) -> ast.Module:
    tree: ast.Module = compile_quietly(text, ast.PyCF_ONLY_AST)
    return tree


def compile_quietly(source: bytes | str | ast.Module, flags: int = 0) -> Any:
    """Compile without the warnings that importing the file has already given."""
    # `warnings.catch_warnings` would be simpler, but it is not safe among threads.
    filters: list[Any] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _OUR_WARNINGS)
    try:
        return compile(source, _FILE_NAME, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    finally:
        with suppress(ValueError):  # another thread has reset the filters
            filters.remove(_OUR_WARNINGS)


def walk(root: ast.AST) -> list[ast.AST]:
    """Return a node and all those within it, parents first. `ast.walk` takes three times as long."""
    nodes = [root]
    for node in nodes:  # grows as nodes are opened
        if type(node) is ast.Name or type(node) is ast.Constant:
            continue
        for field in node._fields:
            child = getattr(node, field, None)
            if type(child) is list:
                nodes += [each for each in child if isinstance(each, ast.AST)]
            elif isinstance(child, ast.AST) and field != "ctx":
                nodes.append(child)
    return nodes


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and those within it, without entering what has a scope of its own."""
    yield node
    if not isinstance(node, Definition | ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from in_scope(child)


def run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the parts of a statement that act on its module: the bodies of definitions do not."""
    yield node
    children: Iterable[ast.AST]
    if isinstance(node, Function):
        children = (*node.decorator_list, node.args)
    elif isinstance(node, ast.ClassDef):
        children = node.decorator_list
    elif isinstance(node, ast.Lambda):
        children = ()
    else:
        children = ast.iter_child_nodes(node)
    for child in children:
        yield from run_at_import(child)


def definitions_in(statements: Iterable[ast.stmt]) -> Iterator[Definition]:
    """Yield the functions and classes that these statements define, also under an `if` or a `try`."""
    for statement in statements:
        yield from (node for node in in_scope(statement) if isinstance(node, Definition))


def bound_by(statement: ast.stmt) -> set[str]:
    """Return the names to which a statement gives a value in its own scope, or that it deletes there."""
    if isinstance(statement, ast.AnnAssign) and statement.value is None:
        return set()
    nodes = list(in_scope(statement))
    return stored_names(nodes) | {node.name for node in nodes if isinstance(node, Definition)}


def stored_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if type(node) is ast.Name and type(node.ctx) is not ast.Load}


def chain_of(node: ast.expr) -> Chain:
    """Return `a.b[0].c` as `("a", "b", "c")`. The chain is empty if the expression starts with no name."""
    if type(node) is ast.Name:
        return (node.id,)
    if type(node) is ast.Subscript:
        return chain_of(node.value)
    if type(node) is ast.Attribute and (owner := chain_of(node.value)):
        return (*owner, node.attr)
    return ()


def called(nodes: Iterable[ast.AST]) -> list[Chain]:
    return [chain for node in nodes if type(node) is ast.Call and (chain := chain_of(node.func))]


def changed_in_place(nodes: Iterable[ast.AST]) -> list[Chain]:
    """Return what these nodes assign an attribute or an item of, or call a mutating method on."""
    return [chain for target in targets_of_changes(nodes) if (chain := chain_of(target))]


def targets_of_changes(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if type(node) is ast.Attribute or type(node) is ast.Subscript:
            if type(node.ctx) is not ast.Load:
                yield node
        elif type(node) is ast.Call:
            if type(node.func) is ast.Attribute and MUTATING_METHOD.fullmatch(node.func.attr):
                yield node.func.value
        elif type(node) is ast.AugAssign and type(node.target) is ast.Name:
            yield node.target


def last_name(node: ast.AST) -> str | None:
    """Return `b` for both `b` and `a.b`."""
    if type(node) is ast.Name:
        return node.id
    return node.attr if type(node) is ast.Attribute else None


def reachable(starts: Iterable[str], edges: dict[str, set[str]]) -> set[str]:
    """Return the given names and all that they lead to, such as the functions that a function calls."""
    found = set(starts)
    frontier = list(found)
    while frontier:
        new = edges.get(frontier.pop(), set()) - found
        found |= new
        frontier += new
    return found

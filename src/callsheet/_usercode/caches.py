"""Variables that only remember what a function has computed.

Such a cache neither travels nor counts in a fingerprint, since an empty one gives the same answers. Taking a
setting for a cache would give wrong answers, so the test is strict: one kind of function fills it, under a
key that has all of that function's parameters, and no other code in the file looks at it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef

_EMPTY = frozenset({"dict", "OrderedDict", "WeakValueDictionary", "WeakKeyDictionary"})


def cache_names(tree: ast.Module) -> dict[str, bool]:
    """Return the names of the file's caches, as variables or attributes, and whether each is a table.

    The others hold one value, which is None until it is first needed.
    """
    caches: dict[str, bool] = {}
    accounted_for: set[ast.AST] = set()
    for function in (node for node in ast.walk(tree) if isinstance(node, Function)):
        nodes = list(_own_nodes(function))
        for name, is_table in _filled_by(function, nodes):
            caches[name] = is_table
            accounted_for.update(node for node in nodes if _name_of(node) == name)
    for node in ast.walk(tree) if caches else ():
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                if _is_empty(value) or (isinstance(value, ast.Dict) and node in tree.body):
                    accounted_for.add(target)
            case ast.Call(ast.Attribute(owner, "clear")) | ast.Call(ast.Name("len"), [owner]):
                accounted_for.add(owner)
        # `walk` comes to a node after its parent.
        if (used := _name_of(node)) in caches and node not in accounted_for:
            del caches[used]
    return caches


def _filled_by(function: Function, nodes: list[ast.AST]) -> Iterator[tuple[str, bool]]:
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} - {"self", "cls"}
    made_of: defaultdict[str, set[str]] = defaultdict(set)
    keys: defaultdict[str | None, list[ast.expr]] = defaultdict(list)
    asked, assigned, compared, measured = (set[str | None]() for _ in range(4))
    catches_absence = False
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value):
                made_of[name] |= _names_in(value)
            case ast.Subscript(owner, key, ast.Store()):
                keys[_name_of(owner)].append(key)
            case ast.Call(ast.Attribute(owner, "setdefault"), [key, _]):
                keys[_name_of(owner)].append(key)
                asked.add(_name_of(owner))
            case ast.Call(ast.Attribute(owner, "get")) | ast.Compare(_, [ast.In() | ast.NotIn()], [owner]):
                asked.add(_name_of(owner))
            case ast.Call(ast.Name("len"), [owner]):
                measured.add(_name_of(owner))  # as in numbering words in the order that they come
            case ast.ExceptHandler(ast.Name("KeyError")):
                catches_absence = True
            case ast.Compare(owner, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                compared.add(_name_of(owner))
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                assigned.add(_name_of(node))
    for table, used in keys.items():
        in_keys = [_names_in(key).union(*(made_of[name] for name in _names_in(key))) for key in used]
        covered = all(parameters <= names for names in in_keys)
        if table and covered and (table in asked or catches_absence) and table not in measured:
            yield table, True
    if not parameters:
        yield from ((name, False) for name in assigned & compared if name)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, Function):
            yield child
            yield from _own_nodes(child)


def _name_of(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _names_in(node: ast.expr) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _is_empty(value: ast.expr | None) -> bool:
    match value:
        case None | ast.Constant(None) | ast.Dict([], []):
            return True
        case ast.Call(kind, [], []):
            return _name_of(kind) in _EMPTY
    return False

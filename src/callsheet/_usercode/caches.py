"""Recognizing the variables that only remember what a function has computed.

Such a cache neither travels nor counts in a fingerprint, since an empty one gives the same answers. Taking a
setting for a cache would give wrong answers, so the test is strict: a function fills it under a key that has
all of that function's parameters, and no other code in the file looks at it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from callsheet._usercode.trees import Function, last_name, walk

_EMPTY_TABLES = frozenset({"dict", "OrderedDict", "WeakValueDictionary", "WeakKeyDictionary"})


class CacheName(NamedTuple):
    is_table: bool
    """If not, it holds one value, and is None until that is first needed."""
    fillers: frozenset[str]
    """The functions that fill it, and hand out what it holds."""


def find_caches(tree: ast.Module, nodes: list[ast.AST]) -> dict[str, CacheName]:
    """Return the file's caches, by the name of the variable or attribute. `nodes` are all of the tree's."""
    caches: dict[str, CacheName] = {}
    accounted_for: set[ast.AST] = set()
    for function in [node for node in nodes if isinstance(node, Function)]:
        own = _own_nodes(function)
        for name, is_table in _Filling(function, own).caches():
            others = caches[name].fillers if name in caches else frozenset()
            caches[name] = CacheName(is_table, others | {function.name})
            accounted_for.update(node for node in own if last_name(node) == name)
    if not caches:
        return caches
    for node in nodes:  # a node comes after its parent, which may account for it
        if (used := last_name(node)) is not None:
            if used in caches and node not in accounted_for:
                del caches[used]
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.Call):
            accounted_for.update(_harmless_uses(node, tree))
    return caches


def _harmless_uses(node: ast.AST, tree: ast.Module) -> list[ast.AST]:
    """Other code may make a cache, empty it and measure it."""
    match node:
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
            if _is_empty(value) or (isinstance(value, ast.Dict) and node in tree.body):
                return [target]
        case ast.Call(ast.Attribute(owner, "clear")) | ast.Call(ast.Name("len"), [owner]):
            return [owner]
    return []


class _Filling:
    """What one function does with the tables and variables that it names."""

    def __init__(self, function: Function, nodes: list[ast.AST]) -> None:
        parameters = {node.arg for node in walk(function.args) if isinstance(node, ast.arg)}
        self._parameters = parameters - {"self", "cls"}
        self._values: defaultdict[str, list[ast.expr]] = defaultdict(list)
        self._keys: defaultdict[str | None, list[ast.expr]] = defaultdict(list)
        self._looked_up: set[str | None] = set()
        self._measured: set[str | None] = set()
        self._assigned: set[str | None] = set()
        self._compared_with_none: set[str | None] = set()
        self._catches_absence = False
        self._counts = False
        for node in nodes:
            if type(node) is ast.Name or type(node) is ast.Attribute:
                if type(node.ctx) is ast.Store:
                    self._assigned.add(last_name(node))
            elif type(node) is not ast.Constant:
                self._note(node)

    def caches(self) -> Iterator[tuple[str, bool]]:
        """Yield each cache that the function fills, and whether it is a table."""
        for table, keys in self._keys.items():
            asks_first = table in self._looked_up or self._catches_absence
            # A table that numbers words in the order in which they come depends on all the earlier calls.
            has_history = table in self._measured or self._counts
            if table and asks_first and not has_history and all(self._says_all(key, table) for key in keys):
                yield table, True
        if not self._parameters:
            yield from ((name, False) for name in self._assigned & self._compared_with_none if name)

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Assign([ast.Name(name)], value):
                self._values[name].append(value)
            case ast.Subscript(owner, key, ast.Store()):
                self._keys[last_name(owner)].append(key)
            case ast.Call(ast.Attribute(owner, "setdefault"), [key, _]):
                self._keys[last_name(owner)].append(key)
                self._looked_up.add(last_name(owner))
            case ast.Call(ast.Attribute(owner, "get")) | ast.Compare(_, [ast.In() | ast.NotIn()], [owner]):
                self._looked_up.add(last_name(owner))
            case ast.Call(ast.Name("len"), [owner]):
                self._measured.add(last_name(owner))
            case ast.Call(ast.Name("next"), [ast.Name() | ast.Attribute()]):
                self._counts = True
            case ast.ExceptHandler(ast.Name("KeyError")):
                self._catches_absence = True
            case ast.Compare(owner, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                self._compared_with_none.add(last_name(owner))

    def _says_all(self, key: ast.expr, table: str) -> bool:
        """Whether a key has every parameter. The table may be one too, as in `def fib(n, memo={})`."""
        names = _names_in(key)
        # The key may have been put in a local variable first.
        behind = [_names_in(value) for name in names for value in self._values.get(name, ())]
        return self._parameters - {table} <= names.union(*behind)


def _own_nodes(function: Function) -> list[ast.AST]:
    """Return the nodes of a function without those of the functions inside it."""
    nodes = walk(function)[1:]
    inner = {each for node in nodes if isinstance(node, Function) for each in walk(node)}
    return [node for node in nodes if node not in inner] if inner else nodes


def _names_in(node: ast.expr) -> set[str]:
    return {each.id for each in walk(node) if isinstance(each, ast.Name)}


def _is_empty(value: ast.expr | None) -> bool:
    match value:
        case None | ast.Constant(None) | ast.Dict([], []):
            return True
        case ast.Call(kind, [], []):
            return last_name(kind) in _EMPTY_TABLES
    return False

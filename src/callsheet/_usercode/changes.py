"""What the code of one file may change, as far as its text shows.

A small variable is compared by its contents, so nobody needs to know who changed it. For one that is large,
cannot be pickled or belongs to its process, the only evidence is the code that could have changed it. This
module gathers that evidence from one file, and `changers` puts the files together.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from callsheet._pickling.bytecode import Chain
from callsheet._usercode.syntax import Syntax
from callsheet._usercode.trees import (
    Function,
    called,
    chain_of,
    changed_in_place,
    last_name,
    reachable,
    targets_of_changes,
    walk,
)

RESULT = "()"
"""The step in a chain from a function to what it returns: `get().dt` is `("get", RESULT, "dt")`."""
TOP_LEVEL = ""
"""The name of the scope that is the file itself."""

_CHANGING_THEIR_FIRST_ARGUMENT = frozenset(
    {"setattr", "delattr", "shuffle", "copyto", "fill_diagonal", "put", "putmask", "place", "put_along_axis"}
    | {"heappush", "heappop", "heapify", "insort", "setitem", "at"}
)
_VIEWS = frozenset({"reshape", "ravel", "view", "transpose", "values"})
"""The methods whose value shares its contents with their object."""
_THREAD_POOLS = frozenset({"ThreadPool", "ThreadPoolExecutor"})


class Passed(NamedTuple):
    """An object is handed to a function, which may change it."""

    argument: Chain
    callee: Chain
    slot: int | str
    """The argument's position or keyword. The object on which a method is called has the keyword `self`."""


class Scope:
    """What one function, or the top level of a file, does to objects that it did not make."""

    def __init__(self, name: str, parameters: list[str], nodes: list[ast.AST]) -> None:
        self.name, self.parameters = name, parameters
        self._nodes = nodes
        self.calls = {callee for node in nodes if type(node) is ast.Call and (callee := last_name(node.func))}

    def names(self, without: set[ast.AST]) -> set[str]:
        """Return the variables and attributes that it names, apart from those at some nodes."""
        return {name for node in self._nodes if node not in without and (name := last_name(node))}

    @cached_property
    def changed(self) -> list[Chain]:
        targets = list(targets_of_changes(self._nodes))
        for call in (node for node in self._nodes if type(node) is ast.Call):
            targets += _changed_by_a_library(call)
        return [chain for target in targets for chain in self._chains(target)]

    @cached_property
    def passed(self) -> list[Passed]:
        found: list[Passed] = []
        for call in (node for node in self._nodes if type(node) is ast.Call):
            slots: list[tuple[int | str, ast.expr]] = list(enumerate(call.args))
            slots += [(each.arg, each.value) for each in call.keywords if each.arg]
            if isinstance(call.func, ast.Attribute):
                slots.append(("self", call.func.value))
            for callee in self._chains(call.func):
                found += [
                    Passed(chain, callee, slot) for slot, value in slots for chain in self._chains(value)
                ]
        return found

    @cached_property
    def _bindings(self) -> Counter[str]:
        # `table += 1` keeps the object, so it is not a binding.
        kept = {node.target for node in self._nodes if type(node) is ast.AugAssign}
        names = [node for node in self._nodes if type(node) is ast.Name and type(node.ctx) is ast.Store]
        return Counter([*self.parameters, *(node.id for node in names if node not in kept)])

    @cached_property
    def _aliases(self) -> dict[str, list[ast.expr]]:
        """The names that stand for another object, as after `table = config.TABLE`."""
        aliases = {}
        for node in self._nodes:
            if type(node) is ast.Assign and type(node.targets[0]) is ast.Name:
                if not _may_be_a_copy(node.value):
                    aliases[node.targets[0].id] = [node.value]
            elif isinstance(node, ast.For | ast.comprehension) and type(node.target) is ast.Name:
                items = node.iter
                aliases[node.target.id] = items.elts if isinstance(items, ast.Tuple | ast.List) else [items]
        return aliases

    def _chains(self, node: ast.expr, followed: frozenset[str] = frozenset()) -> list[Chain]:
        """Return the objects that an expression may be or lie within, with each alias seen through."""
        match node:
            case ast.Name(name):
                if self._bindings[name] > 1:
                    return []  # after `table = table.copy()` there is no telling which object it is
                if name in self._aliases and name not in followed:
                    meanings = self._aliases[name]
                    return [chain for each in meanings for chain in self._chains(each, followed | {name})]
                return [(name,)]
            case ast.Subscript(owner) | ast.Call(ast.Name("vars"), [owner]):
                return self._chains(owner, followed)
            case ast.Call(ast.Attribute(owner, method)) if method in _VIEWS:
                return self._chains(owner, followed)
            case ast.Attribute(owner, step) | ast.Call(
                ast.Name("getattr"), [owner, ast.Constant(str(step)), *_]
            ):
                return [(*chain, step) for chain in self._chains(owner, followed)]
            case ast.Call(function):
                return [(*chain, RESULT) for chain in self._chains(function, followed)]
        return []


class Changes:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax

    @cached_property
    def scopes(self) -> list[Scope]:
        """The top level and each function, apart from those that the file only hands to tasks."""
        return [scope for scope in self._all_scopes if scope.name not in self._only_in_tasks]

    @cached_property
    def changed(self) -> set[Chain]:
        """What the file assigns or changes in other modules, by its full name."""
        nodes, resolve = self._application_nodes, self._syntax.resolve
        chains = changed_in_place(nodes)
        for node in nodes:
            if type(node) is not ast.Call and type(node) is not ast.Attribute:
                continue
            match node:
                case ast.Call(ast.Name("setattr" | "delattr"), [target, ast.Constant(str(name)), *_]):
                    chains.append((*chain_of(target), name))
                case ast.Call(ast.Name("setattr" | "vars"), [target, *_]) | ast.Attribute(target, "__dict__"):
                    if resolve(owner := chain_of(target)):
                        # The names are computed, and may be any that the file spells.
                        chains += [(*owner, word) for word in self._words]
        return {full for chain in chains for full in resolve(chain)}

    @cached_property
    def assigned(self) -> set[Chain]:
        """The part of `changed` to which the file gives a new value outright."""
        attributes = (node for node in self._application_nodes if type(node) is ast.Attribute)
        stored = {chain_of(node) for node in attributes if type(node.ctx) is ast.Store}
        return {full for chain in stored for full in self._syntax.resolve(chain)}

    @cached_property
    def called(self) -> set[Chain]:
        """What the file calls in other modules, by its full name."""
        return {full for chain in called(self._application_nodes) for full in self._syntax.resolve(chain)}

    @cached_property
    def stored_fields(self) -> set[str]:
        """The attributes and constant keys that the file assigns, on anything but `self`."""
        found = set()
        for node in self._application_nodes:
            match node:
                case ast.Attribute(owner, name, ast.Store()) if chain_of(owner) != ("self",):
                    found.add(name)
                case ast.Subscript(_, ast.Constant(str(name)), ast.Store()):
                    found.add(name)
                case ast.Call(ast.Attribute(_, "update"), _, keywords):
                    found.update(each.arg for each in keywords if each.arg)
        return found

    def functions_named(self, name: str) -> list[Scope]:
        return [scope for scope in self._all_scopes if scope.name == name]

    def run_by(self, names: set[str]) -> list[Scope]:
        """Return the scopes that calling these names may run, as far as this file goes."""
        reached = reachable(names, self._calls)
        return [scope for scope in self.scopes if scope.name in reached]

    @cached_property
    def _calls(self) -> dict[str, set[str]]:
        calls: defaultdict[str, set[str]] = defaultdict(set)
        for scope in self.scopes:
            calls[scope.name] |= scope.calls
        return calls

    @cached_property
    def _all_scopes(self) -> list[Scope]:
        return list(_scopes(self._syntax.tree, self._syntax.nodes))

    @cached_property
    def _only_in_tasks(self) -> set[str]:
        """The functions that the file only gives to tasks, and their helpers. They run in workers alone."""
        nodes = self._syntax.nodes
        # A pool of threads has the same methods, and runs the function in the application.
        has_threads = any(last_name(node) in _THREAD_POOLS for node in nodes)
        given = set[ast.AST]()
        for call in (node for node in nodes if type(node) is ast.Call and node.args):
            callee = last_name(call.func)
            is_a_pools = callee in ("map", "submit") and type(call.func) is ast.Attribute
            if callee in ("Task", "Service") or (is_a_pools and not has_threads):
                given.add(call.args[0])
        if not given:
            return set()
        named: defaultdict[str, set[str]] = defaultdict(set)
        for scope in self._all_scopes:
            named[scope.name] |= scope.names(without=given)
        in_tasks = reachable(filter(None, map(last_name, given)), named)
        return in_tasks - reachable(named.keys() - in_tasks, named)

    @cached_property
    def _application_nodes(self) -> list[ast.AST]:
        nodes = self._syntax.nodes
        if not self._only_in_tasks:
            return nodes
        tasks = [node for node in nodes if isinstance(node, Function) and node.name in self._only_in_tasks]
        in_tasks = {node for function in tasks for node in walk(function)}
        return [node for node in nodes if node not in in_tasks]

    @cached_property
    def _words(self) -> set[str]:
        nodes = self._syntax.nodes
        strings = {node.value for node in nodes if type(node) is ast.Constant and type(node.value) is str}
        return strings | {node.arg for node in nodes if type(node) is ast.keyword and node.arg}


def _scopes(tree: ast.Module, nodes: list[ast.AST]) -> Iterator[Scope]:
    claimed: set[ast.AST] = set()
    # Backwards, so that an inner function has claimed its nodes before the one around it comes.
    for function in [node for node in reversed(nodes) if isinstance(node, Function)]:
        own = [node for node in walk(function) if node not in claimed]
        claimed.update(own)
        signature = function.args
        parameters = [each.arg for each in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)]
        yield Scope(function.name, parameters, own)
    yield Scope(TOP_LEVEL, [], [node for node in nodes if node not in claimed])


def _changed_by_a_library(call: ast.Call) -> Iterator[ast.expr]:
    """Yield what a call changes by the conventions of NumPy, pandas and the standard library."""
    if call.args and last_name(call.func) in _CHANGING_THEIR_FIRST_ARGUMENT:
        yield call.args[0]
    for keyword in call.keywords:
        match keyword, call.func:
            case ast.keyword("out", target), _:
                yield target
            case ast.keyword("inplace", ast.Constant(True)), ast.Attribute(owner):
                yield owner


def _may_be_a_copy(value: ast.expr) -> bool:
    """Indexing with a mask or a list makes a copy, and indexing with a number may give a number."""
    if not isinstance(value, ast.Subscript):
        return False
    match value.slice:
        case ast.Slice() | ast.Constant(str()):
            return False
    return True

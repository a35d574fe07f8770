"""What one source file defines, reads and writes. Nothing here runs it."""

import ast
import hashlib
import operator
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import resolve_name
from types import CodeType
from typing import Any, TypeAlias

from callsheet._pickling.bytecode import Chain, Import, Uses, uses_of
from callsheet._usercode.caches import cache_names

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Definition: TypeAlias = Function | ast.ClassDef

_MUTATOR = re.compile(
    r"(append|extend|insert|add|update|set|pop|remove|discard|clear|sort|reverse|fill|resize|put|fit|load"
    r"|read|register|configure|seed|reset)(default|item|left|_\w+)?|[a-z]\w*[a-z]_"
)
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_LARGEST_EXPONENT = 1024
_FILE_NAME = "<callsheet>"
_OUR_WARNINGS = ("ignore", None, Warning, re.compile(_FILE_NAME), 0)


class NotLiteral(Exception):
    pass


class Syntax:
    """Raises SyntaxError or ValueError for a text that is not Python."""

    def __init__(self, text: bytes | str, module: str, package: str) -> None:
        self.module, self._package = module, package
        self.tree = parse(text)
        scopes: list[ast.Module | ast.ClassDef] = [
            each for each in self.tree.body if isinstance(each, ast.ClassDef)
        ]
        scopes.append(self.tree)
        for scope in scopes:
            scope.body = [single for statement in scope.body for single in _one_by_one(statement)]
        self.statements: defaultdict[str, list[ast.stmt]] = defaultdict(list)
        """For each global, the statements at the top of the file that bind it or change its value."""
        self.imports: defaultdict[str, list[Chain]] = defaultdict(list)
        """For each global that an `import` binds, what it stands for."""
        self.star_imports: list[Chain] = []
        self.imported: list[Chain] = []
        """The modules that importing this one imports."""
        self.effects: list[ast.stmt] = []
        """Statements that act on other modules, or on the process."""
        self.reaching_out: list[tuple[Chain, ast.stmt]] = []
        """The imported names that are called or changed as this module is imported, and by what."""
        self.caches = cache_names(self.tree)
        self._uses: dict[ast.AST, Uses] = {}
        self._digests: dict[tuple[ast.AST, bool], str] = {}
        for statement in self._body():
            self._index(statement)

    def absolute(self, found: Import) -> Chain:
        if not found.level:
            return found.chain
        try:
            return (*resolve_name("." * found.level, self._package).split("."), *found.chain)
        except ImportError:
            return ()  # it reaches above its package, and fails if it is ever run

    def uses(self, node: ast.stmt | ast.expr) -> Uses:
        if node not in self._uses:
            self._uses[node] = uses_of(_compiled(node))
        return self._uses[node]

    def digest(self, node: ast.stmt, with_docstrings: bool) -> str:
        """The same for any layout and comments."""
        if (node, with_docstrings) not in self._digests:
            text = ast.unparse(node)
            if not with_docstrings:
                text = ast.unparse(_without_docstrings(parse(text)))
            digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16)
            self._digests[node, with_docstrings] = digest.hexdigest()
        return self._digests[node, with_docstrings]

    def defining(self, path: Sequence[str]) -> list[ast.stmt]:
        """Return the statements that make a global, or an attribute of a class, such as ("Solver", "dt")."""
        found = self.statements.get(path[0], [])
        for name in path[1:]:
            bodies = [each.body for each in definitions_in(found) if isinstance(each, ast.ClassDef)]
            later = [each for each in found if not isinstance(each, Definition) and _sets(each, name)]
            found = [
                statement for body in bodies for statement in body if name in _bound_by(statement)
            ] + later
        return found

    def literal(self, path: Sequence[str]) -> object:
        """Return the value that the source spells out for a variable, or raise `NotLiteral`."""
        values = [_literal_of(statement) for statement in self.defining(path)]
        if not values or (len(path) == 1 and path[0] in self.imports):
            raise NotLiteral
        return values[-1]

    def resolve(self, chain: Chain) -> list[Chain]:
        """Return what a chain stands for if its first name was imported, anywhere in the file."""
        return [(*target, *chain[1:]) for target in self._aliases.get(chain[0], ())]

    @cached_property
    def writers(self) -> dict[str, set[str]]:
        """For each global, the functions and classes whose code may change it, also by way of others."""
        definitions = list(definitions_in(self._body()))
        changes = {each.name: set[str]() for each in definitions}
        calls = {each.name: set[str]() for each in definitions}
        for each in definitions:
            declared = {
                name for node in ast.walk(each) if isinstance(node, ast.Global) for name in node.names
            }
            own = {node.arg for node in ast.walk(each) if isinstance(node, ast.arg)} | _stored(ast.walk(each))
            own |= self._aliases.keys()
            changed = {chain[0] for chain in _changed_in_place(ast.walk(each))}
            changes[each.name] |= declared | (changed - own)
            calls[each.name] |= {chain[0] for chain in _called(ast.walk(each))} & changes.keys()
        writers: defaultdict[str, set[str]] = defaultdict(set)
        for name in changes:
            for callee in _closure(name, calls):
                for changed_name in changes[callee]:
                    writers[changed_name].add(name)
        return dict(writers)

    @cached_property
    def changed_elsewhere(self) -> set[Chain]:
        """What the file assigns or changes in other modules, by its full name."""
        nodes = list(ast.walk(self.tree))
        chains = list(_changed_in_place(nodes))
        words = {node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str}
        words |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
        for node in nodes:
            match node:
                case ast.Call(ast.Name("setattr" | "delattr"), [target, ast.Constant(str(name)), *_]):
                    chains += [(*chain, name) for chain in _chain_of(target)]
                case ast.Call(ast.Name("setattr" | "vars"), [target, *_]) | ast.Attribute(
                    target, "__dict__"
                ) if any(map(self.resolve, _chain_of(target))):
                    # The names are computed, and may be any that the file spells.
                    chains += [(*chain, str(word)) for chain in _chain_of(target) for word in words]
        return {full for chain in chains for full in self.resolve(chain)}

    @cached_property
    def assigned_elsewhere(self) -> set[Chain]:
        """Of that, what it gives a new value outright."""
        nodes = (node for node in ast.walk(self.tree) if isinstance(node, ast.Attribute))
        stores = {chain for node in nodes if isinstance(node.ctx, ast.Store) for chain in _chain_of(node)}
        return {full for chain in stores for full in self.resolve(chain)}

    @cached_property
    def called_elsewhere(self) -> set[Chain]:
        return {full for chain in _called(ast.walk(self.tree)) for full in self.resolve(chain)}

    @cached_property
    def stored_fields(self) -> set[str]:
        """The attributes and constant keys that the file assigns, on anything but `self`."""
        found = set()
        for node in ast.walk(self.tree):
            match node:
                case ast.Attribute(owner, name, ast.Store()) if _chain_of(owner) != [("self",)]:
                    found.add(name)
                case ast.Subscript(_, ast.Constant(str(name)), ast.Store()):
                    found.add(name)
                case ast.Call(ast.Attribute(_, "update"), _, keywords):
                    found.update(each.arg for each in keywords if each.arg)
        return found

    @cached_property
    def _aliases(self) -> dict[str, list[Chain]]:
        aliases: defaultdict[str, list[Chain]] = defaultdict(list)
        for node in ast.walk(self.tree):
            match node:
                case ast.Import() | ast.ImportFrom():
                    for name, target in self._bindings(node):
                        aliases[name].append(target)
                case ast.Assign([ast.Name(name)], ast.Call(function, [ast.Constant(str(module)), *_])):
                    if any(chain[-1] in ("import_module", "__import__") for chain in _chain_of(function)):
                        aliases[name].append(tuple(module.split(".")))
        return aliases

    def _body(self) -> Iterator[ast.stmt]:
        for statement in self.tree.body:
            match statement:
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                    yield from statement.body if self.module == "__main__" else statement.orelse
                case ast.Expr(ast.Constant()):
                    pass  # a docstring
                case _:
                    yield statement

    def _bindings(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Chain]]:
        for alias in node.names:
            parts = tuple(alias.name.split("."))
            if isinstance(node, ast.Import):
                yield (alias.asname, parts) if alias.asname else (parts[0], parts[:1])
            elif module := self.absolute(
                Import(node.level, tuple(filter(None, (node.module or "").split("."))))
            ):
                yield alias.asname or alias.name, (*module, *parts)

    def _index(self, statement: ast.stmt) -> None:
        nodes = list(_run_at_import(statement))
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._index_import(node)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return
        # A decorator is called too, and may enter its function in a registry.
        decorators = [each for node in nodes if isinstance(node, Definition) for each in node.decorator_list]
        called = [*_called(nodes), *(chain for each in decorators for chain in _chain_of(each))]
        altered = list(_changed_in_place(nodes))
        callees, changed = {chain[0] for chain in called}, {chain[0] for chain in altered}
        if callees:
            changed |= {
                name for name, writers in self.writers.items() if writers & callees
            } - self.caches.keys()
        is_for_effect = isinstance(statement, ast.Expr) and callees != {"print"}
        if is_for_effect:  # such a call may change whatever it is given
            given = {node.id for node in nodes if isinstance(node, ast.Name)} - callees
            changed |= {name for name in given | (callees - self._functions) if not self._is_constant(name)}
        for name in (
            _bound_by(statement) | (changed & self.statements.keys()) | (changed & self.writers.keys())
        ):
            self.statements[name].append(statement)
        if not changed.isdisjoint(self.imports):
            self.effects.append(statement)
        for chain in (*called, *altered):
            self.reaching_out += [
                ((*target, *chain[1:]), statement) for target in self.imports.get(chain[0], ())
            ]

    @cached_property
    def _functions(self) -> set[str]:
        return {each.name for each in definitions_in(self._body()) if isinstance(each, Function)}

    def _is_constant(self, name: str) -> bool:
        try:
            return isinstance(self.literal([name]), int | float | str | bytes | None)
        except NotLiteral:
            return False

    def _index_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for name, target in self._bindings(node):
            if name == "*":
                self.star_imports.append(target[:-1])
            else:
                self.imports[name].append(target)
        if isinstance(node, ast.Import):
            self.imported += [tuple(alias.name.split(".")) for alias in node.names]
        else:
            self.imported += [target for _, target in self._bindings(node)]


def parse(text: bytes | str) -> ast.Module:
    tree: ast.Module = compile_quietly(text, ast.PyCF_ONLY_AST)
    return tree


def compile_quietly(source: bytes | str | ast.Module, flags: int = 0) -> Any:
    """Importing the file has given its warnings already. `catch_warnings` is not safe among threads."""
    filters: list[Any] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _OUR_WARNINGS)
    try:
        return compile(source, _FILE_NAME, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    finally:
        with suppress(ValueError):  # another thread has reset the filters
            filters.remove(_OUR_WARNINGS)


def definitions_in(statements: Iterable[ast.stmt]) -> Iterator[Definition]:
    """Yield the functions and classes that these statements define, also under an `if` or a `try`."""
    for statement in statements:
        yield from (node for node in _in_scope(statement) if isinstance(node, Definition))


def evaluate(node: ast.expr) -> object:
    """Like `ast.literal_eval`, with arithmetic on numbers. Raises `NotLiteral`."""
    try:
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            left, right = evaluate(node.left), evaluate(node.right)
            if not (isinstance(left, int | float) and isinstance(right, int | float)):
                raise NotLiteral
            if isinstance(node.op, ast.Pow) and abs(right) > _LARGEST_EXPONENT:
                raise NotLiteral
            return _ARITHMETIC[type(node.op)](left, right)
        return ast.literal_eval(node)
    except (ValueError, TypeError, ArithmeticError):
        raise NotLiteral from None


def _one_by_one(statement: ast.stmt) -> list[ast.stmt]:
    """Take `a, b = 1, f()` for two statements, since `a` owes nothing to `f`."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values) and not any(
            isinstance(each, ast.Starred) for each in (*targets, *values)
        ):
            pairs = zip(targets, values, strict=True)
            return [ast.copy_location(ast.Assign([target], value), statement) for target, value in pairs]
    return [statement]


def _literal_of(statement: ast.stmt) -> object:
    match statement:
        case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
            return evaluate(value)
        case ast.AnnAssign(ast.Name(), _, value) if value is not None:
            return evaluate(value)
    raise NotLiteral


def _compiled(node: ast.stmt | ast.expr) -> CodeType:
    body = [node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)]
    code: CodeType = compile_quietly(ast.Module(body, []))
    return code


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            kept = [
                s for s in node.body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))
            ]
            node.body = [statement for statement in kept if not isinstance(statement, ast.Pass)] or [
                ast.Pass()
            ]
    return tree


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and those within it, but not what has a scope of its own."""
    yield node
    if not isinstance(node, Definition | ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if isinstance(node, Function):
        children: Iterable[ast.AST] = (*node.decorator_list, node.args)
    elif isinstance(node, ast.ClassDef):
        children = node.decorator_list
    else:
        children = () if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
    for child in children:
        yield from _run_at_import(child)


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.AnnAssign) and statement.value is None:
        return set()
    nodes = list(_in_scope(statement))
    return _stored(nodes) | {node.name for node in nodes if isinstance(node, Definition)}


def _sets(statement: ast.stmt, attribute: str) -> bool:
    return any(attribute in chain[1:] for chain in _changed_in_place(_run_at_import(statement)))


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}


def _chain_of(node: ast.expr) -> list[Chain]:
    """Return `a.b[0].c` as `("a", "b", "c")`, in a list that is empty if it starts with no name."""
    match node:
        case ast.Name(name):
            return [(name,)]
        case ast.Attribute(owner, name):
            return [(*chain, name) for chain in _chain_of(owner)]
        case ast.Subscript(owner):
            return _chain_of(owner)
    return []


def _called(nodes: Iterable[ast.AST]) -> Iterator[Chain]:
    for node in nodes:
        if isinstance(node, ast.Call):
            yield from _chain_of(node.func)


def _changed_in_place(nodes: Iterable[ast.AST]) -> Iterator[Chain]:
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield from _chain_of(node)
            case ast.AugAssign(ast.Name(name)):
                yield (name,)
            case ast.Call(ast.Attribute(owner, method)) if _MUTATOR.fullmatch(method):
                yield from _chain_of(owner)


def _closure(start: str, edges: dict[str, set[str]]) -> set[str]:
    found, frontier = {start}, [start]
    while frontier:
        new = edges[frontier.pop()] - found
        found |= new
        frontier += new
    return found

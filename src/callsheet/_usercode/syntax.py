"""What one source file defines, reads and writes. Nothing here runs it.

The heart of it is `statements`, which gives for each global the statements that have a part in its value.
Fingerprints digest those statements, and the walk through a task's code follows the names in them.

Many files are parsed only to answer one question, so whatever needs a look inside the file's functions is
worked out when it is first asked for.
"""

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import resolve_name

from callsheet._pickling.bytecode import Chain, Import, Uses, uses_of
from callsheet._usercode.caches import CacheName, find_caches
from callsheet._usercode.literals import NotLiteral, literal_of
from callsheet._usercode.trees import (
    Definition,
    Function,
    bound_by,
    called,
    chain_of,
    changed_in_place,
    compile_quietly,
    definitions_in,
    last_name,
    parse,
    reachable,
    run_at_import,
    stored_names,
    walk,
)


class Syntax:
    """Raises SyntaxError or ValueError for a text that is not Python."""

    def __init__(self, text: bytes | str, module: str, package: str) -> None:
        self.module, self._package = module, package
        self.tree = parse(text)
        for each in self.tree.body:
            if isinstance(each, ast.ClassDef):
                each.body = _one_by_one(each.body)
        self.tree.body = _one_by_one(self.tree.body)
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
        self._uses: dict[ast.AST, Uses] = {}
        self._digests: dict[tuple[ast.AST, bool], str] = {}
        self._class_members: dict[ast.ClassDef, dict[str, list[ast.stmt]]] = {}
        for statement in self._body():
            self._index(statement)

    def absolute(self, found: Import) -> Chain:
        """Return the full name of what a relative import names."""
        if not found.level:
            return found.chain
        try:
            return (*resolve_name("." * found.level, self._package).split("."), *found.chain)
        except ImportError:
            return ()  # it reaches above its package, and fails if it is ever run

    def uses(self, node: ast.stmt | ast.expr) -> Uses:
        """Return the names that a piece of the file uses. Compiling it lets Python work out the scopes."""
        if node not in self._uses:
            statement = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)
            self._uses[node] = uses_of(compile_quietly(ast.Module([statement], [])))
        return self._uses[node]

    def digest(self, node: ast.stmt, with_docstrings: bool) -> str:
        """Return a digest of a statement that is the same for any layout and comments."""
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
            classes = [each for each in definitions_in(found) if isinstance(each, ast.ClassDef)]
            in_the_body = [statement for cls in classes for statement in self._members(cls).get(name, ())]
            afterwards = [each for each in found if not isinstance(each, Definition) and _sets(each, name)]
            found = in_the_body + afterwards
        return found

    def literal(self, path: Sequence[str]) -> object:
        """Return the value that the source spells out for a variable, or raise `NotLiteral`."""
        values = [literal_of(statement) for statement in self.defining(path)]
        if not values or (len(path) == 1 and path[0] in self.imports):
            raise NotLiteral
        return values[-1]

    def resolve(self, chain: Chain) -> list[Chain]:
        """Return what a chain stands for if its first name was imported, anywhere in the file."""
        if not chain:
            return []
        return [(*target, *chain[1:]) for target in self._imported_names.get(chain[0], ())]

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return walk(self.tree)

    @cached_property
    def caches(self) -> dict[str, CacheName]:
        return find_caches(self.tree, self.nodes)

    @cached_property
    def writers(self) -> dict[str, set[str]]:
        """For each global, the functions and classes whose code may change it, also by way of others."""
        direct: defaultdict[str, set[str]] = defaultdict(set)
        callers: defaultdict[str, set[str]] = defaultdict(set)
        for definition in definitions_in(self._body()):
            nodes = walk(definition)
            declared = {name for node in nodes if type(node) is ast.Global for name in node.names}
            local = {node.arg for node in nodes if type(node) is ast.arg} | stored_names(nodes)
            changed = {chain[0] for chain in changed_in_place(nodes)} - local
            for name in declared | {each for each in changed if each not in self._imported_names}:
                direct[name].add(definition.name)
            for chain in called(nodes):
                callers[chain[0]].add(definition.name)
        return {name: reachable(writers, callers) for name, writers in direct.items()}

    @cached_property
    def _imported_names(self) -> dict[str, list[Chain]]:
        """Unlike `imports`, this includes the imports inside functions."""
        names: defaultdict[str, list[Chain]] = defaultdict(list)
        for node in self.nodes:
            if type(node) is ast.Import or type(node) is ast.ImportFrom:
                for name, target in self._bindings(node):
                    names[name].append(target)
            elif type(node) is ast.Assign:
                match node:
                    case ast.Assign([ast.Name(name)], ast.Call(function, [ast.Constant(str(module)), *_])):
                        if last_name(function) in ("import_module", "__import__"):
                            names[name].append(tuple(module.split(".")))
        return names

    @cached_property
    def _definitions(self) -> dict[str, Definition]:
        return {each.name: each for each in definitions_in(self._body())}

    def _members(self, cls: ast.ClassDef) -> dict[str, list[ast.stmt]]:
        if cls not in self._class_members:
            members = self._class_members[cls] = {}
            for statement in cls.body:
                for name in bound_by(statement):
                    members.setdefault(name, []).append(statement)
        return self._class_members[cls]

    def _body(self) -> Iterator[ast.stmt]:
        """Yield the statements that importing the file runs."""
        for statement in self.tree.body:
            match statement:
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                    yield from statement.body if self.module == "__main__" else statement.orelse
                case ast.Expr(ast.Constant()):
                    pass  # a docstring
                case _:
                    yield statement

    def _bindings(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Chain]]:
        """Yield each name that an import binds, with the full name of what it is bound to."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                parts = tuple(alias.name.split("."))
                yield (alias.asname, parts) if alias.asname else (parts[0], parts[:1])
        elif module := self.absolute(
            Import(node.level, tuple(node.module.split(".")) if node.module else ())
        ):
            for alias in node.names:
                yield alias.asname or alias.name, (*module, alias.name)

    def _index(self, statement: ast.stmt) -> None:
        """Enter a statement under each global that it binds or may change."""
        nodes = list(run_at_import(statement))
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._index_import(node)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return
        # A decorator is called too, and may enter its function in a registry.
        decorators = [each for node in nodes if isinstance(node, Definition) for each in node.decorator_list]
        calls = [*called(nodes), *filter(None, map(chain_of, decorators))]
        altered = changed_in_place(nodes)
        callees = {chain[0] for chain in calls}
        changed = {chain[0] for chain in altered}
        written = self._written_by(callees)
        if isinstance(statement, ast.Expr) and callees != {"print"}:
            changed |= self._given_to_a_call(nodes, callees)
        for name in bound_by(statement) | written | (changed & self.statements.keys()):
            self.statements[name].append(statement)
        if not (changed | written).isdisjoint(self.imports):
            self.effects.append(statement)
        for first, *rest in (*calls, *altered):
            self.reaching_out += [((*target, *rest), statement) for target in self.imports.get(first, ())]

    def _written_by(self, callees: set[str]) -> set[str]:
        """Return the globals that calling these names may change. Filling a cache is no change."""
        if callees.isdisjoint(self._definitions):
            return set()
        written = {name for name, writers in self.writers.items() if writers & callees}
        return {name for name in written if name not in self.caches}

    def _given_to_a_call(self, nodes: list[ast.AST], callees: set[str]) -> set[str]:
        """A call whose value is dropped is made for its effect, so it may change whatever it is given."""
        arguments = {node.id for node in nodes if isinstance(node, ast.Name)} - callees
        objects = {name for name in callees if not isinstance(self._definitions.get(name), Function)}
        return {name for name in arguments | objects if not self._is_constant(name)}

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


def _one_by_one(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Take `a, b = 1, f()` for two statements, since `a` owes nothing to `f`."""
    singles: list[ast.stmt] = []
    for statement in statements:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if _pair_up(targets, values):
                for target, value in zip(targets, values, strict=True):
                    singles.append(ast.copy_location(ast.Assign([target], value), statement))
            case _:
                singles.append(statement)
    return singles


def _pair_up(targets: list[ast.expr], values: list[ast.expr]) -> bool:
    has_star = any(isinstance(each, ast.Starred) for each in (*targets, *values))
    return len(targets) == len(values) and not has_star


def _without_docstrings(tree: ast.Module) -> ast.Module:
    """`pass` goes too, since it is what takes the place of a docstring that is a whole body."""
    for node in walk(tree):
        if isinstance(node, Definition):
            node.body = [statement for statement in node.body if not _does_nothing(statement)] or [ast.Pass()]
    return tree


def _does_nothing(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Pass)


def _sets(statement: ast.stmt, attribute: str) -> bool:
    return any(attribute in chain[1:] for chain in changed_in_place(run_at_import(statement)))

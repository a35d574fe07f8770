"""Where a module's variable comes from, as far as the source can tell.

The application keeps no record of what a module held when it was imported. For most variables none is
needed: the worker compares the application's value with its own. That would be wrong for a value that
belongs to its process, such as a rank or a process id, and impossible for one that cannot be pickled. These
stay the worker's own unless some code is seen to assign them.
"""

import ast
import copy
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from callsheet._pickling.bytecode import Chain
from callsheet._pickling.places import CELL, Place
from callsheet._usercode.catalog import Source, catalog
from callsheet._usercode.origins import is_users
from callsheet._usercode.syntax import Function, definitions_in

_CLOCK = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time|strftime|localtime|gmtime|ctime|asctime)(_ns)?\b"
    r"|timeit\.default_timer|.*\.(now|utcnow|today)\b"
)
_OF_THE_PROCESS = re.compile(
    r"os\.(getpid|getppid|uname|urandom|getcwd|cpu_count|process_cpu_count|sched_get\w+|open|pipe|fork)\b"
    r"|(socket|platform|uuid|secrets|random|tempfile|psutil|subprocess|mpi4py|multiprocessing|horovod)\."
    r"|numpy\.random\.|torch\.(cuda|xpu|mps|backends|distributed|accelerator|rand\w*|Generator|nn)\b"
    r"|jax\.(\w*devices|process_\w+)|cupy\.|threading\.(get_\w+|current_thread|local)"
    r"|pathlib\.Path\.cwd|callsheet\.context|builtins\.(id|hash)$"
)
_ENVIRONMENT = re.compile(r"os\.(environ|getenv)")
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})


class Origin(NamedTuple):
    of_the_process: bool
    """It may differ in every process."""
    environment: frozenset[str]
    """The variables that it may be read from."""
    inputs: frozenset[Place]
    """The globals of the user's modules that it is made from."""


NO_ORIGIN = Origin(False, frozenset(), frozenset())


def origin_of(source: Source, path: Sequence[str]) -> Origin:
    return _trace(source, expressions_for(source, path), path[0] if len(path) == 1 else None)[0]


def fields_of_the_process(source: Source, path: Sequence[str]) -> set[str]:
    """Return the attributes and keys of a variable that are computed from its process, and left so."""
    found = set()
    for home, node in _trace(source, expressions_for(source, path), path[0] if len(path) == 1 else None)[1]:
        for name, value in _named_values(node):
            origin = _trace(home, [value], None)[0]
            if origin.of_the_process or origin.environment:
                found.add(name)
    return {name for name in found if not has_fields_assigned_elsewhere(source, [name])}


def _named_values(code: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(code):
        match node:
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                yield from ((str(key.value), value) for key, value in pairs if isinstance(key, ast.Constant))
            case (
                ast.keyword(str(name), value)
                | ast.Assign([ast.Name(name) | ast.Attribute(_, name)], value)
                | ast.AnnAssign(ast.Name(name) | ast.Attribute(_, name), _, ast.expr() as value)
            ):
                yield name, value


def _trace(
    source: Source, nodes: Sequence[ast.stmt | ast.expr], name: str | None
) -> tuple[Origin, list[tuple[Source, ast.stmt | ast.expr]]]:
    """Return the origin of some code's value, and all the code that has a part in it."""
    libraries: set[str] = set()
    words: set[str] = set()
    seen: set[Place] = set()
    work = [(source, node) for node in nodes] if name is None else _follow(source, (name,), seen, libraries)
    for home, node in work:  # grows as names lead to other statements
        uses = home.syntax.uses(_as_run_at_import(node))
        words |= uses.strings
        for chain in uses.globals:
            work += _follow(home, chain, seen, libraries)
        for found in uses.imports:
            work += _follow_import(home.syntax.absolute(found), seen, libraries)
    reads_environment = any(map(_ENVIRONMENT.match, libraries))
    names = frozenset(filter(str.isidentifier, words) if reads_environment else ())
    varies = any(_CLOCK.match(name) or _OF_THE_PROCESS.match(name) for name in libraries)
    return Origin(varies or (reads_environment and not names), names, frozenset(seen)), work


def expressions_for(source: Source, path: Sequence[str]) -> list[ast.stmt | ast.expr]:
    """Return the code that computes a variable. For a part of a function, that is its signature."""
    for end in range(len(path), 0, -1):
        statements = source.syntax.defining(path[:end])
        functions = [each for each in definitions_in(statements) if isinstance(each, Function)]
        if functions and end < len(path):
            decorators = any(step.startswith(CELL) for step in path) or not path[-1].endswith("defaults__")
            parts = [
                f.decorator_list if decorators else [*f.args.defaults, *f.args.kw_defaults] for f in functions
            ]
            return [node for part in parts for node in part if node is not None]
        if statements and end == len(path):
            return list(statements)
        if statements and path[-1].endswith("defaults__"):  # of the `__init__` that a dataclass was given
            return list(statements)
    return []


def is_clock(source: Source, name: str) -> bool:
    """Whether a global is nothing but a reading of the clock."""
    values = [each.value if isinstance(each, ast.Assign) else None for each in source.syntax.defining([name])]
    for value in values:
        if not isinstance(value, ast.Call):
            return False
        chains = source.syntax.uses(value).globals
        if len(chains) != 1 or not any(_CLOCK.match(".".join(c)) for c in source.syntax.resolve(chains[0])):
            return False
    return bool(values)


def is_assigned_elsewhere(source: Source, path: Sequence[str], by_calls: bool = True) -> bool:
    """Whether other code changes a variable, or with `by_calls`, calls a function of its module that does."""
    module = tuple(source.name.split("."))
    target = (*module, *path)
    writers = source.syntax.writers.get(path[0], set()) if by_calls else set()
    for other in _mentioning(source, [path[-1], *writers]):
        if any(chain[: len(target)] == target for chain in other.syntax.changed_elsewhere):
            return True
        if any(chain[:-1] == module and chain[-1] in writers for chain in other.syntax.called_elsewhere):
            return True
    return False


def is_replaced_elsewhere(source: Source, path: Sequence[str]) -> bool:
    target = (*source.name.split("."), *path)
    return any(target in other.syntax.assigned_elsewhere for other in _mentioning(source, path[-1:]))


def is_filled_by_imports(source: Source, name: str) -> bool:
    """Whether other modules change a global as they are imported, as they do in a worker too."""
    ways = {name, *source.syntax.writers.get(name, ())}
    chains = {(*source.name.split("."), way) for way in ways}
    others = (other for other in _mentioning(source, sorted(ways)) if other.name != "__main__")
    length = source.name.count(".") + 2
    return any(chain[:length] in chains for other in others for chain, _ in other.syntax.reaching_out)


def may_precede_imports(place: Place) -> bool:
    """Whether the script may have changed a variable before it imported some module of the user's."""
    syntax, module = catalog.script().syntax, tuple(place[0].split("."))
    changes = [each.lineno for chain, each in syntax.reaching_out if chain[: len(module)] == module]
    for node in ast.walk(syntax.tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and (
            node not in syntax.tree.body or (changes and node.lineno > min(changes))
        ):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            if any(is_users(name) and name != place[0] for name in names):
                return True
    return False


def has_fields_assigned_elsewhere(source: Source, fields: Sequence[str]) -> bool:
    """Whether other code assigns an attribute or key of these names, on whatever object."""
    return any(not other.syntax.stored_fields.isdisjoint(fields) for other in _mentioning(source, fields))


def split(chain: Chain) -> tuple[Source, Chain] | None:
    """Return the user's module in which a full name lies, and the rest of the name."""
    source = catalog.source(chain[0]) if chain else None
    if source is None:
        return None
    rest = chain[1:]
    while rest and source.is_package and rest[0] not in source.syntax.statements:
        inner = catalog.source(f"{source.name}.{rest[0]}")
        # `from .solver import solver` in a package puts the function in the module's place.
        hidden = any(
            len(each) > source.name.count(".") + 2 for each in source.syntax.imports.get(rest[0], ())
        )
        if inner is None or (hidden and not (len(rest) > 1 and rest[1] in inner.syntax.statements)):
            break
        source, rest = inner, rest[1:]
    return source, rest


def _mentioning(source: Source, words: Sequence[str]) -> Iterator[Source]:
    """Only these are worth parsing."""
    encoded = [word.encode(errors="replace") for word in words]
    for other in (catalog.script(), *catalog.loaded()):
        if other is not source and other.text and any(word in other.text for word in encoded):
            yield other


def _follow(
    source: Source, chain: Chain, seen: set[Place], libraries: set[str]
) -> list[tuple[Source, ast.stmt | ast.expr]]:
    syntax, name = source.syntax, chain[0]
    targets = [(*target, *chain[1:]) for target in syntax.imports.get(name, ())]
    if not targets and name not in syntax.statements:
        libraries.add(f"builtins.{name}")
        targets = [(*module, *chain) for module in syntax.star_imports]
    found: list[tuple[Source, ast.stmt | ast.expr]] = []
    if (source.name, *chain) not in seen:
        if (source.name, name) not in seen:
            found += [(source, statement) for statement in syntax.statements.get(name, ())]
        seen.update([(source.name, name), (source.name, *chain)])
        found += [each for target in targets for each in _follow_import(target, seen, libraries)]
    return found


def _follow_import(
    chain: Chain, seen: set[Place], libraries: set[str]
) -> list[tuple[Source, ast.stmt | ast.expr]]:
    if (found := split(chain)) is None:
        libraries.add(".".join(chain))
    return _follow(*found, seen, libraries) if found and found[1] else []


def _as_run_at_import(node: ast.stmt | ast.expr) -> ast.stmt | ast.expr:
    """Of a class's methods only those count that make an instance, or a timer in any would taint it."""
    if not isinstance(node, ast.ClassDef):
        return node
    if not hasattr(node, "reduced"):
        methods = {each.name: each for each in node.body if isinstance(each, Function)}
        wanted = [name for name in methods if name in _CONSTRUCTORS or _is_factory(methods[name])]
        for name in wanted:  # grows by the methods that those call
            called = {each.attr for each in ast.walk(methods[name]) if isinstance(each, ast.Attribute)}
            wanted += sorted((called & methods.keys()) - set(wanted))
        reduced = copy.copy(node)
        kept = [each for each in node.body if not isinstance(each, Function) or each.name in wanted]
        reduced.body = kept or [ast.copy_location(ast.Pass(), node)]
        vars(node)["reduced"] = reduced
    return vars(node)["reduced"]  # type: ignore[no-any-return]


def _is_factory(method: Function) -> bool:
    return any(
        isinstance(each, ast.Name) and each.id in ("classmethod", "staticmethod")
        for each in method.decorator_list
    )

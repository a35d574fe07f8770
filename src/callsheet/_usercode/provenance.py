"""Where a module's variable comes from, as far as the source can tell.

The application keeps no record of what a module held when it was imported. For most variables none is
needed: the worker compares the application's value with its own. That would be wrong for a value that
belongs to its process, such as a rank or a process id, and impossible for one that cannot be pickled. These
stay the worker's own unless some code is seen to assign them.
"""

import ast
import copy
import re
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from callsheet._pickling.bytecode import Chain
from callsheet._pickling.places import CELL, Place
from callsheet._usercode.catalog import Edition, Source, catalog
from callsheet._usercode.changers import has_fields_assigned_elsewhere
from callsheet._usercode.trees import Function, definitions_in, last_name, walk

_CLOCK = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time|strftime|localtime|gmtime|ctime|asctime)(_ns)?\b"
    r"|timeit\.default_timer|.*\.(now|utcnow|today)\b"
)
_OF_THE_PROCESS = re.compile(
    r"os\.(getpid|getppid|uname|urandom|getcwd|cpu_count|process_cpu_count|sched_get\w+|open|pipe|fork)\b"
    r"|(socket|platform|uuid|secrets|tempfile|psutil|subprocess|mpi4py|multiprocessing|horovod)\."
    r"|torch\.(cuda|xpu|mps|backends|distributed|accelerator)\b"
    r"|jax\.(\w*devices|process_\w+)|cupy\.|threading\.(get_\w+|current_thread|local)"
    r"|pathlib\.Path\.cwd|callsheet\.context|builtins\.(id|hash)$"
)
_RANDOM = re.compile(r"random\.|numpy\.random\.|torch\.(rand\w*|Generator|nn)\b")
_ENVIRONMENT = re.compile(r"os\.(environ|getenv)")
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_MOST_STATEMENTS = 48

_Code: TypeAlias = ast.stmt | ast.expr
_as_run: weakref.WeakKeyDictionary[ast.ClassDef, ast.ClassDef] = weakref.WeakKeyDictionary()


class Origin(NamedTuple):
    of_the_process: bool
    """It may differ in every process."""
    environment: frozenset[str]
    """The variables that it may be read from."""
    inputs: frozenset[Place]
    """The globals of the user's modules that it is made from."""
    is_random: bool = False
    """It may have been drawn from a random generator, with or without a seed."""


NO_ORIGIN = Origin(False, frozenset(), frozenset())


def origin_of(source: Source, path: Sequence[str]) -> Origin:
    if len(path) == 1:
        return _origin(source, (), path[0], catalog.edition)
    return _origin(source, tuple(expressions_for(source, path)), None, catalog.edition)


@lru_cache(maxsize=16384)
def _origin(source: Source, nodes: tuple[_Code, ...], name: str | None, _: Edition) -> Origin:
    """All the attributes of a decorator's wrapper have one origin, which holds until a module is reloaded."""
    return _Trace(source, nodes, name).origin()


def fields_of_the_process(source: Source, path: Sequence[str], generators: Collection[str]) -> set[str]:
    """Return the attributes and keys of a variable that are computed from its process, and left so.

    `generators` are those that hold a random generator. Copies of one would give all tasks the same numbers.
    """
    found = set()
    for home, code in _trace_of_variable(source, path).code:
        for name, value in _named_values(code):
            origin = _Trace(home, [value]).origin()
            if origin.of_the_process or origin.environment or (origin.is_random and name in generators):
                found.add(name)
    return {name for name in found if not has_fields_assigned_elsewhere(source, [name])}


def _trace_of_variable(source: Source, path: Sequence[str]) -> "_Trace":
    if len(path) == 1:
        return _Trace(source, [], name=path[0])
    return _Trace(source, expressions_for(source, path))


class _Trace:
    """The code that has a part in a value, nearest first, and the names that it uses in libraries.

    The search ends after a number of statements. In a large package nearly everything leads to a clock in
    the end, whereas a rank or a process id is read within a few steps of the variable that holds it.
    """

    def __init__(self, source: Source, nodes: Sequence[_Code], name: str | None = None) -> None:
        self.code: list[tuple[Source, _Code]] = []
        self._libraries: set[str] = set()
        self._strings: set[str] = set()
        self._seen: set[Place] = set()
        self._names: deque[tuple[Source | None, Chain]] = deque([(source, (name,))] if name else [])
        """Those still to follow. One without a source is a full name."""
        for node in nodes:
            self._add(source, node)
        while self._names and len(self.code) < _MOST_STATEMENTS:
            home, chain = self._names.popleft()
            if home is None:
                self._follow_import(chain)
            else:
                self._follow(home, chain)

    def origin(self) -> Origin:
        libraries = self._libraries
        reads_environment = any(map(_ENVIRONMENT.match, libraries))
        # Any of the code's strings may be the name of the environment variable.
        names = frozenset(filter(str.isidentifier, self._strings) if reads_environment else ())
        varies = any(_CLOCK.match(name) or _OF_THE_PROCESS.match(name) for name in libraries)
        is_random = any(map(_RANDOM.match, libraries))
        return Origin(varies or (reads_environment and not names), names, frozenset(self._seen), is_random)

    def _add(self, source: Source, node: _Code) -> None:
        self.code.append((source, node))
        uses = source.syntax.uses(_as_run_at_import(node))
        self._strings |= uses.strings
        self._names += [(source, chain) for chain in uses.globals]
        self._names += [(None, source.syntax.absolute(found)) for found in uses.imports]

    def _follow(self, source: Source, chain: Chain) -> None:
        syntax, name = source.syntax, chain[0]
        if (source.name, *chain) in self._seen:
            return
        if (source.name, name) not in self._seen:
            for statement in syntax.statements.get(name, ()):
                self._add(source, statement)
        self._seen.update([(source.name, name), (source.name, *chain)])
        targets = [(*target, *chain[1:]) for target in syntax.imports.get(name, ())]
        if not targets and name not in syntax.statements:
            self._libraries.add(f"builtins.{name}")
            targets = [(*module, *chain) for module in source.star_imports_with(name)]
        # At the front, since an import is no step away from the value.
        self._names.extendleft((None, target) for target in targets)

    def _follow_import(self, chain: Chain) -> None:
        if (found := catalog.split(chain)) is None:
            self._libraries.add(".".join(chain))
        elif found[1]:
            self._follow(*found)


def _named_values(code: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield each key, keyword, variable and attribute to which the code gives a value, with that value."""
    for node in walk(code):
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


def expressions_for(source: Source, path: Sequence[str]) -> list[_Code]:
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
        if not isinstance(value, ast.Call) or _is_given_a_time(value):
            return False
        chains = source.syntax.uses(value).globals
        if len(chains) != 1 or not any(_CLOCK.match(".".join(c)) for c in source.syntax.resolve(chains[0])):
            return False
    return bool(values)


def _is_given_a_time(call: ast.Call) -> bool:
    """Whether it only converts a time that it is given, as `time.gmtime(0)` does."""
    name = last_name(call.func)
    if name == "strftime":
        return len(call.args) > 1
    return name in ("localtime", "gmtime", "ctime", "asctime") and bool(call.args)


def _as_run_at_import(node: _Code) -> _Code:
    """Of a class's methods only those count that make an instance, or a timer in any would taint it."""
    if not isinstance(node, ast.ClassDef):
        return node
    if node not in _as_run:
        methods = {each.name: each for each in node.body if isinstance(each, Function)}
        wanted = [name for name in methods if name in _CONSTRUCTORS or _is_factory(methods[name])]
        for name in wanted:  # grows by the methods that those call
            called = {each.attr for each in walk(methods[name]) if isinstance(each, ast.Attribute)}
            wanted += sorted((called & methods.keys()) - set(wanted))
        reduced = copy.copy(node)
        kept = [each for each in node.body if not isinstance(each, Function) or each.name in wanted]
        reduced.body = kept or [ast.copy_location(ast.Pass(), node)]
        _as_run[node] = reduced
    return _as_run[node]


def _is_factory(method: Function) -> bool:
    return any(
        isinstance(each, ast.Name) and each.id in ("classmethod", "staticmethod")
        for each in method.decorator_list
    )

"""The names that a piece of code uses, read from its bytecode.

Bytecode is what really runs, and is there when the source is not, as in a notebook or after an edit.
"""

import dis
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import NamedTuple, TypeAlias

Chain: TypeAlias = tuple[str, ...]
"""A name and the attributes that are looked up on it: `config.solver.DT`."""

_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_GLOBAL_STORES = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL"})
_CELL_LOADS = frozenset({"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_ATTRIBUTE_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR"})
_RESEEDING = frozenset({"seed", "manual_seed", "setstate", "set_state"})
_IMPORTING_BY_NAME = ("import_module", "__import__")
_AFTER_AN_ARGUMENT = frozenset({"PRECALL", "CALL", "KW_NAMES", "LOAD_CONST", "BUILD_LIST"})
_DOCSTRINGS = ("__doc__", "getdoc")
_LOOKING_UP_BY_NAME = frozenset({"globals", "eval", "exec"})
_COMMAND_LINE = frozenset({"argv", "parse_args", "parse_known_args", "parse_intermixed_args"})
_ENVIRONMENT = frozenset({"environ", "getenv"})
_QUERY_METHODS = frozenset({"query", "eval"})


class Import(NamedTuple):
    """A use of what an `import` statement inside the code has bound."""

    level: int
    """The number of leading dots."""
    chain: Chain


class Uses(NamedTuple):
    """Of the code and all that is nested in it."""

    globals: tuple[Chain, ...]
    locals: Mapping[str, frozenset[Chain]]
    """The attributes that are looked up on each local or free variable. An empty chain is any other use."""
    imports: tuple[Import, ...]
    assigns_globals: bool
    imports_by_name: bool
    """Whether it imports a module whose name is computed."""
    reads_docstrings: bool
    strings: frozenset[str]
    names: frozenset[str]
    """Every global and attribute that it names, on whatever object."""
    looks_up_by_name: bool
    """Whether it may read globals that its bytecode does not name."""
    computes_names: bool
    """Whether those may be other than its strings spell, as in `globals()[name]`."""

    @property
    def reads_the_command_line(self) -> bool:
        return not _COMMAND_LINE.isdisjoint(self.names)

    @property
    def reads_the_environment(self) -> bool:
        return not _ENVIRONMENT.isdisjoint(self.names)

    @property
    def named_in_queries(self) -> list[str]:
        """The variables that pandas looks up in its caller's frame, as in `frame.query("size > @LIMIT")`."""
        if _QUERY_METHODS.isdisjoint(self.names):
            return []
        return sorted({name for text in self.strings for name in re.findall(r"@(\w+)", text)})

    @property
    def reseeded(self) -> set[str]:
        """The names of what the code may seed anew, as `dice` in `self.dice.seed(7)`."""
        local = [(name, *tail) for name, tails in self.locals.items() for tail in tails]
        return {chain[-2] for chain in (*self.globals, *local) if len(chain) > 1 and chain[-1] in _RESEEDING}


@lru_cache(maxsize=16384)
def uses_of(code: CodeType) -> Uses:
    reader = _Reader()
    strings: set[str] = set()
    names: set[str] = set()
    for each in nested_code(code):
        reader.read(each)
        strings.update(constant for constant in each.co_consts if isinstance(constant, str))
        names.update(each.co_names)
    # An import inside a function stands for whatever is then looked up on the name that it binds.
    imports = list(reader.imported)
    for name, (level, chain) in reader.bound:
        tails = reader.locals[name] | {used[1:] for used in reader.globals if used[0] == name}
        imports += [Import(level, chain + tail) for tail in sorted(tails)]
    calls_a_built_in = any((name,) in reader.globals for name in _LOOKING_UP_BY_NAME)
    finds_its_module = "modules" in names and ("__name__",) in reader.globals  # `sys.modules[__name__]`
    uses = Uses(
        globals=tuple(reader.globals),
        locals={name: frozenset(tails) for name, tails in reader.locals.items()},
        imports=tuple(imports),
        assigns_globals=reader.assigns_globals,
        imports_by_name=reader.imports_by_name,
        reads_docstrings=reader.reads_docstrings,
        strings=frozenset(strings),
        names=frozenset(names),
        looks_up_by_name=calls_a_built_in or finds_its_module,
        computes_names=reader.computes_names or finds_its_module,
    )
    return uses._replace(globals=(*uses.globals, *((name,) for name in uses.named_in_queries)))


def uses_in_text(text: bytes) -> Uses:
    """Return what source that is too long to compile may read of its process, judging by its words."""
    names = frozenset(name for name in _COMMAND_LINE | _ENVIRONMENT if name.encode() in text)
    patterns = () if _ENVIRONMENT.isdisjoint(names) else (rb'"(\w+)"', rb"'(\w+)'")
    return Uses(
        globals=(),
        locals={},
        imports=(),
        assigns_globals=False,
        imports_by_name=any(name.encode() in text for name in _IMPORTING_BY_NAME),
        reads_docstrings=False,
        strings=frozenset(each.decode() for pattern in patterns for each in set(re.findall(pattern, text))),
        names=names,
        looks_up_by_name=False,
        computes_names=False,
    )


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


class _Reader:
    def __init__(self) -> None:
        self.globals: dict[Chain, None] = {}
        self.locals: defaultdict[str, set[Chain]] = defaultdict(set)
        self.imported: list[Import] = []
        self.bound: list[tuple[str, Import]] = []
        self.assigns_globals = self.imports_by_name = self.reads_docstrings = self.computes_names = False

    def read(self, code: CodeType) -> None:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        cells = {*code.co_cellvars, *code.co_freevars}
        on_docstrings = {
            step.opname for step in steps if step.opcode in dis.hasname and step.argval in _DOCSTRINGS
        }
        # A decorator that only hands a docstring on does not depend on it.
        self.reads_docstrings |= bool(on_docstrings - {"STORE_NAME"}) and "STORE_ATTR" not in on_docstrings
        for at, step in enumerate(steps):
            operation = step.opname
            loads_a_name = operation.startswith("LOAD") and operation != "LOAD_CONST"
            if loads_a_name and step.argval in _IMPORTING_BY_NAME:
                self._read_import_call(steps[at + 1 : at + 5])
            if operation in _GLOBAL_LOADS:
                self.globals[step.argval, *_attributes(steps, at + 1)] = None
                if step.argval == "globals" and not _has_a_constant_key(steps, at):
                    self.computes_names = True
            elif operation in _GLOBAL_STORES:
                self.globals[(step.argval,)] = None
                self.assigns_globals = True
            elif operation in _CELL_LOADS:
                self.locals[step.argval].add(_attributes(steps, at + 1))
            elif "LOAD_FAST" in operation:
                # From Python 3.13 one step may handle two variables, or load a cell only to pass it on.
                *first, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                if first and operation.startswith("LOAD") and first[0] not in cells:
                    self.locals[first[0]].add(())
                if last not in cells:
                    self.locals[last].add(_attributes(steps, at + 1))
            elif operation == "IMPORT_NAME":
                self._read_import(steps, at)

    def _read_import_call(self, following: list[dis.Instruction]) -> None:
        """Read `import_module(...)`, which is like an `import` if its first argument is a constant."""
        first, *rest = (step for step in following if step.opname != "PUSH_NULL")
        is_constant = first.opname == "LOAD_CONST" and rest and rest[0].opname in _AFTER_AN_ARGUMENT
        name = first.argval if is_constant else None
        if isinstance(name, str) and all(map(str.isidentifier, name.split("."))):
            self.imported.append(Import(0, tuple(name.split("."))))
        else:
            self.imports_by_name = True

    def _read_import(self, steps: list[dis.Instruction], at: int) -> None:
        # An import is compiled as two constants, IMPORT_NAME, and a store for each name that it binds.
        level, wanted = steps[at - 2].argval, steps[at - 1].argval
        module = tuple(filter(None, steps[at].argval.split(".")))
        self.imported.append(Import(level, (*module, "__name__")))  # its being imported is a use too
        stores = (step.argval for step in steps[at + 1 :] if step.opname.startswith("STORE_"))
        names = (name[0] if isinstance(name, tuple) else name for name in stores)
        if wanted is None:
            renamed = steps[at + 1].opname == "IMPORT_FROM"  # `import a.b as c` binds b, and not a
            self.bound.append((next(names), Import(level, module if renamed else module[:1])))
        elif wanted == ("*",):
            self.imported.append(Import(level, module))
        else:
            self.bound += [(next(names), Import(level, (*module, each))) for each in wanted]


def _has_a_constant_key(steps: list[dis.Instruction], at: int) -> bool:
    """Whether `globals` at a step is used as in `globals()["DT"]`, `.get("DT")` or `"DT" in globals()`."""
    following = [step for step in steps[at + 1 : at + 8] if step.opname not in ("PUSH_NULL", "PRECALL")]
    match [(step.opname, step.argval) for step in following[1:]]:
        case [("CONTAINS_OP", _), *_]:
            return steps[at - 1].opname == "LOAD_CONST"
        case [("LOAD_CONST", str()), (operation, _), *_]:
            return operation in ("BINARY_SUBSCR", "STORE_SUBSCR", "BINARY_OP")
        case [(_, "get"), ("LOAD_CONST", str()), (operation, _), *_]:
            return operation in ("CALL", "LOAD_CONST", "LOAD_SMALL_INT")
    return False


def _attributes(steps: list[dis.Instruction], start: int) -> Chain:
    """Return the attributes that are looked up one after another from a step on. The last may be assigned."""
    end = start
    while steps[end].opname in _ATTRIBUTE_LOADS:
        end += 1
    if steps[end].opname in _ATTRIBUTE_STORES:
        end += 1
    return tuple(step.argval for step in steps[start:end])

"""The names that a piece of code uses, read from its bytecode.

Bytecode is what really runs, and is there when the source is not, as in a notebook or after an edit.
"""

import dis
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

    @property
    def reseeded(self) -> set[str]:
        """The names of what the code may seed anew, as `dice` in `self.dice.seed(7)`."""
        local = [(name, *tail) for name, tails in self.locals.items() for tail in tails]
        return {chain[-2] for chain in (*self.globals, *local) if len(chain) > 1 and chain[-1] in _RESEEDING}

    @property
    def looks_up_by_name(self) -> bool:
        """Whether it may read globals that its bytecode does not name."""
        return any(len(chain) == 1 and chain[0] in _LOOKING_UP_BY_NAME for chain in self.globals)


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    reader = _Reader()
    strings: set[str] = set()
    for each in nested_code(code):
        reader.read(each)
        strings.update(constant for constant in each.co_consts if isinstance(constant, str))
    imports = list(reader.imported)
    for name, (level, chain) in reader.bound:
        tails = reader.locals[name] | {used[1:] for used in reader.globals if used[0] == name}
        imports += [Import(level, chain + tail) for tail in sorted(tails)]
    return Uses(
        tuple(reader.globals),
        {name: frozenset(tails) for name, tails in reader.locals.items()},
        tuple(imports),
        reader.assigns_globals,
        reader.imports_by_name,
        reader.reads_docstrings,
        frozenset(strings),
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
        self.assigns_globals = self.imports_by_name = self.reads_docstrings = False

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
            if (
                operation.startswith("LOAD")
                and operation != "LOAD_CONST"
                and step.argval in _IMPORTING_BY_NAME
            ):
                self._read_import_call(steps[at + 1 : at + 5])
            if operation in _GLOBAL_LOADS:
                self.globals[step.argval, *_attributes(steps, at + 1)] = None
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
        first, *rest = (step for step in following if step.opname != "PUSH_NULL")
        name = (
            first.argval
            if first.opname == "LOAD_CONST" and rest and rest[0].opname in _AFTER_AN_ARGUMENT
            else 0
        )
        if isinstance(name, str) and all(map(str.isidentifier, name.split("."))):
            self.imported.append(Import(0, tuple(name.split("."))))
        else:
            self.imports_by_name = True

    def _read_import(self, steps: list[dis.Instruction], at: int) -> None:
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


def _attributes(steps: list[dis.Instruction], start: int) -> Chain:
    end = start
    while steps[end].opname in _ATTRIBUTE_LOADS:
        end += 1
    end += steps[end].opname in _ATTRIBUTE_STORES
    return tuple(step.argval for step in steps[start:end])

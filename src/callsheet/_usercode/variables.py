"""Whether one variable of a module travels with a task.

Most small ones do, and a worker takes the application's value only if its own is different. That needs no
knowledge of who changed what, so aliases and helpers cannot hide a change.
"""

import ast
import enum
import marshal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

from callsheet._model.settings import Settings
from callsheet._pickling.bytecode import Chain
from callsheet._pickling.picklers import PROTOCOL, CappedFile, TooLarge, attributes_of
from callsheet._pickling.places import CELL, Absent, Place
from callsheet._usercode import provenance
from callsheet._usercode.catalog import Source
from callsheet._usercode.discovery import Findings, OutboundPickler
from callsheet._usercode.origins import is_users
from callsheet._usercode.provenance import NO_ORIGIN, Origin
from callsheet._usercode.syntax import Function, NotLiteral, definitions_in, evaluate

_MOST_FIELDS = 256


class Standing(enum.Enum):
    AS_WRITTEN = "it is what the source says"
    CACHE = "it only remembers results"
    OWN = "each process has its own"
    LARGE = "it is too large to compare, and nothing is seen to change it"
    COMPARED = "it travels, in case it was changed"
    CHANGED = "it travels"
    STRANDED = "it was changed, and cannot travel"


@dataclass(slots=True)
class Variable:
    place: Place
    value: Any
    standing: Standing
    origin: Origin = NO_ORIGIN
    pickled: bytes = b""
    findings: Findings = field(default_factory=Findings)
    is_alias: bool = False
    """It is the very object that its `import` statement names."""
    own_fields: tuple[str, ...] = ()
    trouble: str = ""

    @property
    def travels(self) -> bool:
        return self.standing in (Standing.COMPARED, Standing.CHANGED)


def is_cache(source: Source, place: Place, value: object) -> bool:
    name = place[-1].removeprefix(CELL)
    if source.text is None or name.encode() not in source.text or name not in source.caches:
        return False
    if source.caches[name]:
        return not provenance.is_assigned_elsewhere(source, place[1:], by_calls=False)
    # What is built on first use may be a settings object, which other code then changes.
    return not provenance.has_fields_assigned_elsewhere(source, [name, *_fields(value)])


def starts_empty(source: Source, place: Place) -> bool:
    """Whether a cache is a table in which the source puts nothing to begin with."""
    try:
        return source.syntax.literal(place[1:]) == {}
    except NotLiteral:
        return place[-1].startswith(CELL) and source.caches[place[-1].removeprefix(CELL)]


def examine(source: Source, place: Place, value: Any, settings: Settings, changed: bool = False) -> Variable:
    path, made = place[1:], partial(Variable, place, value)
    assigned = partial(provenance.is_assigned_elsewhere, source, path)
    if value is Absent:
        deleted = bool(source.syntax.defining(path)) and assigned()
        return (
            _carried(made(Standing.CHANGED), settings.module_state_bytes)
            if deleted
            else made(Standing.AS_WRITTEN)
        )
    targets = source.syntax.imports.get(path[0], []) if len(path) == 1 else []
    is_alias = any(_loaded(target) is value for target in targets)
    if is_alias and (isinstance(value, ModuleType) or not any(is_users(target[0]) for target in targets)):
        return made(Standing.AS_WRITTEN)
    try:
        if is_literally(_literal(source, path), value) and source.contents is None:
            return made(Standing.AS_WRITTEN)
        changed = changed or not provenance.is_filled_by_imports(source, path[0])
    except NotLiteral:
        changed = changed or _is_new(source, path) or source.was_rebound(path, value)
    origin = provenance.origin_of(source, path)
    variable = _carried(made(Standing.COMPARED, origin, is_alias=is_alias), settings.module_compare_bytes)
    is_small = not variable.trouble
    if origin.of_the_process or origin.environment or not is_small:
        fields = _fields(value) if is_small else []
        changed = changed or assigned() or provenance.has_fields_assigned_elsewhere(source, fields)
        changed = changed or (not is_small and source.has_grown(path, value))
        own = provenance.fields_of_the_process(source, path) if changed else set()
        variable.own_fields = tuple(name for name in _fields(value) if name in own)
    if is_small:
        source.small[path] = id(value)
    return _settled(variable, changed, settings)


def is_literally(literal: object, value: object) -> bool:
    """Unlike `==`, this tells 1 from 1.0, and minds the order of a dictionary."""
    if type(literal) is not type(value):
        return False
    if isinstance(literal, set) and isinstance(value, set):
        return literal == value and sorted(map(repr, literal)) == sorted(map(repr, value))
    if isinstance(literal, list | tuple | dict) and len(literal) != len(value):  # type: ignore[arg-type]
        return False
    try:
        return marshal.dumps(literal, 2) == marshal.dumps(value, 2)  # type: ignore[arg-type]
    except ValueError:
        return False  # it holds more than literals


def pickle_variables(variables: Sequence[Variable], limit: int) -> tuple[bytes, Findings]:
    """Raises `TooLarge`, or whatever pickling does."""
    file, findings = CappedFile(limit), Findings()
    pickler = OutboundPickler(findings, file, PROTOCOL)
    pickler.binds_to_modules = True
    # By name, a function that has taken another's place would lead to the one that it replaces.
    pickler.unnamed = {(each.place[0], ".".join(each.place[1:])) for each in variables}
    pickler.dump(tuple(each.value for each in variables))
    findings.seen = pickler.memo.copy()
    return file.getvalue(), findings


def _carried(variable: Variable, limit: int) -> Variable:
    try:
        variable.pickled, variable.findings = pickle_variables([variable], limit)
    except TooLarge:
        variable.trouble = f"it takes more than Settings.module_state_bytes ({limit:,})"
        variable.standing = Standing.LARGE
    except Exception as error:
        variable.trouble = f"it cannot be pickled ({error})"
        variable.standing = Standing.OWN
    else:
        variable.trouble = ""
    return variable


def _settled(variable: Variable, changed: bool, settings: Settings) -> Variable:
    if changed:
        if variable.standing is Standing.LARGE:
            _carried(variable, settings.module_state_bytes)
        variable.standing = Standing.STRANDED if variable.trouble else Standing.CHANGED
    elif variable.origin.of_the_process:
        variable.standing = Standing.OWN
    return variable


def _literal(source: Source, path: Sequence[str]) -> object:
    if path[-1] != "__defaults__":
        return source.syntax.literal(path)
    functions = [
        each for each in definitions_in(source.syntax.defining(path[:-1])) if isinstance(each, Function)
    ]
    if len(functions) != 1:
        raise NotLiteral
    return evaluate(ast.Tuple(functions[0].args.defaults))


def _is_new(source: Source, path: Sequence[str]) -> bool:
    """Whether it is a global that the source has no way to make."""
    syntax = source.syntax
    known = path[0] in syntax.statements or path[0] in syntax.imports or syntax.star_imports
    makes_names = source.text is None or any(
        word in source.text for word in (b"globals()", b"setattr", b"exec(")
    )
    return not (known or makes_names)


def _loaded(chain: Chain) -> object:
    found: object = sys.modules.get(chain[0], Absent)
    for at, name in enumerate(chain[1:], 2):
        found = attributes_of(found).get(name, sys.modules.get(".".join(chain[:at]), Absent))
    return found


def _fields(value: object) -> list[str]:
    table = value if isinstance(value, dict) else {} if callable(value) else attributes_of(value)
    return [name for name in islice(table, _MOST_FIELDS) if isinstance(name, str) and name.isidentifier()]

"""Whether one variable of a module travels with a task.

Most small ones do, and a worker takes the application's value only if its own is different. That needs no
knowledge of who changed what, so aliases and helpers cannot hide a change.
"""

import ast
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from callsheet._model.settings import Settings
from callsheet._pickling import singletons
from callsheet._pickling.generators import is_generator_type
from callsheet._pickling.picklers import PROTOCOL, CappedFile, TooLarge, attributes_of, is_wrapper
from callsheet._pickling.places import CELL, Absent, Place
from callsheet._usercode import changers, provenance
from callsheet._usercode.catalog import Source
from callsheet._usercode.discovery import Findings, OutboundPickler, defaults_of, has_identity
from callsheet._usercode.literals import NotLiteral, evaluate, is_literally
from callsheet._usercode.origins import is_users
from callsheet._usercode.provenance import NO_ORIGIN, Origin
from callsheet._usercode.trees import Function, definitions_in

_MOST_FIELDS = 256

CHANGED_RESULT = "the change is to a result in its `functools` cache, which cannot be sent"


class Standing(enum.Enum):
    AS_WRITTEN = "it is what the source says"
    CACHE = "it only remembers results"
    OWN = "each process has its own"
    LARGE = "it is too large to compare, and nothing is seen to change it"
    COMPARED = "it travels, in case it was changed"
    CHANGED = "it travels"
    UNSENDABLE = "it was changed, and cannot travel"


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
    """Whether a variable only remembers results, which nobody has changed since."""
    name = place[-1].removeprefix(CELL)
    if _is_defined_as(value, name) or not source.mentions([name]):
        return False  # which spares searching the file for caches
    if (cache := source.syntax.caches.get(name)) is None:
        return False
    if any(changers.are_results_changed(source, filler) for filler in cache.fillers):
        return False
    if cache.is_table:
        return not changers.is_assigned_elsewhere(source, place[1:], by_calls=False)
    # What is built on first use may be a settings object, which other code then changes.
    return not changers.has_fields_assigned_elsewhere(source, [name, *_fields(value)])


def defaults_without_caches(source: Source, fn: FunctionType) -> tuple[Any, Any, bool]:
    """Return `__defaults__` and `__kwdefaults__` with their caches empty, and whether there are any."""
    place = (source.name, fn.__name__)
    tables = [
        (name, value) for name, value in defaults_of(fn) if type(value) is dict and source.has_table(name)
    ]
    caches = {id(value) for name, value in tables if is_cache(source, (*place, name), value)}
    if not caches:
        return fn.__defaults__, fn.__kwdefaults__, False
    positional = fn.__defaults__ and tuple({} if id(each) in caches else each for each in fn.__defaults__)
    named = fn.__kwdefaults__ and {
        name: {} if id(each) in caches else each for name, each in fn.__kwdefaults__.items()
    }
    return positional, named, True


def starts_empty(source: Source, place: Place) -> bool:
    """Whether a cache is a table in which the source puts nothing to begin with."""
    try:
        return source.syntax.literal(place[1:]) == {}
    except NotLiteral:
        return place[-1].startswith(CELL) and source.has_table(place[-1].removeprefix(CELL))


def examine(source: Source, place: Place, value: Any, settings: Settings, changed: bool = False) -> Variable:
    """Decide a variable's standing. `changed` says that the caller already knows it to have been changed."""
    path = place[1:]
    if value is Absent:
        if source.syntax.defining(path) and changers.is_assigned_elsewhere(source, path):  # it was deleted
            return carried(place, value, settings)
        return Variable(place, value, Standing.AS_WRITTEN)

    if singletons.is_stateful(value) and singletons.name_of(value) == place:  # a library kept as local code
        return Variable(place, value, Standing.OWN)

    targets = source.syntax.imports.get(path[0], []) if len(path) == 1 else []
    is_alias = any(changers.loaded(target) is value for target in targets)
    if is_alias and (isinstance(value, ModuleType) or not any(is_users(target[0]) for target in targets)):
        return Variable(place, value, Standing.AS_WRITTEN)

    try:
        if is_literally(_literal(source, path), value) and source.contents is None:
            return Variable(place, value, Standing.AS_WRITTEN)
        changed = changed or not changers.is_filled_by_imports(source, path[0])
    except NotLiteral:
        changed = changed or _is_new(source, path) or source.was_rebound(path, value)

    variable = Variable(place, value, Standing.COMPARED, is_alias=is_alias)
    _pickle(variable, settings.module_compare_bytes)
    # What a module imports is examined where it is made, and a function belongs to no process.
    if not (is_alias and (isinstance(value, FunctionType | type) or is_wrapper(value))):
        variable.origin = provenance.origin_of(source, path)
    is_own = _is_the_workers_own(variable)
    if is_own or variable.origin.environment or variable.trouble:
        changed = changed or _is_seen_to_change(source, variable)
        if changed:
            fields = _fields(value)
            generators = [name for name, each in fields.items() if is_generator_type(type(each))]
            own = provenance.fields_of_the_process(source, path, generators)
            variable.own_fields = tuple(name for name in fields if name in own)
    if not variable.trouble:
        source.note_small(path, value)

    if changed:
        if variable.standing is Standing.LARGE:
            _pickle(variable, settings.module_state_bytes)
        variable.standing = Standing.UNSENDABLE if variable.trouble else Standing.CHANGED
    elif is_own:
        variable.standing = Standing.OWN
    return variable


def carried(place: Place, value: object, settings: Settings) -> Variable:
    """Return a variable that is known to have been changed, and so travels if it can."""
    variable = Variable(place, value, Standing.CHANGED)
    _pickle(variable, settings.module_state_bytes)
    if variable.trouble:
        variable.standing = Standing.UNSENDABLE
    return variable


def _is_the_workers_own(variable: Variable) -> bool:
    """Whether it would be wrong to give a worker the application's value, unless that was set on purpose."""
    if variable.origin.of_the_process:
        return True
    # A random number or a generator may be meant to differ between processes. Random data, such as a
    # model's first weights, is there to be changed, and a plain call would see the application's.
    is_data = has_identity(variable.value) and not variable.findings.generators
    return variable.origin.is_random and (bool(variable.trouble) or not is_data)


def _is_seen_to_change(source: Source, variable: Variable) -> bool:
    """Look for evidence in the user's code, since comparing the variable's contents cannot tell."""
    path, value = variable.place[1:], variable.value
    if variable.trouble:
        if source.has_grown(path, value):
            return True
    elif changers.has_fields_assigned_elsewhere(source, _fields(value)):
        return True
    if changers.is_assigned_elsewhere(source, path):
        return True
    return len(path) == 1 and has_identity(value) and changers.is_changed_indirectly(source, path[0])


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


def _pickle(variable: Variable, limit: int) -> None:
    """Give a variable its pickle, or else the reason why it has none."""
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


def _is_defined_as(value: object, name: str) -> bool:
    return isinstance(value, FunctionType | type | ModuleType) and value.__name__ == name


def _fields(value: object) -> dict[str, object]:
    """Return a dictionary's items or an object's attributes, as far as code could spell their names."""
    table = value if isinstance(value, dict) else {} if callable(value) else attributes_of(value)
    first = islice(table.items(), _MOST_FIELDS)
    return {name: each for name, each in first if isinstance(name, str) and name.isidentifier()}

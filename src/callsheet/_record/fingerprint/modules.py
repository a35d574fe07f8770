"""What a task reaches in the user's modules, as a fingerprint.

A worker runs a module's source and then takes the application's changes, so those two are what is described:
the statements that make each global that was reached, and the values of the variables that they do not
spell out. The first is the same whether or not the application has imported the module.
"""

import hashlib
import sys
import weakref
from dataclasses import dataclass, field

from callsheet._pickling.picklers import attributes_of
from callsheet._pickling.places import REGISTRY, Place, label
from callsheet._record.fingerprint.bytecode import of_bytecode
from callsheet._record.fingerprint.digests import of_text
from callsheet._record.fingerprint.values import AS_WRITTEN, Describer
from callsheet._usercode.catalog import Source, catalog
from callsheet._usercode.reach import Reach
from callsheet._usercode.statements import follow
from callsheet._usercode.variables import Standing, Variable

_UNSEEN = (Standing.AS_WRITTEN, Standing.CACHE, Standing.OWN)


@dataclass
class Parts:
    """Digests, and libraries' versions, by name."""

    code: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)


_described: weakref.WeakKeyDictionary[Reach, dict[bool, Parts]] = weakref.WeakKeyDictionary()
_large: weakref.WeakKeyDictionary[Source, dict[Place, tuple[object, str]]] = weakref.WeakKeyDictionary()


def parts_of(reach: Reach, with_docstrings: bool) -> Parts:
    known = _described.setdefault(reach, {})
    if with_docstrings not in known:
        with catalog.at_work():
            known[with_docstrings] = _describe(reach, with_docstrings)
    return known[with_docstrings]


def _describe(reach: Reach, with_docstrings: bool) -> Parts:
    # With an attribute, or a global that holds a module would stand for all of that module.
    reached = [(*module.split("."), name, "__name__") for module, name in reach.globals]
    found = follow([*reached, *reach.unloaded], lambda source: source.chain[0] not in reach.whole_packages)
    with_docstrings = with_docstrings or any(uses.reads_docstrings for uses in found.uses)
    parts = Parts()
    for place, statements in found.statements.items():
        digests = sorted(
            (home.name, each.lineno, home.syntax.digest(each, with_docstrings)) for home, each in statements
        )
        parts.code[label(place)] = of_text(" ".join(digest for *_, digest in digests))
        parts.variables[label(place)] = AS_WRITTEN
    for place, targets in found.imports.items():
        parts.code[label(place)] = of_text(parts.code.get(label(place), "") + repr(targets))
    for source in found.sources.values():
        if source.path is not None and not source.path.endswith(".py"):  # compiled, and so known only whole
            with open(source.path, "rb") as file:
                parts.code[source.name] = hashlib.file_digest(file, "sha256").hexdigest()
    for name, package in reach.texts.items():
        parts.code[f"{name} (any of its files)"] = package.digest
    for place, code in reach.edited_code.items():
        parts.code[f"{label(place)} (as it was imported)"] = of_bytecode(code)
    for place, variable in sorted(reach.variables.items()):
        source = reach.sources[place[0]]
        if source.chain[0] not in reach.whole_packages or not _follows_from_the_text(variable):
            _add_variable(parts, source, variable)
    for name in sorted({*reach.libraries, *(chain[0] for chain in found.beyond)} - {"callsheet"}):
        version = attributes_of(sys.modules.get(name)).get("__version__")
        if isinstance(version, str) and name not in sys.stdlib_module_names:
            parts.libraries[name] = version
    return parts


def _follows_from_the_text(variable: Variable) -> bool:
    """In a package that counts whole, which of these were looked at differs from one process to the next."""
    is_default = variable.place[-1].endswith("defaults__")
    return variable.standing in _UNSEEN or (is_default and variable.standing is Standing.COMPARED)


def _add_variable(parts: Parts, source: Source, variable: Variable) -> None:
    place, value = variable.place, variable.value
    is_default = place[-1].endswith("defaults__")
    name = label(place) + (f" ({place[-1].strip('_')})" if is_default or place[-1] == REGISTRY else "")
    # An alias has its value from the module that it was imported from, where it is described.
    if variable.standing in _UNSEEN or (variable.is_alias and variable.standing is not Standing.CHANGED):
        parts.variables.setdefault(name, AS_WRITTEN)
        return
    if variable.standing is Standing.UNSENDABLE:
        parts.variables[name] = "changed, but not in the worker"
        return
    large = _large.setdefault(source, {})
    if place in large and large[place][0] is value and variable.standing is Standing.LARGE:
        parts.variables[name] = large[place][1]
        return
    describer = Describer()
    describer.binds_to_modules, describer.unnamed = True, {(place[0], ".".join(place[1:]))}
    try:
        digest = describer.variable(name, value)
    except Exception:
        if variable.travels:
            raise
        digest = AS_WRITTEN  # it cannot be pickled either, and so is the worker's own
    if variable.standing is Standing.LARGE:
        large[place] = value, digest
    for table, more in ((parts.code, describer.code), (parts.variables, describer.variables)):
        table.update(
            {
                key: of_text(table[key] + each) if table.get(key, each) != each else each
                for key, each in more.items()
            }
        )
    (parts.code if is_default else parts.variables)[name] = digest

"""Whether any of the user's code is seen to change a module's variable.

The evidence comes from the text of the script and of the loaded modules (see `changes`). It shows what the
code could have done, and not what it did. So it is asked for only where a variable's contents cannot settle
the matter: see `variables`.

Parsing is slow and a user's package may be large, so a file is looked at only if it has the right words.
"""

import ast
import sys
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType

from callsheet._pickling.bytecode import Chain
from callsheet._pickling.picklers import attributes_of
from callsheet._pickling.places import Absent, Place
from callsheet._usercode.catalog import Source, catalog
from callsheet._usercode.changes import RESULT, TOP_LEVEL, Passed, Scope
from callsheet._usercode.origins import is_users

_DEEPEST_CALL = 4


def is_assigned_elsewhere(source: Source, path: Sequence[str], by_calls: bool = True) -> bool:
    """Whether another file changes a variable or, with `by_calls`, calls a function that changes it."""
    target = (*source.chain, *path)
    for other in _mentioning(source, [path[0]]):
        if any(chain[: len(target)] == target for chain in other.changes.changed):
            return True
    if not by_calls:
        return False
    writers = source.syntax.writers.get(path[0], set())
    ways = {(*source.chain, writer) for writer in writers}
    return any(not ways.isdisjoint(other.changes.called) for other in _mentioning(source, writers))


def is_replaced_elsewhere(source: Source, path: Sequence[str]) -> bool:
    """Whether another file assigns to this very name, as a patch does."""
    target = (*source.chain, *path)
    others = (other for other in _mentioning(source, path[:1]) if other.may_assign(path[-1]))
    return any(target in other.changes.assigned for other in others)


def has_fields_assigned_elsewhere(source: Source, fields: Collection[str]) -> bool:
    """Whether a file that uses the module assigns an attribute or key of these names, on whatever object."""
    return any(not other.changes.stored_fields.isdisjoint(fields) for other in _mentioning(source, fields))


def is_filled_by_imports(source: Source, name: str) -> bool:
    """Whether other modules change a global as they are imported, as they do in a worker too."""
    ways = {name, *source.syntax.writers.get(name, ())}
    chains = {(*source.chain, way) for way in ways}
    modules = (other for other in _mentioning(source, ways) if other.name != "__main__")
    length = len(source.chain) + 1
    return any(chain[:length] in chains for other in modules for chain, _ in other.syntax.reaching_out)


def may_precede_imports(place: Place) -> bool:
    """Whether the script may have changed a variable before it imported some other module of the user's."""
    syntax, module = catalog.script().syntax, tuple(place[0].split("."))
    lines = [each.lineno for chain, each in syntax.reaching_out if chain[: len(module)] == module]
    first_change = min(lines, default=sys.maxsize)
    for node in syntax.nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        # An import inside a function may run at any time.
        if node.lineno > first_change or node not in syntax.tree.body:
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            if any(is_users(name) and name != place[0] for name in names):
                return True
    return False


def is_changed_indirectly(source: Source, name: str) -> bool:
    """Whether the application changes a global's object through an alias, a helper or a method of its own."""
    return _is_changed(source, name, ())


def are_results_changed(source: Source, function: str) -> bool:
    """Whether the application changes what a function returns, as in `get_settings().dt = 0.5`."""
    return _is_changed(source, function, (RESULT,))


def _is_changed(source: Source, name: str, steps: Chain) -> bool:
    """Whether the application changes the object to which some steps lead from a global."""
    wanted = attributes_of(sys.modules.get(source.name)).get(name, Absent)
    if wanted is Absent:
        return False

    def is_part(file: Source, chain: Chain) -> bool:
        if name not in chain:
            return False
        end = chain.index(name) + 1
        within = chain[end + len(steps) :]
        # What a method returns, such as a copy, is not a part of its object.
        is_within = chain[end : end + len(steps)] == steps and RESULT not in within
        return is_within and _leads_to(file, chain[:end], wanted)

    # The object's methods are in the file of its class, which is often not the file that makes it.
    classes = [each.__module__ for each in type(wanted).__mro__ if is_users(each.__module__)]
    homes = [source, *filter(None, map(catalog.source, classes))]
    for file, scope in _run_by_the_application(source, name):
        if any(is_part(file, chain) for chain in scope.changed):
            return True
        for passed in scope.passed:
            if is_part(file, passed.argument) and _changes_its_argument(file, passed, homes, _DEEPEST_CALL):
                return True
    return False


def _run_by_the_application(source: Source, name: str) -> Iterator[tuple[Source, Scope]]:
    """Yield the script's code, and the functions that it calls in the modules that mention a global.

    What modules do as they are imported is left out, since a worker's import does the same.
    """
    script = catalog.script()
    if script.mentions([name]):
        yield from ((script, scope) for scope in script.changes.scopes)
    calls = {callee for scope in script.changes.scopes for callee in scope.calls}
    for file in (source, *_mentioning(source, [name])):
        if file is not script and file.may_define(calls):
            yield from ((file, scope) for scope in file.changes.run_by(calls) if scope.name != TOP_LEVEL)


def _leads_to(file: Source, chain: Chain, wanted: object) -> bool:
    """Whether a name in a file is the object. Identity sees through `import *` and a package's exports."""
    return any(loaded(each) is wanted for each in [(*file.chain, *chain), *file.syntax.resolve(chain)])


def _changes_its_argument(file: Source, passed: Passed, homes: list[Source], depth: int) -> bool:
    """Whether a function of the user's changes what is passed to it, or hands it to another that does."""
    if passed.slot == "self":
        files = [file, *homes]
    else:
        imported = (catalog.split(chain) for chain in file.syntax.resolve(passed.callee))
        files = [file, *(found[0] for found in imported if found)]
    for home in dict.fromkeys(files):
        for scope in home.changes.functions_named(passed.callee[-1]):
            parameter = _parameter(scope, passed.slot)
            # An object that only fills its own cache is unchanged.
            changed = [chain for chain in scope.changed if chain[0] == parameter and RESULT not in chain]
            if any(chain[-1] not in home.syntax.caches for chain in changed):
                return True
            onward = [each for each in scope.passed if each.argument[0] == parameter] if depth else []
            onward = [each for each in onward if RESULT not in each.argument]
            if any(_changes_its_argument(home, each, homes, depth - 1) for each in onward):
                return True
    return False


def _parameter(function: Scope, slot: int | str) -> str | None:
    if isinstance(slot, str):
        return slot if slot in function.parameters else None
    positional = [name for name in function.parameters if name not in ("self", "cls")]
    return positional[slot] if slot < len(positional) else None


def loaded(chain: Chain) -> object:
    """Return what a full name stands for in the application, or `Absent`. Nothing is imported or run."""
    found: object = sys.modules.get(chain[0], Absent)
    for length, name in enumerate(chain[1:], 2):
        submodule = sys.modules.get(".".join(chain[:length]), Absent)
        if isinstance(submodule, ModuleType) and length < len(chain) and chain[length] in vars(submodule):
            found = submodule  # its package may have put one of its functions in its place
        else:
            found = attributes_of(found).get(name, submodule)
    return found


def _mentioning(source: Source, words: Collection[str]) -> Iterator[Source]:
    """Yield the other files that may use a module and have one of these words."""
    for other in (catalog.script(), *catalog.users_of(source)):
        if other is not source and other.mentions(words):
            yield other

"""Following names through the source of modules, whether or not the application has imported them.

A task may import a module that the application never does, and importing it here would run its code. Going by
the source also makes a fingerprint the same whether or not the module happens to be loaded.
"""

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from callsheet._pickling.bytecode import Chain, Uses
from callsheet._pickling.places import Place
from callsheet._usercode.catalog import LONGEST_NAME, Source, catalog
from callsheet._usercode.discovery import ANY_MODULE

AT_IMPORT = "(what it does as it is imported)"


@dataclass
class Followed:
    statements: dict[Place, list[tuple[Source, ast.stmt]]] = field(default_factory=dict)
    """For each global that was reached, the statements that make it."""
    imports: dict[Place, list[Chain]] = field(default_factory=dict)
    """For each that an `import` binds, what it stands for."""
    sources: dict[str, Source] = field(default_factory=dict)
    beyond: dict[Chain, None] = field(default_factory=dict)
    """The names that lead into libraries, or into modules that were not to be entered."""
    uses: list[Uses] = field(default_factory=list)


def follow(chains: Iterable[Chain], enters: Callable[[Source], bool] = lambda _: True) -> Followed:
    found = Followed()
    work, seen = list(chains), set[Chain]()

    def add(place: Place, home: Source, statement: ast.stmt) -> None:
        if (home, statement) not in (listed := found.statements.setdefault(place, [])):
            listed.append((home, statement))
            found.uses.append(home.syntax.uses(statement))
            work.extend(chains_in(home, statement))

    while work:
        while work:
            if (chain := work.pop()) in seen or not 0 < len(chain) <= LONGEST_NAME:
                continue
            seen.add(chain)
            located = catalog.split(chain)
            if located is None or not enters(located[0]):
                found.beyond[chain] = None
                continue
            source, rest = located
            if source.name not in found.sources:
                found.sources[source.name] = source
                work += _also_imported(source)
                for statement in source.syntax.effects:
                    add((source.name, AT_IMPORT), source, statement)
            module, syntax = tuple(source.name.split(".")), source.syntax
            if not rest:
                work += [(*module, name) for name in (*syntax.statements, *syntax.imports)]
                continue
            name = rest[0]
            for statement in syntax.statements.get(name, ()):
                add((source.name, name), source, statement)
            if name in syntax.imports:
                found.imports[source.name, name] = syntax.imports[name]
                work += [(*target, *rest[1:]) for target in syntax.imports[name]]
            if name not in syntax.statements and name not in syntax.imports and not name.startswith("__"):
                work += [(*target, *rest) for target in source.star_imports_with(name)]
                work.append((*module, "__getattr__"))
        for place, home, statement in list(_registrations(found)):
            add(place, home, statement)
    return found


def chains_in(source: Source, node: ast.stmt | ast.expr) -> Iterator[Chain]:
    """Yield the full names that a piece of a module's source uses."""
    module, uses = tuple(source.name.split(".")), source.syntax.uses(node)
    yield from ((*module, *chain) for chain in uses.globals)
    yield from map(source.syntax.absolute, uses.imports)
    if uses.looks_up_by_name:
        yield module
    if uses.imports_by_name:
        yield ANY_MODULE


def _also_imported(source: Source) -> Iterator[Chain]:
    """What importing a loaded module did to others can be seen in them. For any other, it must be read."""
    if source.spec is None:
        *packages, _ = source.name.split(".")
        for chain in (*source.syntax.imported, tuple(packages)):
            if (located := catalog.split(chain)) and located[0].spec is None:
                yield (*located[0].name.split("."), "__name__")


def _registrations(found: Followed) -> Iterator[tuple[Place, Source, ast.stmt]]:
    """Yield the statements by which modules that are not loaded change what was reached in others."""
    for home in (each for each in found.sources.values() if each.spec is None):
        for chain, statement in home.syntax.reaching_out:
            if (located := catalog.split(chain)) and located[1]:
                target, (name, *_) = located
                written = [each for each, writers in target.syntax.writers.items() if name in writers]
                for place in ((target.name, each) for each in (name, *written)):
                    is_code = isinstance(
                        found.statements.get(place, [(0, 0)])[0][1], ast.FunctionDef | ast.ClassDef
                    )
                    if place in found.statements and not is_code:
                        yield place, home, statement

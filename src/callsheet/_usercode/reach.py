"""Every definition and variable of the user's modules that a task can get to.

The walk starts from the names that a task's pickle uses, follows what the application has loaded, and stops
at libraries. It errs on the side of reaching too much: a class counts whole, since a library may call any of
its methods, and so does a module that is used as a value. One walk serves both for what travels and for the
fingerprint, and is repeated only when its guard no longer holds.

The walk parses every file that it enters, which for a large package would hold `spawn` up for a minute. Past
`Settings.package_walk_bytes` it starts again, and takes all of that package for reached.
"""

import abc
import os
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import _lru_cache_wrapper, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from callsheet._model.settings import Settings
from callsheet._pickling.bytecode import Chain, Uses, uses_of
from callsheet._pickling.guards import Guard, guard_of
from callsheet._pickling.picklers import PROTOCOL, attributes_of, is_dispatcher
from callsheet._pickling.places import CELL, REGISTRY, Absent, Place, member
from callsheet._usercode import changers, statements
from callsheet._usercode.catalog import LONGEST_NAME, Source, catalog, stamp_of
from callsheet._usercode.contents import Contents
from callsheet._usercode.definitions import DESCRIPTORS, layers_of, steps_into
from callsheet._usercode.discovery import ANY_MODULE, is_filled, roots_of
from callsheet._usercode.edited import keep_contents
from callsheet._usercode.inventory import Inventory
from callsheet._usercode.origins import home_of, is_users
from callsheet._usercode.packages import Package, package_named
from callsheet._usercode.variables import (
    CHANGED_RESULT,
    Standing,
    Variable,
    defaults_without_caches,
    examine,
    is_cache,
    pickle_variables,
    starts_empty,
)

_PLAIN = (type(None), bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset)


class _TooLarge(Exception):
    """These packages must count whole, so the walk has to start again."""

    def __init__(self, packages: set[str]) -> None:
        self.packages = packages


def reach_of(roots: Collection[Chain], settings: Settings, whole: Collection[str] = ()) -> "Reach":
    """`whole` names the packages that are already known to be too large to walk from these roots."""
    while True:
        try:
            return Reach(sorted(roots), settings, frozenset(whole))
        except _TooLarge as error:
            whole = {*whole, *error.packages}


class Reach:
    def __init__(self, roots: Iterable[Chain], settings: Settings, whole: frozenset[str]) -> None:
        self.guard = Guard()
        self.variables: dict[Place, Variable] = {}
        self.globals: dict[Place, None] = {}
        """Every global of a loaded module that was reached, definitions included."""
        self.unloaded: list[Chain] = []
        """The names that lead into modules which the application has not imported."""
        self.sources: dict[str, Source] = {}
        self.edited_code: dict[Place, CodeType] = {}
        """The functions of modules whose text is no longer the one that was imported."""
        self.libraries: set[str] = set()
        self.imports_by_name = False
        self.whole_packages: dict[str, Package] = {}
        """Those that are too large to walk."""
        self.texts: dict[str, Package] = {}
        """The packages that count by all their text: those, and the ones that they import."""
        self.uses: list[Uses] = []
        self.caches: defaultdict[Place, list[Place]] = defaultdict(list)
        """The globals that may keep results in a worker, each with the caches in it that can be emptied."""
        self.leads_to: defaultdict[Place, set[Place]] = defaultdict(set)
        """Between globals."""
        self._settings = settings
        self._whole = whole
        self._contents = Contents()
        self._counted: set[Source] = set()
        self._bytes_walked = Counter[str]()
        self._work: list[tuple[Place, Chain]] = [((), root) for root in roots]
        with catalog.at_work():
            if self._work:
                self._catch_up()
                self._try_the_source()
                self._walk()
            if self.whole_packages:
                self._contents.note()
                self.guard.equal(self._contents.are_unchanged)
            self.edition = self.guard.attribute(catalog, "edition")

    def _catch_up(self) -> None:
        for source in catalog.refresh():
            try:
                if source.was_edited_after_import():
                    keep_contents(source, self._settings.module_state_bytes)
            finally:
                catalog.publish(source)

    def _try_the_source(self) -> None:
        """Following the source alone is far quicker than the walk, and mostly shows if that is too long."""
        if self._large_packages():
            statements.follow([chain for _, chain in self._work], self._enters)

    def _enters(self, source: Source) -> bool:
        """Whether to follow names within a file."""
        self._count(source)
        return source.chain[0] not in self._whole

    def _walk(self) -> None:
        followed: dict[Chain, list[Place]] = {}
        while self._work:
            while self._work:
                origin, chain = self._work.pop()
                if chain not in followed:
                    followed[chain] = self._follow(chain) if 0 < len(chain) <= LONGEST_NAME else []
                self.leads_to[origin].update(followed[chain])
            self._reconsider()

    def _go_on(self, place: Place, chains: Iterable[Chain]) -> None:
        origin = (package, "__name__") if (package := _package_of(place)) in self._whole else place[:2]
        self._work += [(origin, chain) for chain in chains]

    def _follow(self, chain: Chain) -> list[Place]:
        """Return the globals that a full name leads to at once."""
        if chain == ANY_MODULE:
            return self._follow_any_module()
        name, rest = chain[0], chain[1:]
        if name in self._whole:
            return [self._whole_package(name)]
        reached: list[Place] = []
        while True:
            if (source := catalog.source(name)) is None:
                self.libraries.add(name)
                return reached
            if source.spec is None:
                return [*reached, self._follow_unloaded((*name.split("."), *rest))]
            members = self._members(source)
            if not rest:
                self.guard.length(members)
                names = dict.fromkeys([*members, *source.syntax.statements])  # also those that were deleted
                return reached + [self._global(source, each) for each in names if not _is_dunder(each)]
            step, inner = rest[0], f"{name}.{rest[0]}"
            value = members.get(step, Absent)
            is_submodule = source.is_package and (value is Absent or value is sys.modules.get(inner))
            if not (is_submodule and catalog.source(inner)):
                if _is_dunder(step) and step not in ("__version__", "__getattr__"):
                    return reached
                reached.append(self._global(source, step))
                if isinstance(value, ModuleType):
                    self._go_on(reached[-1], [(*value.__name__.split("."), *rest[1:])])
                elif value is Absent and "__getattr__" in members:
                    reached.append(self._global(source, "__getattr__"))
                # A package may have put something of a module in the place of that module.
                if len(rest) < 2 or rest[1] not in attributes_of(sys.modules.get(inner)):
                    return reached
            name, rest = inner, rest[1:]

    def _follow_any_module(self) -> list[Place]:
        """Follow an import whose name is computed, which may lead into any module that is loaded."""
        self.imports_by_name = True
        return [place for chain in self._everything_loaded() for place in self._follow(chain)]

    def _everything_loaded(self) -> list[Chain]:
        self.guard.equal(catalog.count_loaded)
        if large := self._large_packages():
            raise _TooLarge(large)
        return [source.chain for source in catalog.loaded()]

    def _large_packages(self) -> set[str]:
        """Return the loaded packages that are too large to walk all of, and do not count whole yet."""
        sizes = Counter[str]()
        for source in catalog.loaded():
            sizes[source.chain[0]] += len(source.text or b"")
        return {
            name for name, size in sizes.items() if size > self._settings.package_walk_bytes
        } - self._whole

    def _count(self, source: Source) -> None:
        """Give the walk up if it has led into too much of one package."""
        package = source.chain[0]
        if package not in self._whole and source not in self._counted:
            self._counted.add(source)
            self._bytes_walked[package] += len(source.text or b"")
            if self._bytes_walked[package] > self._settings.package_walk_bytes:
                raise _TooLarge({package})

    def _whole_package(self, name: str) -> Place:
        """Take all of a package's code for reached, with all its state and all that it imports."""
        place = (name, "__name__")
        if name in self.whole_packages:
            return place
        package = self.whole_packages[name] = self._text_of(name)
        self.guard.item(sys.modules, name)
        self.uses.append(package.uses)
        for other in sorted(package.imported - {name}):
            if other in sys.stdlib_module_names or catalog.source(other) is None:
                self.libraries.add(other)
            else:
                self._imported_by_a_package(place, other)
        if package.uses.imports_by_name:
            self._go_on(place, self._everything_loaded())
        self._state_of(name)
        return place

    def _text_of(self, name: str) -> Package:
        if name not in self.texts:
            package = self.texts[name] = package_named(name)
            self.guard.equal(package.is_unedited)
        return self.texts[name]

    def _imported_by_a_package(self, place: Place, name: str) -> None:
        """There is no telling which part of it the package uses."""
        if name in self._whole:
            self._go_on(place, [(name,)])
        elif name not in sys.modules or self._text_of(name).size > self._settings.package_walk_bytes:
            raise _TooLarge({name})
        else:
            self.guard.equal(catalog.count_loaded)
            modules = [source.chain for source in catalog.loaded() if source.chain[0] == name]
            self._go_on(
                place, [*modules, *((other, "__name__") for other in sorted(self.texts[name].imported))]
            )

    def _state_of(self, name: str) -> None:
        """Examine the data of a package's modules, and those definitions that may have been changed."""
        sources = [source for source in catalog.loaded() if source.chain[0] == name]
        for source in sources:
            self.guard.length(members := self._members(source))
            if source.contents is not None:  # its text says nothing about it
                for each in [each for each in members if not _is_dunder(each)]:
                    self._global(source, each)
        self.guard.same(catalog.script)
        others = [each for each in (catalog.script(), *catalog.loaded()) if each.chain[0] not in self._whole]
        found = Inventory(self.texts[name], sources, others, self.guard)
        for variable in found.settled:
            self.variables[variable.place] = variable
            if variable.standing is Standing.AS_WRITTEN:
                self._guard_contents(variable)
        for source, place, owner, value in found.doubtful:
            if len(place) == 2 or value is Absent or not _is_made_by_a_library(source, place, owner, value):
                self._attribute(source, place, owner)
        for source, place, _, fn in found.with_doubtful_defaults:
            self._part(source, (*place, "__defaults__"), fn)
            self._part(source, (*place, "__kwdefaults__"), fn)
        for source, place, _, cached in found.named_caches:
            self._cached_results(source, place, cached)
        for place, made_at in found.imported.items():
            if made_at in self.variables:
                self.variables[place] = replace(self.variables[made_at], place=place, is_alias=True)
        # One entry stands for all of its caches, since any may depend on any of its state.
        package = (name, "__name__")
        self.caches[package] += found.caches
        for place in [place for place in self.caches if place != package and _package_of(place) == name]:
            self.caches[package] += self.caches.pop(place)
        self.leads_to[package].update(place[:2] for place in self.variables if _package_of(place) == name)

    def _members(self, source: Source) -> dict[str, Any]:
        members = attributes_of(sys.modules[source.name])
        if source.name not in self.sources:
            self._count(source)
            self.sources[source.name] = source
            self.guard.item(sys.modules, source.name)
            self.guard.item(members, "__spec__")  # which reloading replaces
        return members

    def _follow_unloaded(self, chain: Chain) -> Place:
        found = statements.follow([chain], lambda source: source.spec is None and self._enters(source))
        for source in found.sources.values():
            if source.name not in self.sources:
                self.sources[source.name] = source
                self.guard.item(sys.modules, source.name)
                self.guard.equal(stamp_of, source.path)  # a plain call would import what is there now
        self.unloaded.append(chain)
        self.uses += found.uses
        # A worker imports it once, and what it computes then may depend on what the application has set.
        place = (catalog.split(chain)[0].name, "__name__")  # type: ignore[index]
        self.caches.setdefault(place, [])
        self._go_on(place, found.beyond)
        return place

    def _global(self, source: Source, name: str) -> Place:
        place = (source.name, name)
        if place not in self.globals:
            self.globals[place] = None
            # The source shows what libraries keep out of sight, such as a dataclass's factories.
            for statement in source.syntax.statements.get(name, ()):
                self._go_on(place, statements.chains_in(source, statement))
            self._attribute(source, place, sys.modules[source.name])
        return place

    def _attribute(self, source: Source, place: Place, owner: Any) -> None:
        """Look at a member of a module or a class."""
        value = member(owner, place[-1])
        if self._is_cache(source, place, value):
            return
        self.guard.item(vars(owner), place[-1])
        if isinstance(value, type):
            if (value.__module__, value.__qualname__) == (source.name, ".".join(place[1:])):
                self._class(source, place, value)
                return
        elif layers := layers_of(source, place, value):
            self._layer(source, place, value, layers)
            return
        self._variable(source, place, value)

    def _class(self, source: Source, place: Place, cls: type) -> None:
        related = (*cls.__bases__, type(cls))
        self._go_on(place, [_full_name(each) for each in related if each.__module__ != "__main__"])
        self.guard.length(vars(cls))
        if source.text and b"__subclasses__" in source.text:
            subclasses = self.guard.equal(type.__subclasses__, cls)
            self._go_on(place, [_full_name(each) for each in subclasses if each.__module__ != "__main__"])
        for name, value in list(vars(cls).items()):
            if _is_made_by_a_library(source, (*place, name), cls, value):
                if name == "__init__" and isinstance(value, FunctionType):  # a dataclass's defaults are here
                    self._part(source, (*place, name, "__defaults__"), value)
            else:
                self._attribute(source, (*place, name), cls)
        # Its instances may have tables of their own.
        if any(cache.is_table for cache in source.syntax.caches.values()):
            self.caches.setdefault(place[:2], [])

    def _layer(self, source: Source, place: Place, layer: Any, layers: set[int]) -> None:
        """Look at a function that the source defines, or at one of the wrappers around it."""
        layers = layers - {id(layer)}
        steps = steps_into(layer)
        if isinstance(layer, FunctionType):
            maker = home_of(layer) or ""
            if is_users(maker):
                self.uses.append(uses_of(code := self.guard.attribute(layer, "__code__")))
                self._go_on(place, roots_of(layer, maker))
                self.guard.length(vars(layer))
                steps += ["__defaults__", "__kwdefaults__"]
                if (its_source := catalog.source(maker)) and its_source.contents is not None:
                    self.edited_code[place] = code
            elif "cache" in maker or "memo" in maker:
                self.caches.setdefault(place[:2], [])
        else:
            maker = type(layer).__module__
            self._go_on(place, [_full_name(type(layer))])
            if not is_users(maker) and type(layer) not in DESCRIPTORS:
                # Such as `functools.cache`, or a compiler that freezes globals.
                self.caches[place[:2]] += [place] * hasattr(layer, "cache_clear")
                if type(layer) is _lru_cache_wrapper and len(place) == 2:
                    self._cached_results(source, place, layer)
        for step in steps:
            if id(inner := member(layer, step)) in layers:
                self._guard_step(layer, step)
                self._layer(source, (*place, step), inner, layers)
                layers = layers - {id(inner)}
            elif is_users(maker) and not _is_in_place(inner, layer):
                self._part(catalog.source(maker) or source, (*place, step), layer, source)
        if is_dispatcher(layer):
            self.guard.length(layer.registry)
            self._variable(source, (*place, REGISTRY), dict(layer.registry))

    def _cached_results(self, source: Source, place: Place, cached: Any) -> None:
        """After `get_settings().dt = 0.5`, the cache is state. Nothing can read it, or fill a worker's."""
        if changers.are_results_changed(source, place[1]) and self.guard.equal(is_filled, cached):
            self.variables[place] = Variable(place, None, Standing.UNSENDABLE, trouble=CHANGED_RESULT)

    def _part(self, maker: Source, place: Place, owner: Any, source: Source | None = None) -> None:
        """Look at a default, a closure's variable or an attribute of a function that `maker`'s code made."""
        step = place[-1]
        value = member(owner, step)
        if self._is_cache(maker, place, value):
            return
        self._guard_step(owner, step)
        if step.endswith("defaults__") and isinstance(owner, FunctionType):
            positional, named, has_cache = defaults_without_caches(maker, owner)
            value = positional if step == "__defaults__" else named
            if has_cache:
                self.caches.setdefault(place[:2], [])
        if value is not None or not step.endswith("defaults__"):
            self._variable(source or maker, place, value)

    def _guard_step(self, owner: Any, step: str) -> None:
        if step.startswith(CELL):
            self.guard.same(member, owner, step)
        else:
            self.guard.attribute(owner, step)

    def _is_cache(self, source: Source, place: Place, value: object) -> bool:
        if found := is_cache(source, place, value):
            self.variables[place] = Variable(place, None, Standing.CACHE)
            self.caches[place[:2]] += [place] * starts_empty(source, place)
        return found

    def _variable(self, source: Source, place: Place, value: object, changed: bool = False) -> None:
        variable = self.variables[place] = examine(source, place, value, self._settings, changed)
        self._go_on(place, variable.findings.roots)
        self.uses += [uses_of(fn.__code__) for fn in variable.findings.functions]
        if len(place) == 2:
            targets = source.syntax.imports.get(place[1], ()) if variable.is_alias else ()
            self._go_on(place, targets)
        if variable.travels:
            for name in variable.origin.environment:
                self.guard.equal(os.environ.get, name)
        if variable.travels or (variable.standing is Standing.AS_WRITTEN and isinstance(value, _PLAIN)):
            self._guard_contents(variable)

    def _guard_contents(self, variable: Variable) -> None:
        if _package_of(variable.place) in self._whole and self._contents.add(variable.value):
            return
        if (unchanging := guard_of(variable.value)) is not None:
            self.guard.include(unchanging)
            return
        if not (variable.findings.functions or variable.findings.classes):
            # Ten times as quick, but it would put the script's code down as a name.
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                self.guard.equal(pickle.dumps, variable.value, PROTOCOL)
                return
        self.guard.equal(partial(_pickled, variable, self._settings.module_state_bytes))

    def _reconsider(self) -> None:
        """A variable that is not compared may have been made from one that was changed, such as a seed."""
        changed = [each for each in self.variables.values() if each.standing is Standing.CHANGED]
        for variable in list(self.variables.values()):
            is_drawn = variable.standing is Standing.OWN and variable.origin.is_random
            is_drawn = is_drawn and not variable.origin.of_the_process
            if not (variable.trouble or is_drawn) or variable.standing is Standing.UNSENDABLE:
                continue
            source = self.sources[variable.place[0]]
            causes = [each for each in changed if each.place[:2] in variable.origin.inputs]
            if (source.contents is not None and variable.standing is Standing.LARGE) or any(
                each.value is variable.value
                or (each.place[0] != source.name and changers.may_precede_imports(each.place))
                for each in causes
            ):
                self._variable(source, variable.place, variable.value, changed=True)


def _pickled(variable: Variable, limit: int) -> bytes:
    return pickle_variables([variable], limit)[0]


def _package_of(place: Place) -> str:
    return place[0].partition(".")[0]


def _full_name(cls: type) -> Chain:
    return *cls.__module__.split("."), *cls.__qualname__.split(".")


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_in_place(inner: object, layer: object) -> bool:
    """Whether it is a wrapper's second way to the function that it wraps, or to itself."""
    return inner is layer or inner is attributes_of(layer).get("__wrapped__", Absent)


def _is_made_by_a_library(source: Source, place: Place, cls: type, value: Any) -> bool:
    """Whether a class's attribute is machinery, which the worker's own import makes as well."""
    name, inner = place[-1], getattr(value, "__func__", value) if type(value) in DESCRIPTORS else value
    if isinstance(inner, FunctionType):
        inner = attributes_of(inner).get("__wrapped__", inner)
        if not isinstance(inner, FunctionType) or source.syntax.defining(place[1:]):
            return False
        # Generated code has no file, and its globals may be anybody's.
        home = home_of(inner)
        generated = (
            inner.__code__.co_filename == "<string>" and inner.__globals__.get("__name__") != "__main__"
        )
        machinery = (
            generated or inner.__code__.co_filename.startswith("<attrs") or bool(home and not is_users(home))
        )
    elif type(value) in DESCRIPTORS or isinstance(value, type):
        return _is_dunder(name)
    else:
        ordinary = type(cls) in (type, abc.ABCMeta) or is_users(type(cls).__module__)
        is_descriptor = hasattr(type(value), "__get__") and not callable(value)
        machinery = (
            (name.startswith("_") and name.endswith("_"))
            or name.startswith("_abc_")
            or (is_descriptor and not is_users(type(value).__module__))
            or not (ordinary or type(value) in _PLAIN or callable(value))
        )
        if _is_dunder(name):
            return True
    return machinery and not changers.is_replaced_elsewhere(source, place[1:])

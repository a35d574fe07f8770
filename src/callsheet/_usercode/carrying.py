"""Packing the variables that a reach has found to travel.

Each is pickled by itself, so that a worker can keep its own where the two are equal. Variables that hold the
same object are pickled together, or they would arrive with a copy each. The result serves every task with the
same roots until the reach's guard fails.
"""

import hashlib
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from callsheet._model.settings import Settings
from callsheet._pickling.bytecode import Chain
from callsheet._pickling.picklers import PROTOCOL
from callsheet._pickling.places import Place
from callsheet._pickling.state import Cache, Carried, ModuleState
from callsheet._usercode.catalog import catalog
from callsheet._usercode.discovery import Findings, has_identity
from callsheet._usercode.literals import is_literally
from callsheet._usercode.reach import Reach, reach_of
from callsheet._usercode.variables import Standing, Variable, pickle_variables

_KEPT = 128


class CarriedState:
    """The state of the user's modules, ready for any number of tasks."""

    def __init__(self, reach: Reach, for_initializer: bool = False) -> None:
        self.reach = reach
        self._written = [
            each
            for each in reach.variables.values()
            if each.standing is Standing.AS_WRITTEN and type(each.value) in (list, dict, set)
        ]
        self.groups = _sharing_objects(_in_order(reach))
        """The variables that travel. Those of one group hold the same objects."""
        self.unsendable = [each for each in reach.variables.values() if each.standing is Standing.UNSENDABLE]
        self.reseeded = {name for uses in reach.uses for name in uses.reseeded}
        self.classes = [cls for group in self.groups for each in group for cls in each.findings.classes]
        carried = tuple(map(_packed, self.groups))
        generators = tuple(
            place
            for place, variable in reach.variables.items()
            if variable.findings.generators and not variable.is_alias and self._may_repeat(variable)
        )
        # What does not travel may be computed from what does, and must be so before that is changed.
        staying = [
            each for each in reach.variables.values() if each.standing in (Standing.OWN, Standing.LARGE)
        ]
        modules = {each.place[0] for each in staying if carried} | {each.places[0][0] for each in carried}
        in_order = tuple(name for name in list(sys.modules) if name in modules) if modules else ()
        if for_initializer:  # so that the worker can see which of them it sets
            carried += tuple(_as_written(reach))
        self.state = ModuleState(in_order, carried, tuple(_stamps(reach, carried)), generators)
        self.pickled = _pickled(self.state)
        self.holds_objects = bool(self._written) or any(
            has_identity(obj)
            for group in self.groups
            for each in group
            for _, obj in each.findings.seen.values()
        )

    def with_more(self, others: Sequence["CarriedState"]) -> bytes:
        """Return the pickled state with what others add to it."""
        modules, carried, caches, generators = self.state
        for more in (each.state for each in others):
            known = {place for each in carried for place in each.places} | self.reach.variables.keys()
            modules += more.modules
            carried += tuple(each for each in more.carried if known.isdisjoint(each.places))
            caches += tuple(
                each for each in more.caches if all(each.place != other.place for other in caches)
            )
            generators += tuple(each for each in more.generators if each not in generators)
        return _pickled(ModuleState(modules, carried, caches, generators))

    def sharing_with(self, findings: Findings) -> list[Variable]:
        """Return the variables that hold an object which is also in another pickle."""
        groups = [
            g for g in self.groups if any(findings.shares_objects_with(each.findings.seen) for each in g)
        ]
        # One that is as its source says was not pickled, but a script may have imported it by name.
        held = [
            each for each in self._written if any(id(part) in findings.seen for part in _within(each.value))
        ]
        return [each for group in groups for each in group] + held

    def _may_repeat(self, variable: Variable) -> bool:
        names = (
            variable.findings.name_for(each, [(variable.place[-1], variable.value)])
            for each in variable.findings.generators
        )
        return any((name or "").rpartition(".")[2] not in self.reseeded for name in names)


class CarriedStateCache:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[frozenset[Chain], CarriedState] = {}

    def get(self, roots: Collection[Chain]) -> CarriedState:
        """Return the same object again for as long as all that the roots lead to is unchanged."""
        carried = self._known.get(key := frozenset(roots))
        if carried is None or not carried.reach.guard.holds():
            if len(self._known) >= _KEPT:
                self._known.clear()
            is_same_code = carried is not None and carried.reach.edition is catalog.edition
            whole = carried.reach.whole_packages if carried and is_same_code else ()
            carried = self._known[key] = CarriedState(reach_of(roots, self._settings, whole))
        return carried


def _pickled(state: ModuleState) -> bytes:
    return pickle.dumps(state, PROTOCOL) if any(state) else b""


def _as_written(reach: Reach) -> Iterator[Carried]:
    for variable in reach.variables.values():
        if variable.standing is Standing.AS_WRITTEN and is_literally(variable.value, variable.value):
            yield Carried((variable.place,), pickle.dumps((variable.value,), PROTOCOL), False)


def _within(container: object) -> Iterator[object]:
    if isinstance(container, list | dict | set):
        yield container
    if isinstance(container, list | tuple | dict):
        for each in container.values() if isinstance(container, dict) else container:
            yield from _within(each)


def _in_order(reach: Reach) -> list[Variable]:
    """A pickle may name a function that the application has replaced, which must be in its place by then."""
    travelling = [each for each in reach.variables.values() if each.travels]
    by_name = {(*each.place[0].split("."), *each.place[1:]): each for each in travelling}
    ordered: dict[Place, Variable] = {}
    entered: set[Place] = set()

    def enter(variable: Variable) -> None:
        if variable.place not in entered:
            entered.add(variable.place)
            for root in variable.findings.roots.keys() & by_name.keys():
                enter(by_name[root])
            ordered[variable.place] = variable

    for variable in sorted(travelling, key=lambda each: each.place):
        enter(variable)
    return list(ordered.values())


def _sharing_objects(variables: list[Variable]) -> list[list[Variable]]:
    groups: dict[int, list[Variable]] = {}
    holders: defaultdict[int, set[int]] = defaultdict(set)
    moved_to: dict[int, int] = {}
    for number, variable in enumerate(variables):
        findings, earlier = variable.findings, set[int]()
        for key, (_, obj) in findings.seen.items():
            if key not in findings.by_name and has_identity(obj):
                earlier |= holders[key]
                holders[key] = {number}
        groups[number] = []
        for other in sorted(earlier):
            while other in moved_to:
                other = moved_to[other]
            if other != number:
                groups[number] += groups.pop(other)
                moved_to[other] = number
        groups[number].append(variable)
    return list(groups.values())


def _packed(group: list[Variable]) -> Carried:
    names = sorted({name for each in group for name in each.origin.environment})
    return Carried(
        tuple(each.place for each in group),
        group[0].pickled if len(group) == 1 else pickle_variables(group, sys.maxsize)[0],
        any(each.standing is Standing.CHANGED for each in group),
        tuple((name, os.environ.get(name)) for name in names),
        tuple(each.own_fields for each in group) if any(each.own_fields for each in group) else (),
    )


def _stamps(reach: Reach, carried: tuple[Carried, ...]) -> Iterator[Cache]:
    positions: defaultdict[Place, list[int]] = defaultdict(list)
    for position, each in enumerate(carried):
        for place in each.places:
            positions[place[:2]].append(position)
    # Each pickle is digested once, since in a large package most caches depend on most of them.
    digests = [hashlib.blake2b(repr(each[:2]).encode()).digest() for each in carried] if reach.caches else []
    for cache in sorted(reach.caches):
        # A table is filled by the functions that name it.
        is_table = (variable := reach.variables.get(cache)) and variable.standing is Standing.CACHE
        behind = {
            cache,
            *(user for user, used in reach.leads_to.items() if is_table and user and cache in used),
        }
        work = list(behind)
        while work:
            new = reach.leads_to.get(work.pop(), set()) - behind
            behind |= new
            work += new
        inputs = sorted({at for place in behind & positions.keys() for at in positions[place]})
        stamp = hashlib.blake2b(b"".join(digests[at] for at in inputs), digest_size=8).digest()
        yield Cache(cache, stamp, tuple(carried[at].places[0] for at in inputs), tuple(reach.caches[cache]))

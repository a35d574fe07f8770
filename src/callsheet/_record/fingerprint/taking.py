"""Taking a task's fingerprint: first of its function, then with its arguments, and last with its inputs.

The function's part is the slow one and is shared by all the tasks of a sweep, so it is kept for as long as
its guard holds. Digests are kept by name, so that a record can later say which helper or variable changed.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from callsheet._model.options import NO_OPTIONS, Options
from callsheet._model.requests import make
from callsheet._model.tasks import function_name
from callsheet._pickling.guards import Guard, guard_of
from callsheet._pickling.modes import current_modes
from callsheet._record.fingerprint.digests import of_options, of_text, repr_says_all
from callsheet._record.fingerprint.modules import Parts, parts_of
from callsheet._record.fingerprint.process import read_from_the_process
from callsheet._record.fingerprint.values import AS_WRITTEN, Describer
from callsheet._usercode.carrying import CarriedStateCache
from callsheet._usercode.catalog import catalog

_CODE_DIGITS = 12  # short enough to type, since it can be given as a `version`
_KEPT = 128


class Table:
    """Digests by name. A record keeps each table once, under the digest of all of it."""

    def __init__(self, entries: dict[str, str]) -> None:
        self.entries = entries

    @cached_property
    def text(self) -> str:
        return json.dumps(self.entries, sort_keys=True)

    @cached_property
    def digest(self) -> str:
        return of_text(self.text) if self.entries else ""

    def with_more(self, more: dict[str, str]) -> "Table":
        if more.items() <= self.entries.items():
            return self
        both = {
            name: of_text(self.entries[name] + each)
            for name, each in more.items()
            if self.entries.get(name, each) != each
        }
        return Table(self.entries | more | both)


NO_TABLE = Table({})


class Fingerprint(NamedTuple):
    """In parts, so that a task can say which of them changed."""

    version: str | None
    code: Table
    variables: Table
    libraries: Table
    """Their versions, which are only mentioned."""
    arguments: str
    options: str
    inputs: str = ""

    @property
    def code_digest(self) -> str:
        return self.version or self.code.digest[:_CODE_DIGITS]

    def with_more(self, parts: Parts) -> "Fingerprint":
        return self._replace(
            code=self.code.with_more(parts.code),
            variables=self.variables.with_more(parts.variables),
            libraries=self.libraries.with_more(parts.libraries),
        )


class Described(NamedTuple):
    """A value's digest, and the code that it leads to."""

    digest: str
    parts: Parts | None = None
    imports_by_name: bool = False


class Fingerprinter:
    def __init__(self, states: CarriedStateCache) -> None:
        self._states = states
        self._initializer: Fingerprint | None = None
        self._functions: dict[int, tuple[Guard, object, Described, Fingerprint]] = {}

    def of_command(self, parts: tuple[Any, ...], version: str | None, options: Options) -> Fingerprint:
        return Fingerprint(
            version, NO_TABLE, NO_TABLE, NO_TABLE, self.of_value(parts).digest, of_options(options)
        )

    def of_function(self, fn: object, version: str | None, options: Options) -> tuple[Fingerprint, bool]:
        """Also return whether it imports modules whose names cannot be known."""
        modes = current_modes()
        kept = self._functions.get(id(fn))
        if kept is None or not kept[0].holds():
            guard, describer = guard_of(fn), Describer()
            with catalog.lock:
                described = self._described(describer, describer.callable(fn, function_name(fn)), guard)
            parts = described.parts or Parts()
            variables = parts.variables | modes.numeric | {"python -O": str(sys.flags.optimize or AS_WRITTEN)}
            tables = Table(parts.code), Table(variables), Table(parts.libraries)
            kept = guard or Guard(), fn, described, Fingerprint(None, *tables, described.digest, "")
            if guard is not None:
                guard.equal(lambda: current_modes().numeric)
                if len(self._functions) >= _KEPT:
                    self._functions.clear()
                self._functions[id(fn)] = kept
        return kept[3]._replace(version=version, options=of_options(options)), kept[2].imports_by_name

    def with_initializer(self, taken: Fingerprint, initializer: object) -> Fingerprint:
        """What it sets up is what tasks read. It is described once, as it is pickled once."""
        if self._initializer is None:
            self._initializer = self.of_function(initializer, None, NO_OPTIONS)[0]
        own = self._initializer
        variables = own.variables.entries | {"the initializer's arguments": own.arguments}
        return taken.with_more(Parts(own.code.entries, variables, own.libraries.entries))

    def with_arguments(
        self,
        taken: Fingerprint,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        handles: Sequence[object],
    ) -> Fingerprint:
        value, parts = (args, tuple(kwargs.items()) if kwargs else ()), None
        if not kwargs and repr_says_all(args, depth=3):  # as `of_value` would find, with less ado
            digest = of_text(repr(value))
        else:
            digest, parts, _ = self.of_value(value, handles)
        version, code, variables, libraries, bound, options, inputs = taken
        taken = make(
            Fingerprint, (version, code, variables, libraries, of_text(f"{bound} {digest}"), options, inputs)
        )
        return taken if parts is None else taken.with_more(parts)

    def of_value(self, value: object, handles: Sequence[object] = ()) -> Described:
        if repr_says_all(value):
            return Described(of_text(repr(value)))
        describer = Describer({handle: position for position, handle in enumerate(handles)})
        with catalog.lock:
            return self._described(describer, describer.argument(value))

    def _described(self, describer: Describer, digest: str, guard: Guard | None = None) -> Described:
        if not (describer.code or describer.roots):
            return Described(digest)
        reach = self._states.get(describer.roots).reach
        if guard is not None:
            guard.include(reach.guard)
        in_modules = parts_of(reach, describer.reads_docstrings)
        code = Table(in_modules.code).with_more(describer.code)
        if describer.reads_docstrings or any(uses.reads_docstrings for uses in reach.uses):
            code = code.with_more(describer.docstrings)
        # A module's variable that the script has imported by name is described by both.
        own = {
            name: each
            for name, each in describer.variables.items()
            if each != AS_WRITTEN or name not in in_modules.variables
        }
        own |= read_from_the_process([*describer.uses, *reach.uses], guard or Guard())
        variables = Table(in_modules.variables).with_more(own)
        return Described(
            digest, Parts(code.entries, variables.entries, in_modules.libraries), reach.imports_by_name
        )

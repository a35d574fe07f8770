"""Fingerprinting the tasks of one run that have keys, and saying what that cannot see.

A fingerprint is taken in three steps, each as soon as its part is known: the code once for many calls, the
arguments at `spawn`, and the inputs when the dependencies are DONE. If a step fails, the task simply runs.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from callsheet._engine.engine import Engine
from callsheet._engine.memo import BriefMemo
from callsheet._model.options import Options
from callsheet._model.reference import TaskReference
from callsheet._model.tasks import Command
from callsheet._pickling.notices import Notices
from callsheet._record.entries import Entry, Subject
from callsheet._record.fingerprint import format1
from callsheet._record.fingerprint.digests import of_digests, of_options
from callsheet._record.fingerprint.taking import Described, Fingerprint, Fingerprinter
from callsheet._record.folder import storable
from callsheet._record.judging import identity_of, stored_form
from callsheet._record.resuming import Reason
from callsheet._usercode.carrying import CarriedStateCache
from callsheet.actors.dependencies import Dependencies
from callsheet.actors.result_cache import Call

logger = logging.getLogger("callsheet")


class Keys:
    def __init__(
        self,
        engine: Engine,
        carried: CarriedStateCache,
        notices: Notices,
        initializer: object,
        has_format_1_values: bool,
    ) -> None:
        self._fingerprinter = Fingerprinter(carried)
        self._notices = notices
        self._initializer = initializer
        self._also_in_format_1 = has_format_1_values
        self._inputs: BriefMemo[Described] = BriefMemo(engine)
        self._inputs_in_format_1: BriefMemo[str] = BriefMemo(engine)
        self._has_warned = False

    def with_code(self, subject: Subject, what: Any, options: Options) -> Subject:
        """Add the fingerprint of a function or a command, in the spawning thread."""
        version, name = storable(options.version or "") or None, options.key or subject.function
        try:
            if isinstance(what, Command):
                taken, imports_by_name = self._fingerprinter.of_command(what._parts, version, options), False
            else:
                taken, imports_by_name = self._fingerprinter.of_function(what, version, options)
                if self._initializer is not None:
                    taken = self._fingerprinter.with_initializer(taken, self._initializer)
        except Exception as error:
            self._cannot_hash(name, error)
            return subject
        if imports_by_name and version is None:
            self._notices.warn(
                "import by name",
                f"`{subject.function}` imports a module whose name is computed. An edit to that module will "
                "not make its tasks run again, unless the application has imported it too. Use an import "
                "statement, or give the tasks a `version` and change it after such an edit.",
            )
        old = _in_format_1(what, version, options) if self._also_in_format_1 else None
        return subject._replace(fingerprint=taken, format_1=old)

    def with_arguments(
        self, call: Call, inputs: Sequence[TaskReference]
    ) -> tuple[Fingerprint | None, format1.Fingerprint | None]:
        """Return a call's fingerprint in today's format and in the first, as far as they can be taken."""
        subject, key, args, kwargs = call
        if subject.fingerprint is None:
            return None, None
        try:
            taken = self._fingerprinter.with_arguments(subject.fingerprint, args, kwargs, inputs)
        except Exception as error:
            self._cannot_hash(key, error)
            return None, None
        if subject.format_1 is None:
            return taken, None
        return taken, _or_none(partial(format1.with_arguments, subject.format_1, args, kwargs, inputs))

    def with_inputs(self, entry: Entry, waits: Dependencies) -> Entry:
        """Finish the fingerprint of a task whose dependencies are DONE, on the engine's loop."""
        if (taken := entry.fingerprint) is None:
            return entry
        try:
            given = [
                self._inputs.get((each,), partial(self._fingerprinter.of_value, each))
                for each in waits.values
            ]
        except Exception as error:
            self._cannot_hash(entry.key, error)
            return entry._replace(fingerprint=None)
        for each in given:
            taken = taken if each.parts is None else taken.with_more(each.parts)
        # What is waited for with `after` passes its results in files, so it counts for how it made them.
        # The writer of a declared input does not: the file counts, whether or not the task had to wait.
        entries = [
            each.cache_entry for each in waits.upstream[waits.inputs : len(waits.upstream) - waits.by_files]
        ]
        before = [each for each in entries if each is not None and each.fingerprint]
        made = sorted(
            each.identity or identity_of(each.key, stored_form(each.fingerprint)) for each in before
        )
        taken = taken._replace(inputs=of_digests([*(each.digest for each in given), *made]))
        old = entry.format_1 and _or_none(
            partial(self._with_inputs_in_format_1, entry.format_1, waits, before)
        )
        return entry._replace(fingerprint=taken, format_1=old)

    def _with_inputs_in_format_1(
        self, taken: format1.Fingerprint, waits: Dependencies, before: list[Entry]
    ) -> format1.Fingerprint:
        digests = [
            self._inputs_in_format_1.get((each,), partial(format1.digest, each)) for each in waits.values
        ]
        digests += sorted(of_digests([each.key or "", *each.format_1]) for each in before if each.format_1)
        # That format could not see this kind of change in them.
        digests += [
            each.reason for each in before if each.reason in (Reason.CODE, Reason.VARIABLES, Reason.FILES)
        ]
        return taken._replace(inputs=of_digests(digests))

    def _cannot_hash(self, name: object, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning('"%s" cannot be fingerprinted, so it will never be reused (%r).', name, error)


def _in_format_1(what: Any, version: str | None, options: Options) -> format1.Fingerprint | None:
    def take() -> format1.Fingerprint:
        code, bound = ((), what._parts) if isinstance(what, Command) else format1.take_apart(what)
        of_code = version or (format1.of_code(code) if code else "")
        return format1.Fingerprint(of_code, format1.digest(bound), of_options(options))

    return _or_none(take)


def _or_none(take: Callable[[], format1.Fingerprint]) -> format1.Fingerprint | None:
    try:
        return take()
    except Exception:
        return None  # then that format stored no value for it either

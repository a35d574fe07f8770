"""Comparing a task with what a record has under its key.

The parts of the fingerprint are compared one by one, so that the answer has a reason that can be told to the
user. A row of format 1 has none of today's parts, and is compared by the fingerprint that wrote it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from callsheet._model.files import Seen
from callsheet._pickling.known_modes import MODES
from callsheet._record.fingerprint import format1
from callsheet._record.fingerprint.digests import of_digests
from callsheet._record.fingerprint.process import ENVIRONMENT
from callsheet._record.fingerprint.taking import Fingerprint
from callsheet._record.fingerprint.values import AS_WRITTEN
from callsheet._record.resuming import Reason
from callsheet._record.seen_files import input_digests
from callsheet._record.store import Earlier, Stored

_BY_STATE = {"FAILED": Reason.FAILED, "CANCELED": Reason.CANCELED}
_TableOf = Callable[[str], Mapping[str, str]]


class Judgement(NamedTuple):
    reason: Reason | None
    """None means that the stored value is good."""
    changed: tuple[str, ...] = ()
    """The functions and variables that are the reason."""
    libraries: tuple[str, ...] = ()
    """Those whose version is another than when a good value was computed."""
    by_format_1: bool = False


def stored_form(taken: Fingerprint) -> Stored:
    tables = taken.code.digest, taken.variables.digest, taken.libraries.digest
    return Stored(taken.code_digest, taken.arguments, taken.options, taken.inputs, *tables)


def identity_of(key: str, stored: Stored, seen: Sequence[Seen] = ()) -> str:
    """Return a digest of how a task's value was made, and from which files."""
    return of_digests([key, *stored[:4], stored.variables, *input_digests(seen)])


def judge(
    earlier: Earlier, now: Fingerprint, in_format_1: format1.Fingerprint | None, table: _TableOf
) -> Judgement:
    """`table` returns what the record has under a digest."""
    if earlier.state != "DONE":
        return Judgement(_BY_STATE.get(earlier.state, Reason.INTERRUPTED))
    if earlier.stored is not None:
        return _compare(earlier.stored, now, table, earlier.format_1)
    if earlier.format_1 is None:
        return Judgement(Reason.UNSTORED)
    if in_format_1 is None:
        return Judgement(Reason.UNHASHABLE)
    pairs = zip(in_format_1._fields, earlier.format_1, in_format_1, strict=True)
    return Judgement(next((Reason(part) for part, old, new in pairs if old != new), None), by_format_1=True)


def _compare(
    before: Stored, now: Fingerprint, table: _TableOf, in_format_1: tuple[str, ...] | None
) -> Judgement:
    # The first release offered its own digest of the code as a `version`.
    same_code = before.code == now.code_digest or (in_format_1 is not None and in_format_1[0] == now.version)
    variables = (
        [] if before.variables == now.variables.digest else _changed_variables(table(before.variables), now)
    )
    if not same_code:
        edited = _differences(table(before.code_table), now.code.entries)
        # A constant that the application now sets, or no longer does, moves between the two tables.
        if now.version is not None or not edited or not set(edited) <= set(variables):
            return Judgement(Reason.CODE, tuple(edited))
    if variables:
        return Judgement(Reason.VARIABLES, tuple(variables))
    for reason in (Reason.ARGUMENTS, Reason.OPTIONS, Reason.INPUTS):
        if getattr(before, reason) != getattr(now, reason):
            return Judgement(reason)
    if before.libraries == now.libraries.digest:
        return Judgement(None)
    then, present = table(before.libraries), now.libraries.entries
    other = [name for name in sorted(then.keys() & present.keys()) if then[name] != present[name]]
    return Judgement(None, libraries=tuple(f"{name} {then[name]} (now {present[name]})" for name in other))


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """What has come or gone is named only if nothing was edited, since it is usually an edit's effect."""
    edited = [name for name in old.keys() & new.keys() if old[name] != new[name]]
    return sorted(edited or old.keys() ^ new.keys())


def _changed_variables(old: Mapping[str, str], now: Fingerprint) -> list[str]:
    new = now.variables.entries
    # Under a `version` the code may have been edited to read other variables, which is no change in them.
    names = old.keys() & new.keys() if now.version else old.keys() | new.keys()
    # These are listed only when the application has set them, so one that has come or gone has changed.
    names |= {name for name in old.keys() ^ new.keys() if name in MODES or name.startswith(ENVIRONMENT)}
    return sorted(name for name in names if old.get(name, AS_WRITTEN) != new.get(name, AS_WRITTEN))

"""What is noted of a task's files before it starts, and what is concluded once it has ended well.

Declared inputs are hashed before the task, which may change them. A file that is only named is hashed
afterwards, and only if the task has left it alone: until then it may as well be an old output or a log.
"""

import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence

from callsheet._model.files import After, Before, Files, Role, Seen, Stamp, Use, is_pattern
from callsheet.backends.node.worker.files import listing
from callsheet.backends.node.worker.files.digests import Digests, seconds_to_settle


class AbsentInput(Exception):
    """Its text tells the user which."""


def look_before(files: Files) -> Before:
    found = {given: listing.matches(files, given) for given in files.inputs}
    if absent := [given for given, names in found.items() if not names]:
        raise AbsentInput(" ".join(f"Its input {_is_absent(files, given)}." for given in absent))
    inputs = []
    if files.record is not None:
        digests = Digests(files.record)
        for given, names in found.items():
            inputs.append(Seen(Role.INPUT, given, _versions(files, listing.contents(files, names), digests)))
    outputs: dict[str, Stamp] = {}
    for given in files.outputs:
        outputs |= _stamps_of_output(files, listing.matches(files, given))
    named = {name: listing.stamp_of(status) for name, _, status in listing.named(files)}
    if outputs:  # or this attempt could write one without changing its stamp
        time.sleep(max(map(seconds_to_settle, outputs.values())))
    return Before(tuple(inputs), outputs, named)


def look_after(files: Files, befores: Sequence[Before], allowance: int | None = None) -> After:
    """`befores` has what each rank saw. With none, every named file is taken for an input as it is now.

    A rank may start after another has written something, so a change since any of them counts.
    """
    outputs: dict[str, dict[str, Stamp]] = {}
    missing = []
    for given in files.outputs:
        names = listing.matches(files, given)
        # A pattern may also find other tasks' files.
        written = [name for name in names if _was_written(files, name, befores)]
        if written:
            outputs[given] = listing.contents(files, written)
        elif names:
            missing.append(f"did not write its output {given!r}: what is there is from before it started")
        else:
            missing.append(f"its output {_is_absent(files, given)}")
    if missing:
        return After(missing=f"It ended well, but {'; and '.join(missing)}.")
    if files.record is None:
        return After()
    digests = Digests(files.record, allowance)
    declared = {os.path.normpath(name) for each in outputs.values() for name in each}
    declared.update(os.path.normpath(files.name_of(given)) for given in outputs)
    return After(
        (
            *(befores[0].inputs if befores else ()),
            *(Seen(Role.OUTPUT, given, _versions(files, each, digests)) for given, each in outputs.items()),
            *_judge_named(files, befores, declared, digests),
        )
    )


def _judge_named(
    files: Files, befores: Sequence[Before], declared: set[str], digests: Digests
) -> Iterator[Seen]:
    removed = dict.fromkeys(name for before in befores for name in before.named)
    for name, use, status in listing.named(files):
        removed.pop(name, None)
        if os.path.normpath(name) in declared:
            continue
        stamp = listing.stamp_of(status)
        earlier = [before.named.get(name) for before in befores]
        read = Role.CODE if use is Use.CODE else Role.READ
        if stat.S_ISDIR(status.st_mode):
            yield Seen(Role.FOLDER, name, {})
        elif use is Use.WRITTEN or None in earlier:
            yield Seen(Role.MADE, name, {})
        elif all(each is not None and _same_contents(each, stamp) for each in earlier):
            yield Seen(read, name, {name: digests.version(files.path_of(name), stamp)})
        elif use in (Use.READ, Use.CODE):
            # Somebody edited it while the task ran. This version matches nothing, so the task runs again.
            yield Seen(read, name, {name: " "})
        else:
            yield Seen(Role.CHANGED, name, {})
    yield from (Seen(Role.REMOVED, name, {}) for name in removed)


def _same_contents(earlier: Stamp, now: Stamp) -> bool:
    """A new link to a file, or a new mode, changes only the last of its times."""
    return earlier._replace(changed=now.changed) == now


def _versions(files: Files, stamps: Mapping[str, Stamp], digests: Digests) -> dict[str, str]:
    return {name: digests.version(files.path_of(name), stamp) for name, stamp in stamps.items()}


def _stamps_of_output(files: Files, names: list[str]) -> dict[str, Stamp]:
    """A folder's own stamp counts too, since an output may be an empty folder."""
    statuses = {name: listing.status_of(files.path_of(name)) for name in names}
    own = {name: listing.stamp_of(status) for name, status in statuses.items() if status is not None}
    return own | listing.contents(files, names)


def _was_written(files: Files, name: str, befores: Sequence[Before]) -> bool:
    now = _stamps_of_output(files, [name])
    return any(before.outputs.get(each) != stamp for before in befores for each, stamp in now.items())


def _is_absent(files: Files, given: str) -> str:
    """Complete a sentence about a declared path that finds nothing."""
    path = files.path_of(files.name_of(given))
    where = "" if os.path.isabs(given) else f" in {os.path.normpath(files.path_of(files.directory))}"
    if os.path.islink(path):
        return f"{given!r}{where} is a link to {os.readlink(path)!r}, which does not exist"
    try:
        os.stat(path)
    except PermissionError as error:
        return f"{given!r}{where} cannot be reached: {error.strerror}"
    except OSError:
        return f"{given!r} {'matches nothing' if is_pattern(given) else 'does not exist'}{where}"
    return f"{given!r}{where} came too late"

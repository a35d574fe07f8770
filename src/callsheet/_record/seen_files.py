"""What was seen of a task's files, in the form in which a record keeps it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from callsheet._model.files import Role, Seen, digest_in
from callsheet._record.fingerprint.taking import Table

# A declared folder with more files than this is kept once, for all the tasks that saw it alike.
_MOST_INLINE = 8
_READ = (Role.INPUT, Role.READ, Role.CODE)


class FilesRow(NamedTuple):
    host: str
    seen: tuple[Seen, ...]


def dumps(seen: Sequence[Seen], keep_part: Callable[[Table], None]) -> str:
    rows = []
    for role, name, versions in seen:
        kept: object = versions
        if len(versions) > _MOST_INLINE:
            keep_part(table := Table(dict(versions)))
            kept = table.digest
        rows.append((role, name, kept))
    return json.dumps(rows, separators=(",", ":"))


def loads(text: str | None, part: Callable[[str], Mapping[str, str]]) -> tuple[Seen, ...]:
    rows = json.loads(text) if text else ()
    return tuple(Seen(role, name, part(kept) if isinstance(kept, str) else kept) for role, name, kept in rows)


def input_digests(seen: Sequence[Seen]) -> list[str]:
    """Return what stands for the contents that the task read. A file that has no digest has its stamp."""
    return [
        digest_in(version) or version
        for each in seen
        if each.role in _READ
        for _, version in sorted(each.versions.items())
    ]

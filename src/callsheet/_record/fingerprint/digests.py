"""The small digests that the fingerprints of every format share.

Stored records hold their results, so a change to one of them would run every recorded task again.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from callsheet._model.options import Options
from callsheet.backends.wire.payloads import is_plain

_EMPTY = hashlib.blake2b(digest_size=16)


def of_text(text: str) -> str:
    digest = _EMPTY.copy()  # which is quicker than making one
    digest.update(text.encode("utf-8", "surrogatepass"))
    return digest.hexdigest()


def of_digests(digests: Sequence[str]) -> str:
    return of_text(" ".join(digests)) if digests else ""


def of_options(options: Options) -> str:
    """Digest the options that shape a result. Those on where and for how long it runs do not."""

    def surroundings(given: Any) -> object:
        return sorted((given.env or {}).items()), given.cwd

    ranks: object = options.ranks
    if isinstance(options.ranks, tuple):
        ranks = [(group.count, surroundings(group)) for group in options.ranks]
    shaping: tuple[object, ...] = (ranks, surroundings(options), options.mpi)
    later = options.inputs, options.outputs, options.workdir, options.stdout, options.stderr, options.pipefail
    is_given = options.has_files or options.pipefail or options.inputs is not None
    # Only when one is given, so that the digests of records from before these options stay valid.
    return of_text(repr(shaping + later if is_given else shaping))


def repr_says_all(value: object, depth: int = 4) -> bool:
    for each in value if type(value) is tuple else (value,):
        if type(each) is tuple:
            if depth <= 1 or (each and not repr_says_all(each, depth - 1)):
                return False
        elif not is_plain(each) or (type(each) is int and each.bit_length() > 1024):
            return False
    return True

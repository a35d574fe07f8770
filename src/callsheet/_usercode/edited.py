"""A module whose file was edited between its import and callsheet's first look at it.

The text that the application runs is gone, so the module's contents are pickled, its functions and classes
as code. Workers run the new text only if something could not be pickled, and lay the contents over it.
"""

import sys
from typing import Any

from callsheet._pickling.picklers import PROTOCOL, CappedFile
from callsheet._usercode.catalog import Source
from callsheet._usercode.discovery import Findings, OutboundPickler
from callsheet._usercode.provenance import origin_of


def keep_contents(source: Source, limit: int) -> None:
    members = {name: value for name, value in vars(sys.modules[source.name]).items() if not _is_dunder(name)}
    kept = {name: value for name, value in members.items() if _can_be_kept(source, name, value, limit)}
    source.contents, findings = _pickled(source, kept, sys.maxsize)
    source.live_code = frozenset(fn.__code__ for fn in findings.functions)
    source.needs_text = len(kept) < len(members) and source.compiled is not None


def _can_be_kept(source: Source, name: str, value: object, limit: int) -> bool:
    if not callable(value):
        origin = origin_of(source, [name])
        if origin.of_the_process or origin.environment or origin.is_random:
            return False
    try:
        _pickled(source, {name: value}, limit)
    except Exception:
        return False  # it is left to the new text, and examined like any other variable if a task reaches it
    return True


def _pickled(source: Source, members: dict[str, Any], limit: int) -> tuple[bytes, Findings]:
    file, findings = CappedFile(limit), Findings()
    pickler = OutboundPickler(findings, file, PROTOCOL)
    pickler.binds_to_modules = True
    pickler.unnamed = {(source.name, None)}
    pickler.dump(members)
    return file.getvalue(), findings


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name not in ("__all__", "__version__", "__getattr__")

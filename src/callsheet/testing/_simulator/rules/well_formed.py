"""An actor's message has None only where its class says that it may.

Many receivers ignore a message about an unknown launch, so one that names none would be lost in silence.
"""

from collections.abc import Hashable
from functools import cache
from types import UnionType
from typing import Any, Union, get_origin

from callsheet.testing._simulator.stage import Broken


def check_well_formed(message: Any) -> None:
    for name in _required_fields(message.__class__):
        if getattr(message, name) is None:
            raise Broken("A message is well formed", f"{type(message).__name__} has no {name}")


@cache
def _required_fields(kind: type) -> list[str]:
    annotations = getattr(kind, "__annotations__", {})
    return [name for name in getattr(kind, "_fields", ()) if _excludes_none(annotations.get(name, object))]


def _excludes_none(annotation: object) -> bool:
    kind = get_origin(annotation) or annotation
    return isinstance(kind, type) and kind not in (Union, UnionType, object, Any, Hashable)

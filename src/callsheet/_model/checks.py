"""Checks on what users pass in.

They run in the user's own call, so that a mistake shows at the line that made it and not later in a worker.
Each takes the parameter's name and its value, and returns the value in the form that the runtime uses. Each
refusal names the cause and the cure.
"""

import inspect
import math
import numbers
import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable

# NUL and lone surrogates. Those from \udc80 to \udcff are allowed: they stand for bytes that are not UTF-8,
# as in some file names.
_UNPASSABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, such as {name}={least + 1}, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def seconds(name: str, value: object, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, such as {name}=60, not {value!r}.")
    number = float(value)
    if math.isnan(number) or number < 0 or (number == 0 and not zero):
        wanted = "zero or more" if zero else "a positive number of"
        raise ValueError(f"{name} must be {wanted} seconds, not {value}. Leave it out for the default.")
    return number


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, such as {name}=2, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}. Convert it with str().")
    return value


def initializer(value: Callable[..., object] | None) -> Callable[..., object] | None:
    if value is not None and not callable(value):
        raise TypeError(f"initializer must be a callable, not {value!r}.")
    if inspect.iscoroutinefunction(value):
        raise TypeError("initializer cannot be async. Call asyncio.run() in a plain function.")
    return value


def word(name: str, value: object) -> str:
    """Return a string, path or number as the text that the operating system will get."""
    if isinstance(value, str):
        result = value
    elif isinstance(value, bytes | os.PathLike):
        result = os.fsdecode(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = str(value)
    else:
        cure = (
            "Wait for it, and pass its value." if isinstance(value, Awaitable) else "Convert it with str()."
        )
        raise TypeError(f"{name} must be a string, a path or a number, not {value!r}. {cure}")
    if unfit := _UNPASSABLE.search(result):
        character = unfit.group()
        what = "a NUL character" if character == "\0" else f"the lone surrogate {character!a}"
        raise ValueError(f"{name} holds {what}, which the operating system cannot pass. Remove it.")
    return result


def known(what: str, names: Iterable[str], allowed: Collection[str]) -> None:
    """Refuse a name that is not among the options of `what`, and suggest the nearest that is."""
    for name in names:
        if name not in allowed:
            from difflib import get_close_matches  # late, since agents and workers import this module too

            near = get_close_matches(name, allowed, n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise TypeError(f"{what} has no option {name!r}.{hint} Its options are: {', '.join(allowed)}.")

"""The fingerprint of format 1, which knew no helpers, globals or order of keys.

Its rows can be judged in no other way, so what this computes must never change.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from callsheet._record.fingerprint.digests import of_digests, of_text, repr_says_all
from callsheet._record.moved import module_in_format_1

_CODE_DIGITS = 12  # short enough to type, since it can be given as a `version`
_inside_a_decorator = ContextVar("_inside_a_decorator", default=False)


class Fingerprint(NamedTuple):
    """In parts, so that a task can say which of them changed."""

    code: str
    arguments: str
    options: str
    inputs: str = ""


def digest(value: object, positions: Mapping[Any, int] | None = None) -> str:
    """`positions` numbers the handles in the value, which stand for values that come later."""
    if repr_says_all(value):
        return of_text(repr(value))
    # Slow to load, and a sweep over numbers never needs it.
    from callsheet._record.fingerprint.format1_hashing import stable_hash

    return stable_hash(value, positions or {}, take_apart)


def with_arguments(
    taken: Fingerprint, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, handles: Sequence[object]
) -> Fingerprint:
    code, bound, options, inputs = taken
    positions = {handle: position for position, handle in enumerate(handles)} if handles else None
    given = digest((args, tuple(sorted(kwargs.items())) if kwargs else ()), positions)
    return Fingerprint(code, of_digests([bound, given]), options, inputs)


def of_code(code: tuple[object, ...]) -> str:
    return digest(code)[:_CODE_DIGITS]


@lru_cache(maxsize=1024)
def _of_bytecode(code: CodeType) -> str:
    """Leave out the file and the lines, so that moving a function or commenting on it changes nothing."""
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return of_text(repr((code.co_code, code.co_exceptiontable, shape, names, _constant(code.co_consts))))


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return _of_bytecode(value)
    if isinstance(value, tuple | frozenset):
        members = list(map(_constant, value))
        return f"{type(value).__name__}{members if isinstance(value, tuple) else sorted(members)}"
    return hex(value) if type(value) is int else repr(value)


def take_apart(fn: object) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Return a callable's code, and the data that is bound to it: a closure, `partial`'s or `self`."""
    code: list[object] = []
    data: list[object] = []
    found: list[Any] = [fn]
    for index, each in enumerate(found):  # grows as wrappers are opened
        if any(each is earlier for earlier in found[:index]):
            continue
        wrapped = getattr(each, "__dict__", {}).get("__wrapped__")
        if isinstance(each, partial):
            data.append((each.args, tuple(sorted(each.keywords.items()))))
            found.append(each.func)
        elif isinstance(each, MethodType):
            data.append(each.__self__)
            found.append(each.__func__)
        elif isinstance(each, FunctionType):
            defaults = each.__defaults__, tuple(sorted((each.__kwdefaults__ or {}).items()))
            code += module_in_format_1(each.__module__), each.__name__, _of_bytecode(each.__code__), *defaults
            for name, value in _closure(each):
                if isinstance(value, FunctionType | partial) or (wrapped is not None and value is wrapped):
                    found.append(value)
                elif wrapped is None or repr_says_all(value):
                    data.append((name, value))
                else:
                    data.append((name, _of_decorators_state(value)))
        elif wrapped is not None:
            found.append(wrapped)
        elif isinstance(each, type):
            code += module_in_format_1(each.__module__), each.__qualname__
            found += [way for way in (each.__new__, each.__init__) if isinstance(way, FunctionType)]  # type: ignore[misc]
        elif isinstance(call := type(each).__call__, FunctionType):
            data.append(each)
            found.append(call)
        elif isinstance(each, BuiltinFunctionType) and isinstance(each.__self__, ModuleType):
            code += each.__self__.__name__, each.__name__
        else:
            code.append(each)  # compiled, and known by its name
    return tuple(code), tuple(data)


def _of_decorators_state(value: object) -> str | None:
    if _inside_a_decorator.get():
        return None  # a registry, say, which holds the wrappers that hold it
    token = _inside_a_decorator.set(True)
    try:
        return digest(value)
    except Exception:
        return None  # machinery such as a lock, and no setting
    finally:
        _inside_a_decorator.reset(token)


def _closure(fn: FunctionType) -> list[tuple[str, object]]:
    values = []
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            values.append((name, cell.cell_contents))
        except ValueError:
            continue  # not assigned yet
    return values

"""Warning of a method that was meant to override a hook, and that nothing will call since its name is off."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from callsheet._pickling.notices import CallsheetWarning, first_frame_of_the_user

_LEAST_LIKENESS = 0.75  # one letter in four may differ
_NEEDLESS_PREFIXES = ("_", "on_", "get_")


def warn_of_near_misses(cls: type, base: type, hooks: Iterable[str]) -> None:
    """A helper is no near miss: it takes other arguments, or the class calls it, or has the hook as well."""
    own = {
        name: member
        for each in reversed(cls.__mro__)
        if each is not object and not each.__module__.startswith("callsheet.")
        for name, member in vars(each).items()
    }
    methods = {name: member for name, member in own.items() if isinstance(member, FunctionType)}
    if not methods:
        return
    from difflib import get_close_matches  # most runtimes have no class of the user's

    missing = {_plain(hook): hook for hook in hooks if hook not in own}
    called = {name for method in methods.values() for name in _names_in(method.__code__)}
    for name, method in methods.items():
        if name in called or hasattr(base, name):
            continue
        for near in get_close_matches(_plain(name), missing, n=1, cutoff=_LEAST_LIKENESS):
            if _takes_arguments_of(method, getattr(base, hook := missing[near])):
                warnings.warn(
                    f"{cls.__name__}.{name}() is never called. Did you mean {hook}()? If not, rename it.",
                    CallsheetWarning,
                    stacklevel=first_frame_of_the_user(),
                )


def _plain(name: str) -> str:
    for prefix in _NEEDLESS_PREFIXES:
        name = name.removeprefix(prefix)
    return name.replace("_", "").lower()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _takes_arguments_of(method: FunctionType, hook: FunctionType) -> bool:
    try:
        inspect.signature(method).bind(*inspect.signature(hook).parameters)
    except TypeError:
        return False
    return True

"""Settings of the whole process that change what code does: logging, warnings and numeric modes.

The application sends those that are not at their defaults. Reading or setting one never imports its library:
a worker sets it when the library is there.
"""

import logging
import pickle
import sys
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

from callsheet._pickling.guards import Guard
from callsheet._pickling.known_modes import MODES, Mode
from callsheet._pickling.notices import warn_of_mode
from callsheet._pickling.picklers import attributes_of, dumps_code

FILTERS, HANDLER, LEVEL = "warning filters", "log handler", "log level"
_STYLE_SYMBOLS: dict[type, str] = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


def loaded_modes() -> Iterator[tuple[str, Mode, Any]]:
    """Yield the modes whose library is loaded, with that library."""
    for name, mode in MODES.items():
        module = sys.modules.get(mode.module)
        if module is not None and _is_ready(module):
            try:
                mode.read(module)
            except (AttributeError, TypeError):
                continue  # an older version without the mode, or another module of the same name
            yield name, mode, module


def loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def guard_modes(mark: int) -> Guard:
    """Return a guard that holds until a mode changes.

    `mark` is a negative number of the caller's own, so that one caller's guard does not mend another's.
    """
    guard = Guard()
    for _, mode, module in loaded_modes():
        if mode.watch is None:
            guard.equal(mode.read, module)
        else:
            mode.watch(guard, module)
    guard.equal_list(warnings, "filters")
    guard.equal_list(logging.root, "handlers")
    guard.equal_list(logging, "_handlerList")
    # Setting any logger's level empties the root's cache of answers, and so takes the mark out of it.
    logging.root.isEnabledFor(mark)
    guard.item(logging.root._cache, mark)  # type: ignore[attr-defined]
    return guard


class Modes:
    """The application's modes at one moment, pickled for workers. `guard` holds until one of them changes."""

    def __init__(self) -> None:
        self.guard = guard_modes(-1)
        self.guard.length(sys.modules)  # a library that is imported later may bring a mode
        for module in {mode.module for mode in MODES.values()} & sys.modules.keys():
            if not _is_ready(sys.modules[module]):  # another thread is importing it
                self.guard.equal(_is_ready, sys.modules[module])
        values = {name: mode.read(module) for name, mode, module in loaded_modes()}
        changed = {name: value for name, value in values.items() if repr(value) != repr(MODES[name].default)}
        self.numeric = {name: repr(value) for name, value in changed.items() if MODES[name].is_numeric}
        found: dict[Hashable, object] = dict(changed.items())
        found[FILTERS] = [_portable(entry) for entry in warnings.filters]
        for logger in loggers():
            if (logger.level, logger.disabled) != default_level(logger.name):
                # A library may need its logger to be of its own class, so a worker must not make it first.
                is_ordinary = type(logger) in (logging.Logger, logging.RootLogger)
                found[LEVEL, logger.name] = logger.level, logger.disabled, is_ordinary
        found[HANDLER] = _handler_style()
        # Each by itself, since loading one may import its library.
        pickles: dict[Hashable, bytes] = {}
        for key, value in found.items():
            try:
                pickles[key] = dumps_code(value)
            except Exception as error:
                warn_of_mode(str(key), error)
        self.pickled = pickle.dumps(pickles)


_current: Modes | None = None


def current_modes() -> Modes:
    global _current
    modes = _current
    if modes is None or not modes.guard.holds():
        modes = _current = Modes()
    return modes


def default_level(logger: str) -> tuple[int, bool]:
    return logging.WARNING if logger == logging.root.name else logging.NOTSET, False


def _is_ready(module: object) -> bool:
    """Whether it is neither being imported, nor lazy and waiting to be."""
    members = attributes_of(module)
    is_lazy = type(module).__name__ == "_LazyModule"
    return not (is_lazy or getattr(members.get("__spec__"), "_initializing", False))


def _portable(entry: tuple[Any, ...]) -> tuple[Any, ...]:
    """Name a filter's categories, or loading it would import every library that has added one."""
    action, message, category, module, line = entry
    categories = category if isinstance(category, tuple) else (category,)
    names = [
        getattr(each, "stands_for", None) or [(each.__module__, each.__qualname__)] for each in categories
    ]
    return action, message, [name for each in names for name in each], module, line


def _handler_style() -> tuple[bool, int, tuple[Any, ...]] | None:
    """Return whether the root logger has handlers, the lowest level that one takes, and its format."""
    on_the_root = _real_handlers(logging.root)
    handlers = on_the_root or [handler for logger in loggers() for handler in _real_handlers(logger)]
    if not handlers:
        return None
    style: tuple[Any, ...] = ()
    for formatter in (each.formatter for each in reversed(handlers)):
        if type(formatter) is logging.Formatter and not getattr(formatter._style, "_defaults", None):
            style = formatter._fmt, formatter.datefmt, _STYLE_SYMBOLS.get(type(formatter._style), "%")
    return bool(on_the_root), min(each.level for each in handlers), style


def _real_handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]

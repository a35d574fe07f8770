"""Settings of the whole process that change what code does: logging, warnings and numeric modes.

The application sends those that are not at their defaults. Reading or setting one never imports its library:
a worker sets it when the library is there.
"""

import logging
import pickle
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from callsheet._pickling.guards import Guard
from callsheet._pickling.picklers import attributes_of, dumps_code

FILTERS, HANDLER, LEVEL = "warning filters", "log handler", "log level"

_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_decimal_fields = attrgetter(*_DECIMAL_FIELDS)
_NOT_A_STYLE = ("backend", "interactive")


class Mode(NamedTuple):
    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    default: object
    is_numeric: bool = True
    """Whether it can change a task's value, and so counts in its fingerprint."""
    probe: Callable[[Any], Any] | None = None
    """A quicker reading, which only has to change when the mode does."""


def _read_decimal(decimal: Any) -> object:
    context = decimal.getcontext()
    return _decimal_fields(context), sorted(signal.__name__ for signal, on in context.traps.items() if on)


def _write_decimal(decimal: Any, value: Any) -> None:
    traps = [getattr(decimal, name) for name in value[1]]
    decimal.setcontext(decimal.Context(**dict(zip(_DECIMAL_FIELDS, value[0], strict=True)), traps=traps))


def _guard_decimal(guard: Guard, decimal: Any) -> None:
    # By value, since each of an event loop's tasks may have a context of its own.
    current, before = decimal.getcontext, decimal.getcontext().copy()
    fields = _decimal_fields(before)
    guard.same(lambda: _decimal_fields(now := current()) == fields and now.traps == before.traps)


def _read_style(matplotlib: Any) -> object:
    usual = matplotlib.rcParamsOrig
    now = (
        (name, value) for name, value in dict.items(matplotlib.rcParams) if not name.startswith(_NOT_A_STYLE)
    )
    return {name: value for name, value in now if repr(value) != repr(dict.get(usual, name))}


def _write_style(matplotlib: Any, value: Any) -> None:
    usual = {
        name: each for name, each in dict.items(matplotlib.rcParamsOrig) if not name.startswith(_NOT_A_STYLE)
    }
    dict.update(matplotlib.rcParams, usual | value)


_NUMPY_PRINTING = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False}
MODES = {
    "the recursion limit": Mode(
        "sys", lambda m: m.getrecursionlimit(), lambda m, v: m.setrecursionlimit(v), 1000, False
    ),
    "the limit on an integer's digits": Mode(
        "sys", lambda m: m.get_int_max_str_digits(), lambda m, v: m.set_int_max_str_digits(v), 4300, False
    ),
    "the writing of bytecode": Mode(
        "sys",
        attrgetter("dont_write_bytecode"),
        lambda m, v: setattr(m, "dont_write_bytecode", v),
        False,
        False,
    ),
    "logging.disable": Mode(
        "logging", attrgetter("root.manager.disable"), lambda m, v: m.disable(v), 0, False
    ),
    "the decimal context": Mode(
        "decimal",
        _read_decimal,
        _write_decimal,
        ((28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0), ["DivisionByZero", "InvalidOperation", "Overflow"]),
    ),
    "numpy.seterr": Mode(
        "numpy",
        lambda m: m.geterr(),
        lambda m, v: m.seterr(**v),
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    ),
    "numpy.set_printoptions": Mode(
        "numpy",
        lambda m: {name: value for name, value in m.get_printoptions().items() if name in _NUMPY_PRINTING},
        lambda m, v: m.set_printoptions(**v),
        _NUMPY_PRINTING,
        False,
        lambda m: m.get_printoptions(),
    ),
    "torch.set_default_dtype": Mode(
        "torch",
        lambda m: str(m.get_default_dtype()).removeprefix("torch."),
        lambda m, v: m.set_default_dtype(getattr(m, v)),
        "float32",
    ),
    "torch.set_grad_enabled": Mode(
        "torch", lambda m: m.is_grad_enabled(), lambda m, v: m.set_grad_enabled(v), True
    ),
    "torch.use_deterministic_algorithms": Mode(
        "torch", lambda m: m.get_deterministic_debug_mode(), lambda m, v: m.set_deterministic_debug_mode(v), 0
    ),
    "jax_enable_x64": Mode(
        "jax", attrgetter("config.jax_enable_x64"), lambda m, v: m.config.update("jax_enable_x64", v), False
    ),
    "mpmath's precision": Mode("mpmath", attrgetter("mp.prec"), lambda m, v: setattr(m.mp, "prec", v), 53),
    "matplotlib.rcParams": Mode(
        "matplotlib", _read_style, _write_style, {}, False, lambda m: list(dict.values(m.rcParams))
    ),
}
# Every task pays for these, so `guard_modes` reads them without a call into Python.
_BUILT_IN_READS: dict[str, Callable[[], object]] = {
    "the recursion limit": sys.getrecursionlimit,
    "the limit on an integer's digits": sys.get_int_max_str_digits,
}
_ATTRIBUTES = {
    "the writing of bytecode": (sys, "dont_write_bytecode"),
    "logging.disable": (logging.root.manager, "disable"),
}
# From NumPy 2.1 each is a context variable, which gets a new object at every change.
_CONTEXT_VARIABLES = {
    "numpy.seterr": ("numpy._core._ufunc_config", "_extobj_contextvar"),
    "numpy.set_printoptions": ("numpy._core.printoptions", "format_options"),
}


def loaded_modes() -> Iterator[tuple[str, Mode, Any]]:
    """Yield the modes whose library is loaded, with that library."""
    for name, mode in MODES.items():
        module = sys.modules.get(mode.module)
        if module is not None and _is_ready(module):
            try:
                (mode.probe or mode.read)(module)
            except (AttributeError, TypeError):
                continue  # an older version without the mode, or another module of the same name
            yield name, mode, module


def loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def guard_modes(mark: int) -> Guard:
    """Return a guard that holds until a mode changes. `mark` is a negative number of the caller's own."""
    guard = Guard()
    for name, mode, module in loaded_modes():
        home, variable_name = _CONTEXT_VARIABLES.get(name, ("", ""))
        if variable := getattr(sys.modules.get(home), variable_name, None):
            guard.same(variable.get)
        elif mode.module == "decimal":
            _guard_decimal(guard, module)
        elif name in _ATTRIBUTES:
            guard.attribute(*_ATTRIBUTES[name])
        else:
            guard.equal(_BUILT_IN_READS.get(name) or partial(mode.probe or mode.read, module))
    guard.equal_list(warnings, "filters")
    guard.equal_list(logging.root, "handlers")
    guard.equal_list(logging, "_handlerList")
    # Setting any logger's level empties the root's cache of answers, and so takes the mark out of it.
    logging.root.isEnabledFor(mark)
    guard.item(logging.root._cache, mark)  # type: ignore[attr-defined]
    return guard


class Modes:
    """The application's, now."""

    def __init__(self) -> None:
        self.guard = guard_modes(-1)
        self.guard.length(sys.modules)
        for module in {mode.module for mode in MODES.values()} & sys.modules.keys():
            if not _is_ready(sys.modules[module]):  # another thread is importing it
                self.guard.equal(_is_ready, sys.modules[module])
        values = {name: mode.read(module) for name, mode, module in loaded_modes()}
        changed = {name: value for name, value in values.items() if repr(value) != repr(MODES[name].default)}
        self.numeric = {name: repr(value) for name, value in changed.items() if MODES[name].is_numeric}
        found: dict[Hashable, object] = {**changed, FILTERS: list(map(_portable, warnings.filters))}  # type: ignore[dict-item]
        for logger in loggers():
            if (logger.level, logger.disabled) != default_level(logger.name):
                # A library may need its logger to be of its own class, so a worker must not make it first.
                is_ordinary = type(logger) in (logging.Logger, logging.RootLogger)
                found[LEVEL, logger.name] = logger.level, logger.disabled, is_ordinary
        found[HANDLER] = _handler_style()
        # Each by itself, since loading one may import its library.
        self.pickled = pickle.dumps({key: dumps_code(value) for key, value in found.items()})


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
    ours = [each for each in logging.root.handlers if not isinstance(each, logging.NullHandler)]
    handlers = ours or [
        h for each in loggers() for h in each.handlers if not isinstance(h, logging.NullHandler)
    ]
    if not handlers:
        return None
    style: tuple[Any, ...] = ()
    for formatter in (each.formatter for each in reversed(handlers)):
        if type(formatter) is logging.Formatter and not getattr(formatter._style, "_defaults", None):
            symbol = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(
                type(formatter._style), "%"
            )
            style = formatter._fmt, formatter.datefmt, symbol
    return bool(ours), min(each.level for each in handlers), style

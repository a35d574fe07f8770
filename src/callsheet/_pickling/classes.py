"""Classes that travel as code, as a script's do.

cloudpickle makes an empty class and then fills it in. That loses slots, aliases and what an enum's
constructor did, and runs `__init_subclass__` on a class that has nothing in it yet. This keeps its two
steps and its register of classes, and does each step more faithfully.
"""

import enum
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import GetSetDescriptorType, MemberDescriptorType, new_class, resolve_bases
from typing import Any, NamedTuple

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS as _ID_OF_CLASS
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID as _CLASS_OF_ID
from cloudpickle.cloudpickle import _class_setstate, _get_or_create_tracker_id, _lookup_class_or_track

# What each process's own `enum` module makes for itself.
_ENUM_TABLES = ("_member_names_", "_member_map_", "_value2member_map_", "_member_type_", "_new_member_")
_ENUM_MEMBER_BASICS = ("_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_")

filled: set[str] = set()
"""In a worker, the classes that have arrived for the present task. A task's function, its arguments and its
dependencies' values are pickled apart, and the first to bring a class decides what it holds."""
_first_filling_counts = False
_own_attributes: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


def serve_tasks() -> None:
    """This process is a worker, which clears `filled` before each task."""
    global _first_filling_counts
    _first_filling_counts = True


def own_class(tracking_id: str, name: str) -> type:
    found: type | None = _CLASS_OF_ID.get(tracking_id)
    if found is None:
        raise LookupError(f"The class {name} no longer exists in the application.")
    return found


def travels_by_value(cls: type) -> bool:
    """Whether a class that has been pickled went as code rather than as a name."""
    return cls in _ID_OF_CLASS


def reduce_known(cls: type) -> Any:
    """Refer to a class that the other side has already."""
    return own_class, (_ID_OF_CLASS[cls], cls.__qualname__)


def reduce_class(cls: type, reduced: Any) -> Any:
    """Improve on what cloudpickle has reduced a class to."""
    attributes, tracking_id = reduced[2][0], _get_or_create_tracker_id(cls)
    if sys.version_info >= (3, 14) and "__annotations__" not in attributes:
        with suppress(NameError):  # they are evaluated on demand, and may name what does not exist
            attributes["__annotations__"] = cls.__annotations__
    if issubclass(cls, enum.Enum):
        return _reduce_enum(cls, attributes, tracking_id)
    metaclass, name, bases, namespace = reduced[1][:4]
    namespace["__qualname__"] = cls.__qualname__
    if (
        NamedTuple in bases
    ):  # which would make fields of its own, and all that it made is among the attributes
        namespace["__orig_bases__"], bases = bases, cls.__bases__
    if "__slots__" in vars(cls):
        namespace["__slots__"] = cls.__slots__  # type: ignore[attr-defined]
    for key in [key for key, value in attributes.items() if _belongs_to_layout(value, cls)]:
        del attributes[key]
    return empty_class, (tracking_id, metaclass, name, bases, namespace), attributes, None, None, fill_class


def empty_class(
    tracking_id: str, metaclass: type, name: str, bases: tuple[Any, ...], namespace: dict[str, Any]
) -> Any:
    if (known := _CLASS_OF_ID.get(tracking_id)) is not None:
        return known
    with _without_hooks(metaclass, bases):
        cls = new_class(name, bases, {"metaclass": metaclass}, lambda body: body.update(namespace))
    return _lookup_class_or_track(tracking_id, cls)


def fill_class(cls: type, attributes: dict[str, Any]) -> None:
    tracking_id = _ID_OF_CLASS[cls]
    if _first_filling_counts:
        if tracking_id in filled:
            return
        filled.add(tracking_id)
        # What an earlier task, or an earlier state of the application, has added.
        own = _own_attributes.setdefault(cls, set(vars(cls)))
        for name in vars(cls).keys() - own - attributes.keys():
            if not (name.startswith("_") and name.endswith("_")):
                delattr(cls, name)
    _class_setstate(cls, (attributes, {}))


def _belongs_to_layout(value: object, cls: type) -> bool:
    return isinstance(value, MemberDescriptorType | GetSetDescriptorType) and value.__objclass__ is cls


@contextmanager
def _without_hooks(metaclass: type, bases: tuple[Any, ...]) -> Iterator[None]:
    """What the script's hooks did when the class was made is in its attributes, and must not happen twice."""
    ancestors = {each for base in resolve_bases(bases) for each in base.__mro__}
    hooks = [(each, "__init_subclass__") for each in ancestors]
    hooks += [(each, name) for each in metaclass.__mro__ for name in ("__new__", "__init__")]
    taken = [(cls, name, vars(cls)[name]) for cls, name in hooks if cls in _ID_OF_CLASS and name in vars(cls)]
    for cls, name, _ in taken:
        type.__delattr__(cls, name)
    try:
        yield
    finally:
        for cls, name, hook in taken:
            type.__setattr__(cls, name, hook)


def _reduce_enum(cls: Any, attributes: dict[str, Any], tracking_id: str) -> Any:
    members = cls.__members__
    for name in (*members, *_ENUM_TABLES):
        attributes.pop(name, None)
    mixed_in = cls._member_type_
    # A member of `class Planet(int, Enum)` is a number too, which need not be its value.
    values = [(name, member._value_, _as_instance_of(mixed_in, member)) for name, member in members.items()]
    extras = {
        name: {key: value for key, value in vars(member).items() if key not in _ENUM_MEMBER_BASICS}
        for name, member in members.items()
    }
    basics = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    arguments = tracking_id, type(cls), cls.__name__, cls.__bases__, basics, values
    return empty_enum, arguments, (attributes, extras), None, None, fill_enum


def _as_instance_of(kind: Any, member: Any) -> tuple[Any, ...]:
    """Return the arguments from which `kind.__new__` makes the member's built-in part."""
    if hasattr(kind, "__getnewargs__"):
        return tuple(kind.__getnewargs__(member))
    if kind.__new__ is object.__new__:
        return ()
    return member._value_ if isinstance(member._value_, tuple) else (member._value_,)


def empty_enum(
    tracking_id: str,
    metaclass: type,
    name: str,
    bases: tuple[Any, ...],
    namespace: dict[str, Any],
    members: list[tuple[str, Any, tuple[Any, ...]]],
) -> Any:
    """Members must be there from the start, since methods and attributes may refer to them."""
    if (known := _CLASS_OF_ID.get(tracking_id)) is not None:
        return known

    unmade = iter(members)

    def make_member(cls: Any, *_: object) -> Any:
        _name, value, core = next(unmade)
        member = cls._member_type_.__new__(cls, *core)
        member._value_ = value
        return member

    def fill_body(body: dict[str, Any]) -> None:
        made = {"__new__": make_member, "__init__": lambda *_: None}
        for key, value in {**namespace, **made}.items():
            body[key] = value
        for member_name, _, _ in members:
            body[member_name] = ()  # the value itself might be taken for a method

    with _without_hooks(metaclass, bases):
        cls: Any = new_class(name, bases, {"metaclass": metaclass}, fill_body)
    type.__delattr__(cls, "__init__")
    return _lookup_class_or_track(tracking_id, cls)


def fill_enum(cls: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    attributes, extras = state
    _class_setstate(cls, (attributes, {}))
    for name, own in extras.items():
        vars(cls[name]).update(own)

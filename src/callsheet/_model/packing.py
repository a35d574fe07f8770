"""Carrying an exception to another process.

The text always arrives. Beside it goes each linked exception, taken apart so that a piece which cannot
travel costs only itself. Constructors are not called, since their parameters need not match `args`, and
a rebuilt exception is accepted only if its class and `str` are what they were.
"""

import pickle
import re
import traceback
from collections.abc import Callable, Iterator
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from callsheet._model.failures import RemoteError
from callsheet._pickling.picklers import dumps_homeward

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_NOT_ATTRIBUTES = frozenset({"__dict__", "__weakref__", "__notes__"})


class Part(NamedTuple):
    """An argument or attribute: pickled, or the index of a linked exception, or only how it looked."""

    data: bytes | int | None
    as_repr: str
    as_str: str


class Link(NamedTuple):
    """One exception of a chain or group. Others are referred to by index."""

    type_name: str
    message: str
    frames: str = ""
    notes: tuple[str, ...] = ()
    cls: bytes | None = None
    whole: bytes | None = None
    args: tuple[Part, ...] = ()
    attributes: tuple[tuple[str, Part], ...] = ()
    group: tuple[str, tuple[int, ...]] | None = None
    cause: int | None = None
    context: int | None = None
    suppress_context: bool = False


class PackedError(NamedTuple):
    """An exception in transit: its whole traceback as text, and its links, itself first."""

    text: str
    links: tuple[Link, ...]

    @classmethod
    def of_text(cls, type_name: str, message: str, text: str) -> "PackedError":
        return cls(text, (Link(type_name, message),))


class _Lookalike:
    """Prints as a value that could not travel did, so that the exception's message survives."""

    def __init__(self, part: Part) -> None:
        self._part = part

    def __repr__(self) -> str:
        return self._part.as_repr

    def __str__(self) -> str:
        return self._part.as_str


def _shown(show: Callable[[object], str], value: object) -> str:
    try:
        return show(value)
    except Exception as error:
        return f"<{show.__name__}() of {type(value).__name__} raised {type(error).__name__}>"


def _pickled(value: object) -> bytes | None:
    try:
        return dumps_homeward(value)
    except Exception:
        return None  # the receiver names what is missing


def _attributes(error: BaseException) -> Iterator[tuple[str, object]]:
    """Yield the instance's dictionary, its slots and the fields of its built-in bases."""
    yield from ((name, value) for name, value in vars(error).items() if name not in _NOT_ATTRIBUTES)
    for cls in type(error).__mro__:
        if cls in (BaseException, BaseExceptionGroup, object):
            continue
        for name, member in vars(cls).items():
            # AttributeError.obj is whatever lacked the attribute, often something huge.
            if name in _NOT_ATTRIBUTES or (cls is AttributeError and name == "obj"):
                continue
            if isinstance(member, MemberDescriptorType | GetSetDescriptorType):
                try:
                    value = member.__get__(error)
                except AttributeError:
                    continue  # a slot that was never set
                if value is not None or cls.__module__ != "builtins" or _prints_none(error, name):
                    yield name, value


def _prints_none(error: BaseException, name: str) -> bool:
    """Tell a built-in field that was set to None from one that was never set, which reads as None too.

    OSError prints only the first kind, so its message is the one way to know.
    """
    if not isinstance(error, OSError) or name not in ("errno", "strerror"):
        return False
    return _shown(OSError.__str__, error).startswith("[Errno ")


def _has_own_pickling(cls: type) -> bool:
    ways = {"__reduce__", "__reduce_ex__", "__setstate__"}
    return any(base.__module__ != "builtins" and ways & vars(base).keys() for base in cls.__mro__)


def pack(error: BaseException) -> PackedError:
    """Take an exception apart for the trip."""
    found = [error]
    indexes = {id(error): 0}

    def index(other: BaseException) -> int:
        if id(other) not in indexes:
            indexes[id(other)] = len(found)
            found.append(other)
        return indexes[id(other)]

    def part(value: object, message: str) -> Part:
        data = index(value) if isinstance(value, BaseException) else _pickled(value)
        looks = [_shown(repr, value), _shown(str, value)]
        if data is not None:  # then its looks matter only if the message quotes them
            looks = [look if look in message else "..." for look in looks]
        return Part(data, *looks)

    links = []
    for each in found:  # grows as links are discovered
        message = _shown(str, each)
        group = None
        if isinstance(each, BaseExceptionGroup):
            group = each.message, tuple(map(index, each.exceptions))
        notes = vars(each).get("__notes__")
        link = Link(
            type_name=type(each).__name__,
            message=message,
            frames="".join(traceback.format_tb(each.__traceback__)),
            notes=tuple(_shown(str, note) for note in notes) if isinstance(notes, list | tuple) else (),
            cls=_pickled(type(each)),
            whole=_pickled(each) if _has_own_pickling(type(each)) else None,
            args=() if group else tuple(part(arg, message) for arg in _ARGS.__get__(each)),
            attributes=tuple((name, part(value, message)) for name, value in _attributes(each)),
            group=group,
            cause=None if each.__cause__ is None else index(each.__cause__),
            context=None if each.__context__ is None else index(each.__context__),
            suppress_context=each.__suppress_context__,
        )
        links.append(link)
    return PackedError(_formatted(error), tuple(links))


def text_of(error: BaseException) -> PackedError:
    """Describe an exception that will only ever be read."""
    return PackedError.of_text(type(error).__name__, _shown(str, error), _formatted(error))


def _formatted(error: BaseException) -> str:
    try:
        return "".join(traceback.format_exception(error))
    except Exception:  # its `__getattr__` is broken, so only its own frames and message can be had
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"Traceback (most recent call last):\n{frames}{type(error).__name__}: {_shown(str, error)}\n"


_ARGS: Any = vars(BaseException)["args"]


def _set(error: BaseException, name: str, value: object) -> None:
    """Set an attribute past any `__setattr__` or property that the class has."""
    for cls in type(error).__mro__:
        if isinstance(member := vars(cls).get(name), MemberDescriptorType | GetSetDescriptorType):
            member.__set__(error, value)
            return
    vars(error)[name] = value


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, but also for frozen classes."""
    vars(error).setdefault("__notes__", []).append(note)


class _Opener:
    def __init__(self, links: tuple[Link, ...]) -> None:
        self._links = links
        self._built: dict[int, BaseException | None] = {}
        self.refusals: dict[int, str] = {}

    def exception(self, index: int) -> BaseException:
        if index not in self._built:
            self._built[index] = None
            link = self._links[index]
            try:
                error, dropped = self._rebuild(link)
            except BaseException as reason:  # unpickling runs the task's code, which may even exit
                if isinstance(reason, KeyboardInterrupt):
                    raise
                self.refusals[index] = f"{type(reason).__name__}: {_shown(str, reason)}"
                error, dropped = RemoteError(f"{link.type_name}: {link.message}"), []
            vars(error)["__notes__"] = list(link.notes)
            if dropped:
                add_note(error, f"Dropped, because it could not be pickled: {', '.join(dropped)}")
            if index and link.frames:
                add_note(error, f"Raised in the task at:\n{link.frames.rstrip()}")
            self._built[index] = error
        if (built := self._built[index]) is None:
            raise ValueError("it refers to itself")
        return built

    def _rebuild(self, link: Link) -> tuple[BaseException, list[str]]:
        if link.cls is None:
            raise TypeError("its class cannot be pickled")
        cls = pickle.loads(link.cls)
        reason: Exception = ValueError("its message changed on the way")
        for way in (self._unpickle, self._assemble, self._imitate):
            try:
                error, dropped = way(cls, link)
            except Exception as failed:
                reason = failed
                continue
            if type(error) is cls and _ADDRESS.sub("", _shown(str, error)) == _ADDRESS.sub("", link.message):
                return error, dropped
        raise reason

    def _unpickle(self, cls: Any, link: Link) -> tuple[BaseException, list[str]]:
        """Use the class's own `__reduce__`, which knows state that is hidden from us."""
        if link.whole is None or link.group:
            return self._assemble(cls, link)
        error = pickle.loads(link.whole)
        missing = [(name, part) for name, part in link.attributes if not hasattr(error, name)]
        return error, self._fill(error, missing, imitate=False)

    def _assemble(self, cls: Any, link: Link, imitate: bool = False) -> tuple[BaseException, list[str]]:
        dropped = []
        error: BaseException
        if link.group:
            title, members = link.group
            error = BaseExceptionGroup.__new__(cls, title, [self.exception(member) for member in members])
        else:
            args = [self._value(part, imitate) for part in link.args]
            dropped = [f"args[{at}] ({arg!r})" for at, arg in enumerate(args) if isinstance(arg, _Lookalike)]
            base = next(base for base in cls.__mro__ if base.__module__ == "builtins" and _raisable(base))
            try:
                error = base.__new__(cls)
            except TypeError:  # several built-in bases, or an extension type
                error = cls.__new__(cls)
            _ARGS.__set__(error, tuple(args))
        return error, dropped + self._fill(error, list(link.attributes), imitate)

    def _imitate(self, cls: Any, link: Link) -> tuple[BaseException, list[str]]:
        """Keep the message when it quotes something that was lost, or that prints differently here."""
        return self._assemble(cls, link, imitate=True)

    def _fill(self, error: BaseException, attributes: list[tuple[str, Part]], imitate: bool) -> list[str]:
        dropped = []
        for name, part in attributes:
            value = self._value(part, imitate)
            lost = isinstance(value, _Lookalike)
            try:
                if imitate or not lost:
                    _set(error, name, value)
            except (AttributeError, TypeError):
                lost = True
            if lost:
                dropped.append(f"attribute {name!r}")
        return dropped

    def _value(self, part: Part, imitate: bool) -> object:
        if part.data is None:
            return _Lookalike(part)
        try:
            value = self.exception(part.data) if isinstance(part.data, int) else pickle.loads(part.data)
        except Exception:
            return _Lookalike(part)  # the caller names it as dropped
        if imitate and (part.as_repr not in ("...", repr(value)) or part.as_str not in ("...", str(value))):
            return _Lookalike(part)
        return value


def _raisable(cls: type) -> bool:
    return issubclass(cls, BaseException)


def unpack(packed: PackedError) -> tuple[BaseException, str | None]:
    """Rebuild an exception. If that fails, return a `RemoteError` and the reason."""
    opener = _Opener(packed.links)
    errors = [opener.exception(index) for index in range(len(packed.links))]
    for error, link in zip(errors, packed.links, strict=True):
        _set(error, "__cause__", None if link.cause is None else errors[link.cause])
        _set(error, "__context__", None if link.context is None else errors[link.context])
        _set(error, "__suppress_context__", link.suppress_context)
    return errors[0], opener.refusals.get(0)

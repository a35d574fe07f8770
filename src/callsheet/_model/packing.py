"""Carrying an exception to another process.

Plain pickling loses too much. It drops the traceback, the cause and the context. It fails altogether if one
attribute cannot be pickled. And it rebuilds the exception by calling its class with `args`, which raises, or
gives the wrong message, whenever the constructor takes other parameters.

So `pack` sends the whole traceback as text, which always arrives. Beside it goes a flat list of *links*: the
exception, and every other that it refers to as a cause, a context, a group's member, an argument or an
attribute. Links refer to each other by index, so a cycle or a very long chain needs no recursion. Each
argument and attribute is pickled by itself, so that one which cannot travel costs only itself.

`unpack` tries three ways to rebuild each link, and accepts the first result whose class and `str` are what
they were:

1. Unpickle it whole, if its class has its own way of pickling.
2. Make an instance without calling the constructor, and set the arguments and attributes.
3. Do the same, but put in a substitute that prints the same for each value that was lost or prints otherwise.

If none of them works, the link becomes a `RemoteError` with the original's text.
"""

import pickle
import re
import traceback
from collections.abc import Callable, Iterator
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from callsheet._model.failures import RemoteError
from callsheet._pickling.picklers import dumps_homeward

# A default `repr` shows an address, which differs in every process.
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
# Stands for the `repr` or `str` of a value that the exception's message does not quote.
_NOT_QUOTED = "..."
# The real slot, which a subclass may have hidden behind a property.
_ARGS: Any = vars(BaseException)["args"]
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
    """Its class, pickled. None if there is only text."""
    whole: bytes | None = None
    """The exception, pickled, if its class has its own way of doing that."""
    args: tuple[Part, ...] = ()
    attributes: tuple[tuple[str, Part], ...] = ()
    group: tuple[str, tuple[int, ...]] | None = None
    """An exception group's own message, and its members."""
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


class _Substitute:
    """Prints as a value that could not travel did, so that the exception's message survives."""

    def __init__(self, part: Part) -> None:
        self._part = part

    def __repr__(self) -> str:
        return self._part.as_repr

    def __str__(self) -> str:
        return self._part.as_str


def _shown(show: Callable[[object], str], value: object) -> str:
    """Call `str` or `repr`, which run the task's code and so may raise."""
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
            continue  # their fields have places of their own in a link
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
    return _shown(OSError.__str__, error).startswith("[Errno ")  # type: ignore[arg-type]


def _has_own_pickling(cls: type) -> bool:
    ways = {"__reduce__", "__reduce_ex__", "__setstate__"}
    return any(base.__module__ != "builtins" and ways & vars(base).keys() for base in cls.__mro__)


def pack(error: BaseException) -> PackedError:
    """Take an exception apart for the trip."""
    found = [error]
    indexes = {id(error): 0}

    def index(other: BaseException) -> int:
        """Return an exception's place among the links, and queue it to be packed if it is new."""
        if id(other) not in indexes:
            indexes[id(other)] = len(found)
            found.append(other)
        return indexes[id(other)]

    def part(value: object, message: str) -> Part:
        data = index(value) if isinstance(value, BaseException) else _pickled(value)
        as_repr = _shown(repr, value)
        as_str = _shown(str, value)
        # If the value itself travels, its text is needed only where the message quotes it.
        if data is not None and as_repr not in message:
            as_repr = _NOT_QUOTED
        if data is not None and as_str not in message:
            as_str = _NOT_QUOTED
        return Part(data, as_repr, as_str)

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


class _Unpacker:
    """Rebuilds links. Its ways of doing so each return an exception and the names of what it lacks."""

    def __init__(self, links: tuple[Link, ...]) -> None:
        self._links = links
        self._built: dict[int, BaseException | None] = {}
        """By index. None marks one that is still being built."""
        self.refusals: dict[int, str] = {}
        """Why each link that became a `RemoteError` could not be rebuilt."""

    def exception(self, index: int) -> BaseException:
        if index not in self._built:
            self._built[index] = None
            link = self._links[index]
            try:
                error, dropped = self._rebuild(link)
            except KeyboardInterrupt:
                raise
            except BaseException as reason:  # unpickling runs the task's code, which may even exit
                self.refusals[index] = f"{type(reason).__name__}: {_shown(str, reason)}"
                error = RemoteError(f"{link.type_name}: {link.message}")
                dropped = []
            vars(error)["__notes__"] = list(link.notes)
            if dropped:
                add_note(error, f"Dropped, because it could not be pickled: {', '.join(dropped)}")
            # A traceback cannot be rebuilt. The first link's frames are shown with the task's name and host.
            if index > 0 and link.frames:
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
            same_message = _ADDRESS.sub("", _shown(str, error)) == _ADDRESS.sub("", link.message)
            if type(error) is cls and same_message:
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
        """Build an instance without running its class's `__init__` or, if possible, its `__new__`."""
        dropped = []
        error: BaseException
        if link.group:
            title, members = link.group
            error = BaseExceptionGroup.__new__(cls, title, [self.exception(member) for member in members])
        else:
            args = [self._value(part, imitate) for part in link.args]
            for position, arg in enumerate(args):
                if isinstance(arg, _Substitute):
                    dropped.append(f"args[{position}] ({arg!r})")
            try:
                error = _built_in_base(cls).__new__(cls)
            except TypeError:  # several built-in bases, or an extension type
                error = cls.__new__(cls)
            _ARGS.__set__(error, tuple(args))
        return error, dropped + self._fill(error, list(link.attributes), imitate)

    def _imitate(self, cls: Any, link: Link) -> tuple[BaseException, list[str]]:
        """Keep the message when it quotes something that was lost, or that prints differently here."""
        return self._assemble(cls, link, imitate=True)

    def _fill(self, error: BaseException, attributes: list[tuple[str, Part]], imitate: bool) -> list[str]:
        """Set attributes. One that was lost is left out, unless the message needs its substitute."""
        dropped = []
        for name, part in attributes:
            value = self._value(part, imitate)
            lost = isinstance(value, _Substitute)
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
            return _Substitute(part)
        try:
            value = self.exception(part.data) if isinstance(part.data, int) else pickle.loads(part.data)
        except Exception:
            return _Substitute(part)  # the caller names it as dropped
        if imitate and not _prints_as_before(value, part):
            return _Substitute(part)
        return value


def _prints_as_before(value: object, part: Part) -> bool:
    return part.as_repr in (_NOT_QUOTED, repr(value)) and part.as_str in (_NOT_QUOTED, str(value))


def _built_in_base(cls: type) -> type[BaseException]:
    """Return the nearest built-in exception class, whose `__new__` needs no arguments."""
    return next(
        base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def unpack(packed: PackedError) -> tuple[BaseException, str | None]:
    """Rebuild an exception. If that fails, return a `RemoteError` and the reason."""
    unpacker = _Unpacker(packed.links)
    errors = [unpacker.exception(index) for index in range(len(packed.links))]
    # The chain is joined only now that every link exists, since it may run in a circle.
    for error, link in zip(errors, packed.links, strict=True):
        _set(error, "__cause__", None if link.cause is None else errors[link.cause])
        _set(error, "__context__", None if link.context is None else errors[link.context])
        _set(error, "__suppress_context__", link.suppress_context)
    return errors[0], unpacker.refusals.get(0)

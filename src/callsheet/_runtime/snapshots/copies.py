"""A copy of a dependency's value, so that the tasks which wait for it get it as it was returned.

The application is handed the same object by `await`, and may change it before those tasks start.
"""

import io
import pickle
from contextvars import ContextVar
from typing import Any

from callsheet._pickling.picklers import PROTOCOL, CodePickler
from callsheet.backends.wire.payloads import is_plain

_uncopied: ContextVar[list[object]] = ContextVar("_uncopied")


def private_copy(value: object) -> object:
    """Like `copy.deepcopy`, but as quick as pickle, and true to what the value will be in a worker."""
    if is_plain(value) or type(value) in (str, bytes):
        return value
    token = _uncopied.set([])
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Copier(file := io.BytesIO(), PROTOCOL, buffer_callback=buffers.append).dump(value)
        views = [buffer.raw() for buffer in buffers]
        return pickle.loads(
            file.getbuffer(), buffers=[each if each.readonly else bytearray(each) for each in views]
        )
    except Exception:
        return value  # pickling it for its task fails too, and that tells the user why
    finally:
        _uncopied.reset(token)


def _as_it_is(index: int) -> object:
    return _uncopied.get()[index]


class _Copier(CodePickler):
    def reduce_class(self, definition: Any) -> Any:
        if self.goes_by_name(definition):
            return NotImplemented
        _uncopied.get().append(definition)
        return _as_it_is, (len(_uncopied.get()) - 1,)

    reduce_function = reduce_class  # type: ignore[assignment]

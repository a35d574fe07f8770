"""Taking arrays, tensors and data frames apart for a fingerprint.

Their pickles will not do, since those hold addresses, padding and accidents of their layout in memory.
"""

import sys
from typing import Any

_BYTES_OF_AN_X87_NUMBER = 10


def parts_of_array(value: Any) -> tuple[object, memoryview] | None:
    """Return what describes an array, and its bytes. None for anything else."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy is None:
        return None
    if torch and isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_quantized:
        flat = value.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
        of_tensor = type(value), str(value.dtype), tuple(value.shape), value.requires_grad
        return of_tensor, memoryview(flat.numpy())
    if type(value) is getattr(sys.modules.get("pandas"), "DataFrame", None):
        # pandas joins columns into blocks whenever it sees fit, so the columns are taken one by one.
        columns = [value.iloc[:, at].array for at in range(value.shape[1])]
        labels = value.index, value.columns, value.attrs, value.flags.allows_duplicate_labels
        return (type(value), labels, columns), memoryview(b"")
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return None
    array = numpy.asarray(value)
    # A mask or a unit is not among the array's bytes. A map of a file counts for its contents.
    extras = None if isinstance(value, numpy.memmap) else getattr(value, "__dict__", None)
    description: tuple[object, ...] = type(value), repr(array.dtype), array.shape, extras
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        description += ("F",)  # the one layout that a pickle keeps, and that a task can therefore see
    if array.dtype.names:  # there may be gaps between the fields
        return (description, [array[name] for name in array.dtype.names]), memoryview(b"")
    if array.dtype.hasobject or not array.size:
        return (description, array.tolist()), memoryview(b"")
    data = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)
    if array.dtype.char in "gG" and numpy.finfo(numpy.longdouble).nmant == 63:  # the rest is padding
        data = data.reshape(-1, numpy.dtype("g").itemsize)[:, :_BYTES_OF_AN_X87_NUMBER].reshape(-1)
    return description, memoryview(data)

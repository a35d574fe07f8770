"""A digest of what a function does: not of where it stands, how it is laid out, or its docstrings.

A script's functions are described by their bytecode, since that is what travels, and their source may have
been edited since or may never have been in a file.
"""

import dis
import inspect
from bisect import bisect_left
from functools import lru_cache
from types import CodeType

from callsheet._record.fingerprint.digests import of_text

_WITHOUT_EFFECT = frozenset({"NOP", "EXTENDED_ARG", "CACHE", "NOT_TAKEN"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_WITH_NAMES = frozenset(dis.hasname + dis.haslocal + dis.hasfree)
_SAID_OF_A_CLASS = ("__doc__", "__firstlineno__")
_KINDS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
) | inspect.CO_ASYNC_GENERATOR


@lru_cache(maxsize=4096)
def of_bytecode(code: CodeType) -> str:
    # A docstring shifts the numbers of the other constants, and so of the offsets. Both are spelled out.
    steps: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        if (
            step.opname == "STORE_NAME"
            and step.argval in _SAID_OF_A_CLASS
            and steps[-1].opname.startswith("LOAD_")
        ):
            steps.pop()
        elif step.opname not in _WITHOUT_EFFECT:
            steps.append(step)
    offsets = [step.offset for step in steps]
    lines = []
    for step in steps:
        if step.opcode in _JUMPS:
            lines.append(f"{step.opname} {bisect_left(offsets, step.argval)}")
        elif step.opcode in dis.hasconst:
            lines.append(f"{step.opname} {_constant(code.co_consts[step.arg or 0])}")
        else:
            lines.append(f"{step.opname} {step.argrepr if step.opcode in _WITH_NAMES else step.arg}")
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        start, end, target = (bisect_left(offsets, each) for each in entry[:3])
        if start < end:
            lines.append(f"except {start} {end} {target} {entry.depth} {entry.lasti}")
    count = code.co_argcount + code.co_kwonlyargcount
    signature = code.co_varnames[:count], code.co_argcount, code.co_posonlyargcount, code.co_flags & _KINDS
    return of_text(repr((signature, lines)))


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return of_bytecode(value)
    if isinstance(value, tuple | frozenset):
        members = list(map(_constant, value))
        return f"{type(value).__name__}{members if isinstance(value, tuple) else sorted(members)}"
    return hex(value) if type(value) is int else repr(value)

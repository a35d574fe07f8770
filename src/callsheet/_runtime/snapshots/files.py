"""A task's `Files`, worked out from its options and, if it has a key, from the words that it is given."""

import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from callsheet._model import named_files
from callsheet._model.files import RANK, Files, Use
from callsheet._model.named_files import Word, as_names
from callsheet._model.options import NO_OPTIONS, Options
from callsheet._model.reference import PutReference
from callsheet._model.tasks import Command


def files_of_command(command: Command[Any], record: str | None) -> Files | None:
    """`record` is the record's folder if the task has a key, and otherwise None."""
    options, argv, stdin = command._options, command.argv, command.stdin
    if record is None or options.inputs == ():
        return _files(options, record, {})
    own = {name: value for name, value in (options.env or {}).items() if value is not None}
    variables: Mapping[str, str] = ChainMap(own, os.environ)
    named = as_names(named_files.in_command(argv, variables), options.directory or "")
    if options.inputs:  # these replace the search for data, but code counts as a function's does
        named = {name: use for name, use in named.items() if use is Use.CODE}
    elif isinstance(stdin, os.PathLike):  # which is relative to the application's directory
        named |= as_names([(os.fspath(stdin), Use.READ)], "")
    return _files(options, record, named)


_NUMBERS = frozenset({int, float, bool})


def files_of_call(
    fn: object, values: Sequence[object], options: Options, record: str | None, has_handles: bool
) -> Files | None:
    has_only_numbers = type(fn) is FunctionType and _NUMBERS.issuperset(map(type, values))
    if record is None or options.inputs is not None or has_only_numbers:
        return None if options is NO_OPTIONS else _files(options, record, {})
    named = as_names(named_files.in_arguments(fn, values), options.directory or "")
    return _files(options, record, named, more_to_come=has_handles)


def paths_in(puts: Iterable[PutReference]) -> list[list[str]]:
    """Return what to search in place of the values that a task gets from `put`."""
    return [put._snapshot.paths for put in puts]


def _files(
    options: Options, record: str | None, named: dict[str, Use], more_to_come: bool = False
) -> Files | None:
    if not (named or more_to_come or options.has_files):
        return None
    directory = options.directory or ""
    if record is not None and options.inputs != ():
        named |= as_names(_redirections(options), directory)
    return Files(
        os.getcwd(),
        directory,
        options.workdir is not None,
        options.inputs or (),
        options.outputs or (),
        options.stdout,
        options.stderr,
        record,
        named,
        takes_values=more_to_come,
    )


def _redirections(options: Options) -> Iterator[Word]:
    for path in filter(None, (options.stdout, options.stderr)):
        for rank in range(options.size if RANK in path else 1):
            yield path.replace(RANK, str(rank)), Use.WRITTEN

"""The words of a task that may be files, for a task with a key that declares no inputs.

This only reads text, since it runs on the application's loop. The task's host finds out which of the words
are files. A word too many costs one `stat`, and a word too few may cost a stale result, so it guesses freely.
"""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from string import Template
from typing import Any, TypeAlias

from callsheet._model.files import Files, Use, is_pattern

Word: TypeAlias = tuple[str, Use]

_LONGEST_PATH = 4095  # Linux's limit
_NOT_ON_A_DISK = re.compile(r"/(?:proc|sys|dev(?!/shm))/")
SHELL = re.compile(r"(?:a|ba|da|k|z|c|tc)?sh")
_INTERPRETER = re.compile(
    rf"{SHELL.pattern}|(?:python|pypy|perl|ruby|lua|php|tclsh)[\d.]*|R|Rscript|julia|node|java|octave|gnuplot"
    r"|source|\."
)
_NO_SCRIPT = frozenset({"-c", "-e", "-m"})  # the code follows as text, or as a module's name
_WRAPPERS = frozenset({"env", "exec", "nice", "nohup", "time", "do", "then", "else", "if", "!", "{"})
_ASSIGNMENT = re.compile(r"\w+=")
_SEPARATORS = frozenset(";&|()`\n")
_REDIRECTIONS = {"<": Use.READ, ">": Use.WRITTEN}
# `shlex` refuses a line with a lone quote, as a comment or a here-document may have. This passes over it.
_TOKEN = re.compile(r"""(?:[^\s;&|<>()`'"\\]|\\.|'[^']*+'|"(?:[^"\\]|\\.)*+")++|>+&?|[;&|<()`\n]""", re.S)
_QUOTING = re.compile(r"""['"\\]""")


def in_arguments(fn: object, values: Iterable[object]) -> list[Word]:
    """Search the arguments of a call, those that a `partial` binds, and one level down in containers."""
    words: list[Word] = []
    while isinstance(fn, partial):
        values = (*values, *fn.args, *fn.keywords.values())
        fn = fn.func
    for value in values:
        members: Iterable[Any]
        if isinstance(value, dict):
            members = (*value, *value.values())
        else:
            members = value if isinstance(value, list | tuple | set | frozenset) else (value,)
        words += [(os.fsdecode(each), Use.ANY) for each in members if isinstance(each, str | os.PathLike)]
    return words


def in_argv(argv: Sequence[str], variables: Mapping[str, str]) -> Iterator[Word]:
    """Search one program's words. `variables` are for a shell line among them."""
    start = 0
    while start < len(argv) - 1 and (argv[start] in _WRAPPERS or _ASSIGNMENT.match(argv[start])):
        start += 1
    program = os.path.basename(argv[start])
    script_follows = _INTERPRETER.fullmatch(program) is not None
    for position, word in enumerate(argv):
        if position == start:
            if os.sep in word:  # else it is found on PATH, and belongs to the system
                yield word, Use.CODE
        elif position > start and is_shell_line(program, argv[position - 1]):
            yield from in_shell_line(word, variables)
        elif position > start and script_follows and not word.startswith("-"):
            yield word, Use.CODE
            script_follows = False
        else:
            yield word, Use.ANY
            if "=" in word:
                yield from ((word.partition("=")[2], Use.ANY), (word.rpartition("=")[2], Use.ANY))
        if position > start and (word in _NO_SCRIPT or is_shell_line(program, word)):
            # `sh -e script` is an option of the shell's own.
            script_follows = script_follows and word == "-e" and SHELL.fullmatch(program) is not None


def is_shell_line(program: str, option: str) -> bool:
    """Whether the word after this option is text that a shell will read."""
    return option.endswith("c") and bool(re.fullmatch(r"-[a-z]+", option) and SHELL.fullmatch(program))


def in_shell_line(line: str, variables: Mapping[str, str]) -> Iterator[Word]:
    directory = ""
    for argv, others in _simple_commands(line, variables):
        if len(argv) == 2 and argv[0] == "cd":
            directory = os.path.join(directory, argv[1])
            continue
        for word, use in (*(in_argv(argv, variables) if argv else ()), *others):
            yield word, use  # also after a `cd`, which may have been in a subshell
            if directory:
                yield under(directory, word, use), use


def _simple_commands(line: str, variables: Mapping[str, str]) -> Iterator[tuple[list[str], list[Word]]]:
    """Yield each command's words, and apart from them its redirections and patterns."""
    argv: list[str] = []
    others: list[Word] = []
    redirection = None
    for token in _TOKEN.findall(line + "\n"):
        if token in _SEPARATORS:
            yield argv, others
            argv, others = [], []
        elif token[0] in _REDIRECTIONS:
            redirection = _REDIRECTIONS[token[0]]
        else:
            word = _expanded(token, variables)
            if redirection is not None:
                others.append((word, redirection))
                redirection = None
                continue
            argv.append(word)
            if is_pattern(word) and not token.endswith(("'", '"')):
                others.append((word, Use.PATTERN))


def _expanded(token: str, variables: Mapping[str, str]) -> str:
    word = "".join(shlex.split(token)) if _QUOTING.search(token) and len(token) <= _LONGEST_PATH else token
    if "$" in word and not token.startswith("'"):
        word = Template(word).safe_substitute(variables)
    return os.path.expanduser(word) if token.startswith("~") else word


def under(directory: str, word: str, use: Use) -> str:
    return os.path.join(glob.escape(directory) if use is Use.PATTERN else directory, word) if word else ""


def as_names(words: Iterable[Word], directory: str) -> dict[str, Use]:
    """Return the words that could be paths, each once, and relative to the application's directory."""
    names: dict[str, Use] = {}
    for word, use in words:
        if 0 < len(word) <= _LONGEST_PATH and "\0" not in word and not _NOT_ON_A_DISK.match(word):
            name = under(directory, word, use) if directory else word
            earlier = names.get(name, Use.ANY)
            if earlier is Use.ANY:
                names[name] = use
            elif use not in (Use.ANY, earlier):
                names[name] = Use.ANY  # as when one command of a line writes it, and the next reads it
    return names


def with_values(files: Files, values: Iterable[object]) -> Files:
    """Add the files that a task is given by its dependencies, which often return what they have written."""
    if not files.takes_values:
        return files
    named = as_names(in_arguments(None, values), files.directory) | dict(files.named or {})
    return files._replace(named=named, takes_values=False)

"""Lines that need no shell. Starting one takes longer than a small program does.

Such a line is only a program and its words, with nothing that a shell would expand, and perhaps one `>`.
Whenever there is any doubt, the shell gets the line.
"""

import os
import re
import shutil
from functools import lru_cache
from typing import NamedTuple

_PLAIN = re.compile(r"([\w@%+:,./-]+(?: +[\w@%+=:,./-]+)*)(?: +> *([\w@%+=:,./-]+))?", re.ASCII)
# Programs of these names exist, but a shell would use its own command, which differs. So do all its keywords.
_BUILT_IN = frozenset(
    [
        "alias",
        "bg",
        "bind",
        "builtin",
        "caller",
        "cd",
        "command",
        "declare",
        "dirs",
        "disown",
        "enable",
        "eval",
        "exec",
        "exit",
        "export",
        "fc",
        "fg",
        "getopts",
        "hash",
        "help",
        "history",
        "jobs",
        "kill",
        "let",
        "local",
        "logout",
        "printf",
        "pwd",
        "read",
        "set",
        "shift",
        "source",
        "test",
        "time",
        "times",
        "trap",
        "type",
        "ulimit",
        "umask",
        "unalias",
        "unset",
        "wait",
    ]
)
# These differ only in their options.
_ALIKE_WITHOUT_OPTIONS = frozenset({"echo", "true", "false"})
_PROGRAMS_KEPT = 1024


class PlainLine(NamedTuple):
    argv: list[str]
    stdout: str | None


def as_plain(line: str) -> PlainLine | None:
    """Return what a shell would do with the line, or None if it must take a shell to tell."""
    if (match := _PLAIN.fullmatch(line)) is None:
        return None
    program, *arguments = argv = match[1].split()
    if program in _ALIKE_WITHOUT_OPTIONS and arguments and arguments[0].startswith("-"):
        return None
    stdout = match[2]
    if stdout is not None and stdout != os.devnull and not _is_an_ordinary_target(stdout):
        return None
    return PlainLine(argv, stdout) if _is_a_program(program) else None


def _is_an_ordinary_target(path: str) -> bool:
    """Unlike the option `stdout`, a shell makes no folder for a file, and waits for a named pipe's reader."""
    return os.path.isfile(path) or (not os.path.exists(path) and os.path.isdir(os.path.dirname(path) or "."))


@lru_cache(maxsize=_PROGRAMS_KEPT)
def _is_a_program(name: str) -> bool:
    # bash reads the file that BASH_ENV names, and takes functions from the environment.
    if name in _BUILT_IN or "BASH_ENV" in os.environ or f"BASH_FUNC_{name}%%" in os.environ:
        return False
    return shutil.which(name) is not None

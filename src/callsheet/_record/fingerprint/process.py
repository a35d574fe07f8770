"""What a task's code reads of the command line and the environment.

A script's options usually reach a fingerprint as the variables that hold them. That fails when the task's own
code parses the command line, or when the script passes an option on through `os.environ`.

Inherited environment variables are left out, since many differ from one login or batch job to the next.
"""

import os
import sys
from collections.abc import Sequence
from functools import cache
from operator import eq

from callsheet._pickling.bytecode import Uses
from callsheet._pickling.guards import Guard
from callsheet._record.fingerprint.digests import of_text

ENVIRONMENT = "os.environ"
"""How the name of an environment variable begins in a fingerprint."""


def read_from_the_process(code: Sequence[Uses], guard: Guard) -> dict[str, str]:
    """Return digests by name of what some code may read. The guard is made to fail when one changes."""
    found = {}
    if any(uses.reads_the_command_line for uses in code):
        guard.equal_list(sys, "argv")
        found["sys.argv"] = of_text(repr(sys.argv[1:]))
    if any(uses.reads_the_environment for uses in code):
        # Its own dictionary is far quicker to compare than `os.environ` is.
        variables = os.environ._data  # type: ignore[attr-defined]
        guard.equal(eq, variables, dict(variables))
        for name in {name for name, _ in os.environ.items() ^ _inherited().items()}:
            # The function that spells the name need not be the one that looks it up.
            if any(name in uses.strings for uses in code):
                found[f"{ENVIRONMENT}[{name!r}]"] = of_text(repr(os.environ.get(name)))
    return found


@cache
def _inherited() -> dict[str, str]:
    """Return the environment with which the process started. `putenv` does not change this file."""
    with open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in pairs if name}

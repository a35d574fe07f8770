"""The command line of a new interpreter that has this one's flags, and can import what it can.

It calls a module's `main`, and never runs the application's own main module again. The import path goes on
the command line, since PYTHONPATH would be seen by every task.
"""

import os
import sys

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from {} import main; main(sys.argv[1])"


def python_argv(module: str, argument: str) -> list[str]:
    import subprocess  # which an agent seldom needs

    # -u also turns off the C library's buffers, so that output survives a hard exit.
    flags = ["-u", *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():  # of which that knows only some
        flags += ["-X", name if value is True else f"{name}={value}"]
    path = [os.path.abspath(entry) for entry in sys.path]
    return [sys.executable, *flags, "-c", _BOOT.format(module), argument, *path]

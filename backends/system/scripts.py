"""Scripts without a `#!` line. The kernel will not execute one, but every shell hands it to `sh`."""

import os
import shutil
from collections.abc import Mapping, Sequence

_SAMPLE_BYTES = 128  # as much as dash and bash look at


def lacks_interpreter(path: str) -> bool:
    """Whether it is an executable file of text that does not name its interpreter."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK | os.X_OK)):
        return False
    with open(path, "rb") as file:
        first_line = file.readline(_SAMPLE_BYTES)
    return not first_line.startswith((b"#!", b"\x7fELF")) and b"\0" not in first_line


def through_shell(path: str, argv: Sequence[str]) -> tuple[str, ...]:
    """Return the command line that runs such a script, which was found at `path`."""
    return "/bin/sh", "--", path, *argv[1:]


def executable_argv(argv: Sequence[str], env: Mapping[str, str], cwd: str) -> Sequence[str]:
    """Return `argv` as the kernel can execute it, for a caller that cannot try it first."""
    path: str | None = argv[0]
    if os.sep not in argv[0]:
        folders = [os.path.join(cwd, folder) for folder in os.get_exec_path(env)]
        path = shutil.which(argv[0], path=os.pathsep.join(folders))
    if path is not None and lacks_interpreter(os.path.join(cwd, path)):
        return through_shell(path, argv)
    return argv

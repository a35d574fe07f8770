"""Having Dragon make its lock on calls to its node, before the process has freed much memory.

Dragon 0.15 makes that lock when it first needs one, in memory from `malloc` that it does not clear. If the
bytes there happen to be all 1, as those of a freed array of True are, it takes the lock for one that is in
use, and the call fails with DRAGON_LOCK_ALREADY_INITD. It keeps that memory, so each further try gets other.

This does not import Dragon, which would take up the identity that a task may mean for a child process.
"""

import ctypes
import importlib.util
import os

_MAKE_LOCK = "_Z19init_ls_return_lockv"  # `init_ls_return_lock()`, which returns 0 once there is one
_TRIES = 10_000  # each uses up 272 bytes


def make_lock() -> None:
    """If it cannot be made now, Dragon tries again at its first call, and raises the reason there."""
    spec = importlib.util.find_spec("dragon")
    if spec is None or spec.origin is None:
        return
    library = os.path.join(os.path.dirname(spec.origin), "lib", "libdragon.so")
    if os.path.exists(library) and (make := getattr(ctypes.CDLL(library), _MAKE_LOCK, None)):
        for _ in range(_TRIES):
            if make() == 0:
                return

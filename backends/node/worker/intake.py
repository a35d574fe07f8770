"""What a worker lends to a service, which takes its calls in place of the worker's own loop."""

import select
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from callsheet.backends.node.worker.direct import DirectEnd


class Intake(NamedTuple):
    queue: deque[Any]
    """The messages that have arrived."""
    listen: Callable[[], object]
    """Blocks until more have."""
    tickets: int
    unread: "select.poll"
    """Tells whether the worker's pipes hold anything."""
    direct: DirectEnd
    wait_for: Callable[["select.poll"], None]

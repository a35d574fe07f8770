"""What `run` and `batch` have in common: the signals that stop them, what they retry, and exit statuses."""

import signal

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
RETRIED = ("raised", "exited", "crashed", "timeout", "stalled", "output")
# As timeout(1) and the shells have them
TIMED_OUT, NOT_EXECUTABLE, NOT_FOUND, BY_SIGNAL = 124, 126, 127, 128

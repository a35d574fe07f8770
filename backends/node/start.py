"""Starting and ending a node agent on this machine."""

import fcntl
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Mapping

from callsheet._model.lines import decode
from callsheet._model.settings import Settings
from callsheet.backends.system import linux
from callsheet.backends.system.python import python_argv


def _off_standard_streams(sock: socket.socket) -> socket.socket:
    """A daemon may have closed descriptors 0 to 2, and what it prints must not end up in the link."""
    with sock:
        return socket.socket(fileno=fcntl.fcntl(sock, fcntl.F_DUPFD_CLOEXEC, 3))


class AgentProcess:
    """An agent and the socket to it. The socket ends only when the agent and all it started are dead."""

    def __init__(
        self, host: str, settings: Settings, remote: bool = False, env: Mapping[str, str] | None = None
    ) -> None:
        """With `remote`, variables that belong to a host come from `env`, not from the application."""
        self._tail_bytes = settings.stderr_tail_bytes
        self._errors = open(linux.open_memory_file("callsheet-agent"), "w+b")  # noqa: SIM115
        try:
            self.socket, theirs = map(_off_standard_streams, socket.socketpair())
        except OSError:
            self._errors.close()
            raise
        with theirs:
            config = pickle.dumps((theirs.fileno(), os.getpid(), host, settings, remote)).hex()
            try:
                self._keeper = subprocess.Popen(
                    python_argv("callsheet.backends.node.agent.watchdog", config),
                    stdin=subprocess.DEVNULL,
                    stdout=self._errors,
                    stderr=self._errors,
                    env=env,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # a Ctrl-C is the application's to act on
                )
            except OSError:
                self.socket.close()
                self._errors.close()
                raise

    def kill(self) -> None:
        """Have the keeper kill the agent and everything below it."""
        self._keeper.send_signal(signal.SIGHUP)
        self._keeper.send_signal(signal.SIGCONT)

    def wait(self, timeout: float) -> str:
        """Wait for the end, and return how it came."""
        try:
            code = self._keeper.wait(timeout)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
            code = self._keeper.wait()
        with self._errors:
            self._errors.seek(max(0, os.fstat(self._errors.fileno()).st_size - self._tail_bytes))
            said = decode(self._errors.read()).strip()
        return said or (f"killed by signal {-code}" if code < 0 else f"exited with code {code}")

"""Making a worker process, and the descriptors between it and the agent."""

import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple, NoReturn

from callsheet.backends.node.worker import worker
from callsheet.backends.node.worker.descriptors import Inheritance, WorkerEnds
from callsheet.backends.node.worker.journal import create_journal
from callsheet.backends.node.worker.setup import Profile
from callsheet.backends.system import linux
from callsheet.backends.system.python import python_argv

# The loader, the C library and the interpreter read these only as a process starts.
_READ_AT_START = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LC_", "LANG")


class AgentEnds(NamedTuple):
    pid: int
    channel: socket.socket
    tickets_in: int
    tickets_out: int
    ask: int
    stdout: int
    stderr: int
    answers: int
    faults: int
    journal: int


def fork_worker(profile: Profile, inheritance: Inheritance) -> AgentEnds:
    worker.runner_for(profile)  # imported once here, and not in every worker
    with ExitStack() as theirs, ExitStack() as ours:

        def pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
            ends = os.pipe()
            for owner, fd in zip((reader, writer), ends, strict=True):
                owner.callback(os.close, fd)
                os.set_blocking(fd, owner is not ours)
            return ends

        mine, workers = socket.socketpair()
        ours.enter_context(mine)
        theirs.enter_context(workers)
        tickets, ask = pipe(ours, ours), pipe(theirs, ours)
        outward = [pipe(ours, theirs) for _ in range(4)]
        ours.callback(os.close, journal := create_journal())
        read_ends = tuple(read for read, _ in outward)
        write_ends = tuple(write for _, write in outward)
        ends = WorkerEnds._make([workers.fileno(), tickets[0], ask[0], *write_ends, *read_ends, journal])
        # Blocked until the child has handlers of its own, or it would ring the agent's wakeup pipe.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            pid = os.fork()
            if pid == 0:
                _become_worker(ends, profile, inheritance)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        ours.pop_all()
    return AgentEnds._make([pid, mine, *tickets, ask[1], *read_ends, journal])


def _start_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


def _become_worker(ends: WorkerEnds, profile: Profile, inheritance: Inheritance) -> NoReturn:
    try:
        gc.freeze()  # collecting the agent's objects would close descriptors that are no longer theirs
        signal.set_wakeup_fd(-1)
        os.dup2(ends.stdout, 1)
        os.dup2(ends.stderr, 2)
        kept = [2, *sorted(ends), 1 + max(map(int, os.listdir("/proc/self/fd")))]
        for below, above in pairwise(kept):
            if above > below + 1:
                os.closerange(below + 1, above)
        if profile.setup.is_program or _start_variables(profile.env) == _start_variables(os.environ):
            worker.serve(ends, profile, inheritance)
        config = linux.open_memory_file("callsheet-worker")
        os.pwrite(config, pickle.dumps((ends, profile, inheritance)), 0)
        for fd in (*ends, config):
            os.set_inheritable(fd, True)
        os.execve(sys.executable, python_argv(worker.__name__, str(config)), profile.env)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)

"""Making a worker process, and the descriptors between it and the agent.

A worker is a fork of the agent, which is many times quicker than starting a new interpreter.
That is safe because the agent has one thread and has run no user code. Only a task whose variables must be
there from the start of its process gets a new interpreter.
"""

import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple, NoReturn

from callsheet.backends.node.worker import worker
from callsheet.backends.node.worker.descriptors import Inheritance, WorkerDescriptors
from callsheet.backends.node.worker.journal import create_journal
from callsheet.backends.node.worker.setup import ResolvedSetup
from callsheet.backends.system import limits, linux, processes
from callsheet.backends.system.python import python_argv

# The loader, the C library and the interpreter read these only as a process starts.
_READ_AT_START = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LC_", "LANG")


class AgentDescriptors(NamedTuple):
    """The agent's side of `WorkerDescriptors`."""

    tickets_in: int
    tickets_out: int
    questions: int
    stdout: int
    stderr: int
    answers: int
    faults: int
    journal: int


class _Pipe(NamedTuple):
    read: int
    write: int


def fork_worker(
    resolved: ResolvedSetup, inheritance: Inheritance
) -> tuple[int, socket.socket, AgentDescriptors]:
    worker.runner_for(resolved)  # imported once here, and not in every worker
    return connect_worker(lambda descriptors: _fork(descriptors, resolved, inheritance))


def connect_worker(start: Callable[[WorkerDescriptors], int]) -> tuple[int, socket.socket, AgentDescriptors]:
    """Return the new worker's process id, the socket to it, and the agent's other descriptors for it."""
    # The agent closes what is the worker's in any case, and its own too if something fails.
    with ExitStack() as workers, ExitStack() as agents:

        def pipe(reader: ExitStack, writer: ExitStack) -> _Pipe:
            made = _Pipe(*os.pipe())
            for owner, fd in ((reader, made.read), (writer, made.write)):
                owner.callback(os.close, fd)
                os.set_blocking(fd, owner is workers)
            return made

        agents_socket, workers_socket = socket.socketpair()
        agents.enter_context(agents_socket)
        workers.enter_context(workers_socket)
        tickets = pipe(reader=agents, writer=agents)  # the worker reads it too
        questions = pipe(reader=workers, writer=agents)
        stdout, stderr, answers, faults = (pipe(reader=agents, writer=workers) for _ in range(4))
        journal = create_journal()
        agents.callback(os.close, journal)
        writing = (stdout.write, stderr.write, answers.write, faults.write)
        reading = (stdout.read, stderr.read, answers.read, faults.read)
        descriptors = WorkerDescriptors(
            workers_socket.fileno(), tickets.read, questions.read, *writing, *reading, journal
        )
        pid = start(descriptors)
        agents.pop_all()
    kept = AgentDescriptors(tickets.read, tickets.write, questions.write, *reading, journal)
    return pid, agents_socket, kept


def _fork(descriptors: WorkerDescriptors, resolved: ResolvedSetup, inheritance: Inheritance) -> int:
    # Blocked until the child has handlers of its own, or it would ring the agent's wakeup pipe.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if (pid := os.fork()) == 0:
            _become_worker(descriptors, resolved, inheritance)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _become_worker(
    descriptors: WorkerDescriptors, resolved: ResolvedSetup, inheritance: Inheritance
) -> NoReturn:
    try:
        gc.freeze()  # collecting the agent's objects would close descriptors that are no longer theirs
        limits.restore()
        processes.forget_parents_state()
        signal.set_wakeup_fd(-1)
        os.dup2(descriptors.stdout, 1)
        os.dup2(descriptors.stderr, 2)
        _close_all_but(descriptors)
        if resolved.setup.is_program or _start_variables(resolved.env) == _start_variables(os.environ):
            worker.serve(descriptors, resolved, inheritance)
        config = linux.open_memory_file("callsheet-worker")
        os.pwrite(config, pickle.dumps((descriptors, resolved, inheritance)), 0)
        for fd in (*descriptors, config):
            os.set_inheritable(fd, True)
        os.execve(sys.executable, python_argv(worker.__name__, str(config)), resolved.env)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # never back into the agent's loop


def _close_all_but(descriptors: WorkerDescriptors) -> None:
    """A worker that held the link, or another worker's pipe, would keep its end from being seen."""
    for below, above in pairwise([2, *sorted(descriptors)]):
        if above > below + 1:
            os.closerange(below + 1, above)
    # The size of the table, since listing its entries would make each fork slower than the one before.
    with open("/proc/self/status", "rb") as status:
        _, _, rest = status.read().partition(b"\nFDSize:")
    os.closerange(max(descriptors) + 1, int(rest.split()[0]))


def _start_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}

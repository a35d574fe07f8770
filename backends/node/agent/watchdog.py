"""The agent's parent. It does nothing but outlive the agent and kill whatever that leaves.

An agent that is killed, by the kernel for want of memory for instance, cannot end its tasks. Their
processes would pass to init, where nobody could tell them from any others. The watchdog is a subreaper, so
they pass to it instead. It holds the agent's link open until they are dead, and so the application may take
the end of the link to mean that nothing is left.

Each watches the other: if the watchdog is killed, the agent sees a pipe close and kills everything itself.
An agent that is stopped or stuck cannot see the application go, so the watchdog looks out for that too.
"""

import gc
import os
import pickle
import select
import signal
import sys
import time
from typing import NoReturn

from callsheet.backends.system import linux
from callsheet.backends.system.processes import ignore_job_signals, kill_descendants

KILL_AGENT = signal.SIGHUP
"""Asks the watchdog to kill the agent. Only a parent knows that a process id is still its child's."""

_AWAITED = {signal.SIGCHLD, KILL_AGENT}
_LONGEST_WAIT = 3600.0  # `poll` cannot take a number of any size


def argument(link: int, parent: int, patience: float, config: object) -> str:
    """Return the argument of `main`. `patience` is how long the agent has to exit once its parent has gone.

    The numbers stand apart from the `AgentConfig`, since loading that would make the watchdog larger.
    """
    return f"{link},{parent},{patience},{pickle.dumps(config).hex()}"


def main(argument: str) -> NoReturn:
    link, parent, patience, config = argument.split(",")
    gc.disable()  # until the agent has loaded: imports leave no garbage, and the first task waits for them
    ignore_job_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the application may have left it ignored
    signal.pthread_sigmask(signal.SIG_SETMASK, _AWAITED)  # blocked, until there is a pipe to note them in
    linux.adopt_orphans()
    watchdog_pipe, held_open = os.pipe()
    agent = os.fork()
    if agent == 0:
        _become_agent(config, watchdog_pipe, held_open)
    status = _wait_for(agent, int(link), int(parent), float(patience))
    kill_descendants()
    if os.WIFSIGNALED(status):
        from callsheet.backends.system.cgroups import remove_groups_of  # which an agent does for itself

        remove_groups_of(agent)
        print(f"killed by {signal.Signals(os.WTERMSIG(status)).name}", file=sys.stderr)
    os._exit(1 if status else 0)


def _become_agent(pickled_config: str, watchdog_pipe: int, held_open: int) -> NoReturn:
    try:
        os.close(held_open)
        os.setsid()  # no one signal to a group takes both, and no task can stop on the terminal
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        linux.signal_at_parent_death(signal.SIGCONT)  # so that even if it is stopped, it sees the pipe close
        # Only after the fork, so that the watchdog stays too small for the kernel to pick it for a kill.
        from callsheet.backends.node.agent.agent import Agent
        from callsheet.backends.node.agent.machine import Machine

        config = pickle.loads(bytes.fromhex(pickled_config))
        os.set_inheritable(config.link, False)
        gc.freeze()
        gc.enable()
        os.dup(config.link)  # held until exit: the application takes the link's end to mean that all is dead
        Agent(config, Machine(config.settings)).serve(watchdog_pipe)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _wait_for(agent: int, link: int, parent: int, patience: float) -> int:
    """Return the agent's wait status."""
    signals, poller = _pipe_of_signals(), select.poll()
    poller.register(signals, select.POLLIN)
    poller.register(link, select.POLLRDHUP)
    kill_at = None  # set once the parent has gone
    try:
        poller.register(linux.open_pidfd(parent), select.POLLIN)  # a fork of it may hold the link open
    except ProcessLookupError:
        kill_at = time.monotonic() + patience
    except OSError:
        pass  # the agent meets the same, and says so
    is_stopped = False
    while True:
        wait = None if kill_at is None else min(max(kill_at - time.monotonic(), 0), _LONGEST_WAIT) * 1000
        for fd, _ in poller.poll(wait):
            if fd != signals:
                poller.unregister(fd)
                kill_at = kill_at or time.monotonic() + patience
            elif KILL_AGENT in os.read(signals, select.PIPE_BUF):
                kill_at = time.monotonic()
        pid, status = os.waitpid(agent, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            return status
        is_stopped = os.WIFSTOPPED(status) if pid else is_stopped
        if kill_at is not None and (is_stopped or time.monotonic() >= kill_at):
            os.kill(agent, signal.SIGKILL)
            _, status = os.waitpid(agent, 0)
            return status


def _pipe_of_signals() -> int:
    """Return a pipe to which the number of each signal is written as it comes."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in _AWAITED:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reading

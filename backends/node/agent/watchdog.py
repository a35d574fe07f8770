"""The agent's parent. It does nothing but outlive the agent and kill whatever that leaves.

An agent that is killed, by the kernel for want of memory for instance, cannot end its tasks. Their
processes would pass to init, where nobody could tell them from any others. The watchdog is a subreaper, so
they pass to it instead. It holds the agent's link open until they are dead, and so the application may take
the end of the link to mean that nothing is left.

Each watches the other: if the watchdog is killed, the agent sees a pipe close and kills everything itself.
"""

import gc
import os
import pickle
import signal
import sys
from typing import NoReturn

from callsheet.backends.system import linux
from callsheet.backends.system.processes import ignore_job_signals, kill_descendants

KILL_AGENT = signal.SIGHUP
"""Asks the watchdog to kill the agent. Only a parent knows that a process id is still its child's."""

_AWAITED = {signal.SIGCHLD, KILL_AGENT}


def main(config: str) -> NoReturn:
    """`config` is a pickled `AgentConfig`, in hexadecimal."""
    gc.disable()  # until the agent has loaded: imports leave no garbage, and the first task waits for them
    ignore_job_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the application may have left it ignored
    signal.pthread_sigmask(signal.SIG_SETMASK, _AWAITED)  # blocked, so that `sigwait` misses none
    linux.adopt_orphans()
    watchdog_pipe, held_open = os.pipe()
    agent = os.fork()
    if agent == 0:
        _become_agent(config, watchdog_pipe, held_open)
    status = _wait_for(agent)
    kill_descendants()
    if os.WIFSIGNALED(status):
        print(f"killed by {signal.Signals(os.WTERMSIG(status)).name}", file=sys.stderr)
    os._exit(1 if status else 0)


def _become_agent(pickled_config: str, watchdog_pipe: int, held_open: int) -> NoReturn:
    try:
        os.close(held_open)
        os.setsid()  # no one signal to a group takes both, and no task can stop on the terminal
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # Only after the fork, so that the watchdog stays too small for the kernel to pick it for a kill.
        from callsheet.backends.node.agent.agent import Agent

        config = pickle.loads(bytes.fromhex(pickled_config))
        os.set_inheritable(config.link, False)
        gc.freeze()
        gc.enable()
        Agent(config, watchdog_pipe).serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _wait_for(agent: int) -> int:
    """Return the agent's wait status."""
    while True:
        if signal.sigwait(_AWAITED) == KILL_AGENT:
            os.kill(agent, signal.SIGKILL)
        pid, status = os.waitpid(agent, os.WNOHANG)
        if pid:
            return status

"""The agent's parent. It does nothing but outlive the agent and kill whatever that leaves."""

import gc
import os
import pickle
import signal
import sys

from callsheet.backends.system import linux
from callsheet.backends.system.processes import kill_descendants

# Batch systems send these to every process of a job. What they mean is for the application to say.
_NOT_FOR_US = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_AWAITED = {signal.SIGCHLD, signal.SIGHUP}


def main(config: str) -> None:
    gc.disable()  # until the agent has loaded: imports leave no garbage, and the first task waits for them
    link, application, host, settings, remote = pickle.loads(bytes.fromhex(config))
    os.set_inheritable(link, False)
    for number in _NOT_FOR_US:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, _AWAITED)
    linux.adopt_orphans()
    lifeline, held = os.pipe()
    agent = os.fork()
    if agent == 0:
        try:
            os.close(held)
            os.setsid()  # no one signal to a group takes both, and no task can stop on the terminal
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            from callsheet.backends.node.agent.agent import Agent

            gc.freeze()
            gc.enable()
            Agent(link, lifeline, application, host, settings, remote).serve()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    while True:
        if signal.sigwait(_AWAITED) == signal.SIGHUP:
            os.kill(agent, signal.SIGKILL)
        pid, status = os.waitpid(agent, os.WNOHANG)
        if pid:
            break
    kill_descendants()
    if os.WIFSIGNALED(status):
        print(f"killed by {signal.Signals(os.WTERMSIG(status)).name}", file=sys.stderr)
    os._exit(status and 1)

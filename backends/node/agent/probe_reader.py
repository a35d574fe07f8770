"""The agent's end of the probe: a rank's stack, its uncaught exception, and its heartbeats.

A stack is asked for in two steps. The probe's thread gives the better answer, with the exception that is
being handled, but it needs the GIL. If it is silent, a signal has `faulthandler` write the stack from C.
"""

import linecache
import marshal
import os
import pickle
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from callsheet._model.lines import decode
from callsheet._model.packing import PackedError
from callsheet._model.settings import Settings
from callsheet.backends.node.agent.process_tree import ProcessTree
from callsheet.backends.node.probe import _callsheet_probe as probe
from callsheet.backends.system.reactor import Reactor, Timer

Reply: TypeAlias = Callable[[str, PackedError | None], None]

_DUMP_BYTES = 256 * 1024  # room for dozens of deep stacks, from a process that could write without end
# Of `stack_timeout`, one `gil_timeout` has passed before the signal, the last wait for the dump takes
# another, and the answer needs time to travel.
_GIL_TIMEOUTS_SET_ASIDE = 3
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.M)


class ProbeReader:
    def __init__(self, reactor: Reactor, settings: Settings, questions: int, tree: ProcessTree) -> None:
        self._reactor = reactor
        self._settings = settings
        self._questions = questions
        self._tree = tree
        self._replies: list[Reply] = []
        self._timer: Timer | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the rank that has ended."""
        self.in_use = False
        """Whether there is anything to forget. For most ranks there is not."""
        self.uncaught: PackedError | None = None
        self.incidental = False
        self.pid = None if self._tree.is_program else self._tree.worker  # a program's comes with HELLO
        self._partial = self._dump = b""
        self._reply("", None)

    def ask(self, reply: Reply) -> None:
        self.in_use = True
        self._replies.append(reply)
        if self.pid is None or self.uncaught is not None:
            self._reply("", self.uncaught)
        elif self._timer is None:
            self._timer = self._reactor.after(self._settings.gil_timeout, self._interrupt)
            try:
                os.write(self._questions, b"?")
            except (BlockingIOError, BrokenPipeError):
                self._reply("", None)  # it is dead, or has thousands of questions to answer

    def add_answers(self, data: bytes) -> bool:
        """Take in what the probe wrote, and return whether there was a heartbeat in it."""
        self.in_use = True
        beat = False
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in filter(None, lines):
            try:
                kind, *body = marshal.loads(bytes.fromhex(line.decode()))
            except (ValueError, EOFError, TypeError):
                continue  # two Python programs of one pipeline wrote at once; the deadline covers it
            if kind == probe.HELLO:
                (self.pid,) = body
                self.uncaught = None  # a script has gone on to another program, so that was not its end
            elif kind == probe.UNCAUGHT and self.uncaught is None:  # later ones tend to be its effects
                error, self.incidental = body
                self.uncaught = _packed(error)
            elif kind == probe.STACK:
                stack, handling = body
                self._reply(stack, _packed(handling))
            elif kind == probe.BEAT:
                beat = True
        return beat

    def add_dump(self, data: bytes) -> None:
        self.in_use = True
        self._dump = (self._dump + data)[:_DUMP_BYTES]

    def dump(self) -> str:
        return read_dump(self._dump)

    def _interrupt(self) -> None:
        """The rank may be holding the GIL, and then only a signal handler in C can see its stack."""
        self._dump = b""
        set_aside = _GIL_TIMEOUTS_SET_ASIDE * self._settings.gil_timeout
        self._give_up_at = self._reactor.now() + self._settings.stack_timeout - set_aside
        self._timer = self._reactor.after(self._settings.gil_timeout, self._reply_with_dump)
        if self.pid is not None:
            self._tree.signal_member(self.pid, probe.DUMP_SIGNAL)

    def _reply_with_dump(self) -> None:
        """On a busy machine the dump may be late, or show that the probe is at work on a better answer."""
        threads = _THREAD.split(decode(self._dump))
        at_work = any(probe.THREAD_FUNCTION in each and len(_FRAME.findall(each)) > 1 for each in threads)
        if (at_work or not self.dump()) and self._reactor.now() < self._give_up_at:
            self._timer = self._reactor.after(self._settings.gil_timeout, self._reply_with_dump)
        else:
            self._reply(self.dump(), self.uncaught)

    def _reply(self, stack: str, handling: PackedError | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._dump = b""  # if there is one, it was asked for, and is no crash's
        replies, self._replies, self._timer = self._replies, [], None
        for reply in replies:
            reply(stack, handling)


def read_dump(dump: bytes) -> str:
    """Return what `faulthandler` wrote, in the form of a traceback, the current thread first."""
    _, *threads = _THREAD.split(decode(dump[:_DUMP_BYTES]))
    threads.sort(key=lambda text: not text.startswith("Current"))
    stacks = [stack for text in threads if (stack := _as_traceback(text))]
    return "Thread without a name:\n".join(stacks)


def _packed(sent: Any) -> PackedError | None:
    """A worker's probe sends a pickled `PackedError`. A program's has no callsheet, and sends text."""
    if sent is None:
        return None
    return pickle.loads(sent) if isinstance(sent, bytes) else PackedError.of_text(*sent)


def _as_traceback(thread: str) -> str:
    frames = _FRAME.findall(thread)[::-1]  # which has the innermost first
    if any(name == probe.THREAD_FUNCTION and probe.is_ours(file) for file, _, name in frames):
        return ""
    shown = []
    for at in probe.tasks_frames([(file, name) for file, _, name in frames]):
        file, line, name = frames[at]
        linecache.checkcache(file)
        source = linecache.getline(file, int(line)).strip()
        shown.append(f'  File "{file}", line {line}, in {name}\n' + (f"    {source}\n" if source else ""))
    return "".join(shown)

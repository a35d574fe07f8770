"""A thread inside each Python rank that tells the agent, when asked, where the rank is.

It also runs in users' own interpreters, from 3.8 on, so it needs nothing but the standard library, and
imports nothing at first that the interpreter has not built in.
"""

from __future__ import annotations

import _io
import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import faulthandler
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

# What the probe says, each as a line of hexadecimal `marshal`, which every Python has built in.
HELLO, STACK, UNCAUGHT, BEAT = range(4)
DUMP_SIGNAL: int = _signal.SIGRTMAX - 3
"""Has `faulthandler` write the stacks. Programs that use real-time signals start from the other end."""
LAST_SIGNAL: int = _signal.SIGRTMAX - 2
"""Has it write them, and then ends the process without a core dump."""
THREAD_FUNCTION = "_answer_questions"

_MARSHAL_VERSION = 2  # the agent may be another Python than the program
_QUESTION_BYTES = 4096  # questions that have piled up get one answer

_NODE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_WIRE_FOLDER = os.path.join(os.path.dirname(_NODE_FOLDER.rstrip(os.sep)), "wire", "")
_INSIDE_FOLDER = os.path.join(_NODE_FOLDER, "worker", "inside", "")
_IMPORTLIB = "<frozen importlib."
_CALLED_BY_TASKS = (
    *("write", "_write", "send_beat", "beat", "heartbeat", "context", "describe", "spawn"),
    *("_on_interrupt_signal", "_refuse_debugger"),  # by way of a hook
)

current: Probe | None = None
"""The probe of this process."""


def is_ours(filename: str) -> bool:
    return filename.startswith(_NODE_FOLDER)


def tasks_frames(places: list[tuple[str, str]]) -> list[int]:
    """Take each frame's file and function, outermost first. Return the positions of those to be shown.

    Our frames below the task's have started it. But there can be some on top of it too, and others on those.
    """
    shown: list[int] = []
    is_in_a_call = False
    for at, (filename, function) in enumerate(places):
        if not is_ours(filename):
            shown.append(at)
            is_in_a_call |= filename.startswith(_IMPORTLIB)  # a worker takes part in every import
        elif shown and (filename.startswith(_INSIDE_FOLDER) or function in _CALLED_BY_TASKS):
            is_in_a_call = True
        elif not is_in_a_call:
            shown.clear()
    return shown


def send_beat(answers: int) -> None:
    """One small write, which needs no lock, so forks of the rank may make it too."""
    os.write(answers, b"\n" + marshal.dumps((BEAT,), _MARSHAL_VERSION).hex().encode() + b"\n")


def complete_writes(stream: Any) -> None:
    """Unbuffered, Python drops the rest of a write that a signal cuts short. Make it write the rest."""
    raw = getattr(stream, "buffer", None)
    if not isinstance(raw, _io.FileIO):
        return
    write_some = raw.write

    def write(data: Any) -> int:
        rest = view = memoryview(data).cast("B")
        while rest:
            if (written := write_some(rest)) is None:
                __import__("select").select([], [raw], [])
            rest = rest[written or 0 :]
        return len(view)

    raw.write = write  # type: ignore[method-assign]


def _as_text(error: BaseException) -> object:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    try:
        return type(error).__name__, str(error), text
    except Exception:
        return type(error).__name__, "<str() failed>", text


class Probe:
    def __init__(
        self, questions: int, answers: int, faults: int, describe: Callable[[BaseException], object]
    ) -> None:
        global current
        current = self
        self.coroutine: Any = None
        """An async task's own, whose frames are on no thread's stack while it waits."""
        self._answers = answers
        self._describe = describe
        self._main = _thread.get_ident()
        self._pid = os.getpid()
        self._lock = _thread.allocate_lock()
        if not faulthandler.is_enabled():
            faulthandler.enable(faults)
        faulthandler.register(DUMP_SIGNAL, faults)
        faulthandler.register(LAST_SIGNAL, faults, chain=True)
        # The thread is born with every signal blocked, so that they all still reach the program's own.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        running = _thread.allocate_lock()
        running.acquire()
        _thread.start_new_thread(self._answer_questions, (questions, running))
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        running.acquire()  # until the thread has begun, so that it is not later taken for a task's

    def say(self, *message: Any) -> None:
        if os.getpid() != self._pid:
            return  # a fork speaks only for itself
        data = marshal.dumps(message, _MARSHAL_VERSION).hex().encode() + b"\n"
        with self._lock:
            while data:
                data = data[os.write(self._answers, data) :]

    def beat(self) -> None:
        send_beat(self._answers)

    def say_uncaught(self, unseen: bool) -> None:
        error = getattr(sys, "last_value", None)
        if error is not None:
            self.say(UNCAUGHT, self._describe(error), unseen)

    def _answer_questions(self, questions: int, running: Any) -> None:
        running.release()
        try:
            while os.read(questions, _QUESTION_BYTES):
                error = self._handled()
                self.say(STACK, self._stacks(), None if error is None else self._describe(error))
        except OSError:
            return  # the program closed our descriptors; the agent falls back on the signal

    def _handled(self) -> BaseException | None:
        by_thread: Any = getattr(sys, "_current_exceptions", dict)()
        handled = by_thread.get(self._main)
        # Before Python 3.12 it is a tuple like that of `sys.exc_info`.
        error: BaseException | None = handled[1] if isinstance(handled, tuple) else handled
        error = error or _handled_while_waiting(self.coroutine)
        if isinstance(error, SystemExit) and not error.code:
            return None
        return error or (getattr(sys, "last_value", None) if self._describe is _as_text else None)

    def _stacks(self) -> str:
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        main = _own_frames(frames.pop(self._main, None))
        if not getattr(self.coroutine, "cr_running", False):
            main = _awaiting_frames(self.coroutine) or main
        names = {
            ident: each.name for ident, each in getattr(sys.modules.get("threading"), "_active", {}).items()
        }
        own = {
            names.get(ident, ident): _own_frames(frame)
            for ident, frame in frames.items()
            if not frame.f_code.co_filename.startswith(_WIRE_FOLDER)  # the thread that hears the agent
        }
        return _format(main) + "".join(
            f"Thread {name}:\n{_format(each)}" for name, each in own.items() if each
        )


def stack_of(thread: int | None, coroutine: Any) -> str:
    """Return where one of a service's calls is."""
    innermost = sys._current_frames()
    awaiting = _awaiting_frames(coroutine)
    if not awaiting:
        return _format(_own_frames(innermost.get(thread or 0)))
    # A coroutine that is running is on its loop's thread, with the plain functions that it has called.
    running = (frames for frames in map(_own_frames, innermost.values()) if awaiting[0] in frames)
    return _format(next(running, awaiting))


def _own_frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    frames.reverse()
    places = [(each.f_code.co_filename, each.f_code.co_name) for each in frames]
    return [frames[at] for at in tasks_frames(places)]


def _awaiting_frames(coroutine: Any) -> list[FrameType]:
    """Return the frames of a coroutine or an async generator that waits, which are on no thread's stack."""
    frames = []
    while (frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "ag_frame", None)) is not None:
        if not is_ours(frame.f_code.co_filename):
            frames.append(frame)
        coroutine = coroutine.cr_await if hasattr(coroutine, "cr_await") else coroutine.ag_await
    return frames


def _handled_while_waiting(coroutine: Any) -> BaseException | None:
    """A suspended coroutine keeps the exception it is handling to itself, as the last thing it refers to."""
    import gc

    error = None
    while getattr(coroutine, "cr_frame", None) is not None:
        if isinstance(last := gc.get_referents(coroutine)[-1], BaseException) and last.__traceback__:
            error = last
        coroutine = coroutine.cr_await
    return error


def _format(frames: list[FrameType]) -> str:
    import traceback

    return "".join(traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames).format())


def _started_by_python(worker: int) -> bool:
    """Whether there is a Python between this process and its worker."""
    pid = os.getppid()
    while pid != worker:
        if os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python"):
            return True
        with open(f"/proc/{pid}/stat", "rb") as stat:
            _, _, after_name = stat.read().rpartition(b")")
        _state, parent, *_ = after_name.split()
        pid = int(parent)
    return False


def start_in_program(contact: str) -> None:
    """Open the pipes of the worker that started this command, by name, so that none is inherited."""
    worker, *fds = contact.split(",")
    modes = (os.O_RDONLY, os.O_WRONLY, os.O_WRONLY)
    try:
        if _started_by_python(int(worker)):
            return  # the main program shut the probe out, as -I does, and this is only its child
        questions, answers, faults = (
            os.open(f"/proc/{worker}/fd/{fd}", modes[at]) for at, fd in enumerate(fds)
        )
        # A script that hides a helper's stderr, as in `python -c "import x" 2>/dev/null`, expects it to fail.
        unseen = os.getppid() != int(worker) and not os.path.samefile(
            "/proc/self/fd/2", f"/proc/{worker}/fd/2"
        )
    except OSError:
        return  # in a container, or as another user: the program's stderr will have to do
    probe = Probe(questions, answers, faults, _as_text)
    probe.say(HELLO, os.getpid())
    atexit.register(probe.say_uncaught, unseen)
    complete_writes(sys.stdout)
    complete_writes(sys.stderr)

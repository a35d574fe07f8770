"""A progress bar: drawn by rich in a terminal, as HTML in a notebook, and as plain lines in a log.

The event loop only counts. A thread draws, a few times a second, so that the cost does not grow with the
rate of tasks and a slow terminal holds nothing up.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
import weakref
from collections import Counter, deque
from concurrent.futures import Future
from datetime import timedelta
from html import escape
from typing import Any, NamedTuple, Protocol

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from callsheet._model.settings import Settings
from callsheet._observers.announced import Announced
from callsheet.actors.observer import Observer
from callsheet.actors.view import TaskView
from callsheet.backends.system.threads import in_thread
from callsheet.statemachine.lifecycle import State

logger = logging.getLogger("callsheet")

_SAMPLES = 200
_BAR_COLUMNS = 30


class Tally(NamedTuple):
    total: int
    done: int
    failed: int
    canceled: int
    running: int
    elapsed: float
    left: float | None

    @property
    def ended(self) -> int:
        return self.done + self.failed + self.canceled

    def words(self) -> list[tuple[str, str]]:
        """Return what to say, with a colour for each part."""
        parts = [
            (f"{self.done:,}/{self.total:,} done", "green"),
            (f"{self.failed:,} failed", "red" if self.failed else ""),
        ]
        if self.canceled:
            parts.append((f"{self.canceled:,} canceled", "yellow"))
        if self.ended == self.total:
            return [*parts, (f"took {timedelta(seconds=round(self.elapsed))}", "")]
        left = "-:--:--" if self.left is None else timedelta(seconds=round(self.left))
        return [*parts, (f"{self.running:,} running", ""), (f"{left} left", "")]

    def __str__(self) -> str:
        return ", ".join(text for text, _ in self.words())


class Counts:
    """Counted on the loop, and read by the thread that draws."""

    def __init__(self, announced: weakref.WeakSet[Announced]) -> None:
        self._announced = announced
        self._entered: Counter[State] = Counter()
        self._running = self._ran = 0
        self._first = self._last = 0.0
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)

    def count(self, task: TaskView) -> None:
        state, previous = task.state, task.previous_state
        if state is previous:
            return  # a retry
        self._last = time.time()
        self._first = self._first or self._last
        self._entered[state] += 1
        if state is State.RUNNING:
            self._running += 1
        elif previous is State.RUNNING:
            self._running -= 1
            if task.attempts:  # a reused task has none, and says nothing of how long the others take
                self._ran += 1

    def tally(self, now: float, final: bool = False) -> Tally:
        done, failed, canceled = (
            self._entered[state] for state in (State.DONE, State.FAILED, State.CANCELED)
        )
        # `data` is copied in one step, whereas iterating over the set could meet a new member.
        maps = [] if final else [each() for each in self._announced.data.copy()]  # type: ignore[attr-defined]
        total = self._entered[State.NEW] + sum(max(0, each.items) for each in maps if each)
        waiting = total - done - failed - canceled
        elapsed = (now if waiting else self._last) - self._first
        return Tally(total, done, failed, canceled, self._running, elapsed, self._time_for(waiting, now))

    def _time_for(self, waiting: int, now: float) -> float | None:
        """Go by the last few hundred occasions on which tasks ended, however far apart they were."""
        samples = self._samples
        if not waiting:
            samples.clear()
            return None
        if not samples or samples[-1][1] != self._ran:
            samples.append((now, self._ran))
        (then, before), (latest, ran) = samples[0], samples[-1]
        return None if ran == before else waiting * (latest - then) / (ran - before)


class Display(Protocol):
    def begin(self) -> None:
        """A task is being spawned, in this thread and context."""

    def show(self, tally: Tally) -> None: ...

    def end(self, tally: Tally) -> None: ...


class _Terminal:
    def __init__(self, console: Console) -> None:
        # What the application prints goes above the bar, unless it is bound for somewhere else.
        shares_screen = sys.stdout is not None and sys.stdout.isatty()
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=shares_screen)

    def begin(self) -> None:
        if not self._live.is_started:
            self._live.start()
            self._live.console.show_cursor()  # a killed application could not give it back

    def show(self, tally: Tally) -> None:
        words = Text(", ", no_wrap=True).join(Text(*part) for part in tally.words())
        room = min(_BAR_COLUMNS, self._live.console.width - len(words) - 1)
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(tally.total, tally.ended, room, complete_style="cyan", finished_style="cyan")
        row.add_row(*([bar, words] if room > 0 else [words]))
        self._live.update(row, refresh=True)

    def end(self, tally: Tally) -> None:
        try:
            self.show(tally)
        finally:
            self._live.stop()


class _Lines:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._due = time.monotonic() + interval

    def begin(self) -> None:
        pass

    def show(self, tally: Tally) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._interval
            self.end(tally)

    def end(self, tally: Tally) -> None:
        print(f"callsheet: {tally}", file=sys.stderr, flush=True)


class _Notebook:
    """One output that is updated in place, in each cell that spawns. It needs no widgets."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell: int | None = None
        self._output: Any = None

    def begin(self) -> None:
        if self._cell != self._shell.execution_count:
            self._cell = self._shell.execution_count
            display = sys.modules["IPython.display"].display
            self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, tally: Tally) -> None:
        bar = f'<progress value="{tally.ended}" max="{tally.total}" style="width:20em"></progress>'
        self._output.update({"text/plain": str(tally), "text/html": f"{bar} {escape(str(tally))}"}, raw=True)

    end = show


def _choose_display(settings: Settings) -> Display:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook(shell)
    console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
    return _Terminal(console) if console.is_interactive else _Lines(settings.progress_line_interval)


class Progress(Observer):
    def __init__(self, announced: weakref.WeakSet[Announced], settings: Settings) -> None:
        self._counts = Counts(announced)
        self._settings = settings
        self._display = _choose_display(settings)
        self._spawned, self._over = threading.Event(), threading.Event()
        self._spawns = 0
        self._drawing_thread: int | None = None
        self._drawing = in_thread("progress", self._draw)

    def spawned(self, task: TaskView) -> None:
        self._spawns += 1
        self._display.begin()
        if not self._spawned.is_set():  # looking is far cheaper than setting
            self._spawned.set()

    def changed(self, task: TaskView) -> None:
        self._counts.count(task)

    def close(self) -> Future[None] | None:
        self._over.set()
        self._spawned.set()
        # A runtime that nobody holds is stopped by the garbage collector, in whichever thread that runs.
        return None if threading.get_ident() == self._drawing_thread else self._drawing

    def _draw(self) -> None:
        self._drawing_thread = threading.get_ident()
        try:
            self._spawned.wait()
            while not self._over.wait(self._settings.progress_interval):
                self._spawned.clear()
                if (tally := self._counts.tally(time.time())).total:
                    self._display.show(tally)
                if tally.ended >= self._spawns and not self._over.is_set():
                    self._spawned.wait()  # nothing can change until then
            if (tally := self._counts.tally(time.time(), final=True)).total:
                self._display.end(tally)
        except (OSError, ValueError) as error:  # as when the terminal has gone; the tasks are not at fault
            logger.warning("Progress cannot be shown: %s", error)

"""Brief tasks are sent ahead, no others are, and none stays behind another if it would do better."""

from typing import Any

from callsheet._model import facts
from callsheet._model.requests import Job, Launch
from callsheet.actors import messages as m
from callsheet.testing._simulator.clusters.base import BRIEF, LONG
from callsheet.testing._simulator.clusters.ranks import label
from callsheet.testing._simulator.rules.books import Books, takes_any_core
from callsheet.testing._simulator.rules.windows import Window
from callsheet.testing._simulator.stage import Broken

_ROOM_FOR_BRIEF_TASKS = 50  # the least that a core queue holds of them


class CoreQueueRules:
    def __init__(self, books: Books, warm: bool, sends_ahead: bool) -> None:
        self._books = books
        self._sends_ahead = sends_ahead and bool(books.stage.lookahead)
        self._last_seconds: float | None = BRIEF if warm else None
        self._window = Window(books.stage, self._last_seconds)
        self._all_were_brief = True
        self._ahead: set[int] = set()  # the launches that were sent ahead, and have not been asked back
        self._disturbed: set[int] = set()  # the core queues that may be taking no more
        self._moved: set[int] = (
            set()
        )  # those that are new, or in which a task has ended, since the last review
        self._stuck: list[int] = []
        self._lending: set[int] = set()  # the core queues whose task has begun to wait
        self._urgencies: set[object] = set()  # of all jobs so far

    def hear(self, message: Any) -> None:
        """Call it before the books hear the message."""
        books = self._books
        self._were_withdrawing = set(books.withdrawing)
        if self._last_seconds is None:  # one that was found full then is looked at again only when it moves
            self._disturbed.update(books.core_queues())
        if (
            type(message) is m.Released
            and (launch := books.launches.get(message.launch_id))
            and launch.core_queue
        ):
            self._last_seconds = message.seconds
            self._window.note(message.seconds)
            self._all_were_brief &= message.seconds <= BRIEF
            self._moved.add(launch.core_queue)
            self._disturbed.discard(launch.core_queue)
            self._lending.discard(launch.core_queue)
        elif type(message) is m.ReviewCoreQueues:
            backed_up = [key for key, line in books.core_queues().items() if len(line) > 1]
            self._stuck = [
                key
                for key in backed_up
                if key not in self._moved or len(books.core_queues()[key]) > 2 * self._window.size
            ]
            self._disturbed.update(self._stuck if self._all_were_brief else backed_up)
            self._moved.difference_update(backed_up)
        elif type(message) in (m.Lend, m.Quarantined, facts.HostLost, facts.HostUp, facts.HostJoined):
            self._disturbed.update(books.core_queues())
        if not all(takes_any_core(job) and not job.options.host for job in books.waiting.values()):
            self._disturbed.update(books.core_queues())  # their hosts may be reserved

    def check_launch(self, launch: Launch, is_first: bool) -> None:
        books, job = self._books, launch.job
        if launch.core_queue is None:
            return
        line = books.core_queues().get(launch.core_queue, [])
        if not line:
            self._moved.add(launch.core_queue)
        free = [name for name, each in books.room().free.items() if each.cores > 0]
        has_free_core = job.options.host in free if job.options.host else bool(free)
        is_behind = {
            "nothing shows that tasks are brief": self._last_seconds is None or self._last_seconds >= LONG,
            "it is large": not self._is_small(job),
            "that core queue is full": len(line) >= self._window.size or not self._sends_ahead,
            "that core queue is being withdrawn": launch.core_queue in books.withdrawing,
            "the task before it waits": launch.core_queue in self._lending,
            "a core is free": has_free_core
            and is_first
            and len(books.waiting) == 1
            and not books.stage.elastic,
        }
        reasons = [reason for reason, holds in is_behind.items() if holds and line]
        for reason in reasons + ["it needs more than any core"] * (not takes_any_core(job)):
            raise Broken("Only brief, small tasks are sent ahead", f"{label(launch)} is, though {reason}")
        if line:
            self._ahead.add(launch.attempt)

    def check_not_sent_ahead(self, first: Job) -> None:
        """`first` waits, and no job is before it."""
        books = self._books
        is_brief = self._sends_ahead and self._all_were_brief and self._last_seconds is not None
        if books.withdrawing:  # what comes back may be more urgent
            self._disturbed.update(books.core_queues())
        if not (is_brief and takes_any_core(first) and self._is_small(first)) or books.too_brief(first, 2):
            return
        for key, line in books.core_queues().items():
            host = line[0].slots[0].host
            has_room = len(line) < min(books.settings.send_ahead, _ROOM_FOR_BRIEF_TASKS) and host in books.up
            is_plain = all(map(takes_any_core, books.waiting.values())) and first.options.host in (None, host)
            if has_room and is_plain and key not in self._disturbed | books.withdrawing:
                raise Broken("Brief tasks are sent ahead", f"{first.name} is not")

    def check_withdrawals(self, message: Any) -> None:
        """Call it once the books have all that the submitter said."""
        books, lines = self._books, self._books.core_queues()
        if type(message) is m.Lend and message.loan is not None:
            lenders = (books.launches[each] for each in books.loans)
            self._lending.update(each.core_queue or 0 for each in lenders if each.job.id == message.task)
        elif type(message) is Job and message.id in books.waiting:
            self._urgencies.add(books.urgency(message))
            if len(self._urgencies) == 1 and not books.withdrawing <= self._were_withdrawing:
                raise Broken("Brief tasks are sent ahead", f"they are taken back for {message.name}")
        for key in books.withdrawing & lines.keys():
            self._ahead.difference_update(each.attempt for each in lines[key])
        if type(message) is m.ReviewCoreQueues and not books.withdrawing >= set(self._stuck):
            raise Broken("No task stays behind a slow one", "a review leaves a core queue that has not moved")
        for line in lines.values():
            for launch in (each for each in line[1:] if each.attempt in self._ahead):
                if reason := self._reason_to_withdraw(launch, line, message):
                    raise Broken("No task stays behind a slow one", f"{label(launch)} does, though {reason}")

    def check_none_waits_behind(self) -> None:
        for _, *behind in self._books.core_queues().values():
            if behind:
                raise Broken("No task stays behind a slow one", f"{label(behind[0])} does")

    def _reason_to_withdraw(self, launch: Launch, line: list[Launch], message: Any) -> str | None:
        books = self._books
        if (
            type(message) is Job
            and message.id in books.waiting
            and books.urgency(message) < books.urgency(launch.job)
        ):
            return f"{message.name} is more urgent"
        if type(message) is m.Hold and message.holds:
            return "the record is behind"
        if type(message) is m.Lend and any(
            each.job.id == message.task and each.attempt in books.loans for each in line
        ):
            return "the task before it waits"
        is_settled = type(message) is m.Schedule and not (books.waiting or books.passes_due or books.holds)
        if (
            is_settled
            and not (books.withdrawing or books.stage.most_cores)
            and launch.job.options.host is None
        ):
            return "a core is free" if any(each.cores > 0 for each in books.room().free.values()) else None
        return None

    def _is_small(self, job: Job) -> bool:
        return len(job.arguments) + len(job.inputs) <= self._books.settings.send_ahead_bytes

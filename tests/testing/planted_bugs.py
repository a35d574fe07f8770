"""Actors with one race each, and the rule that the explorer must find broken."""

from signal import SIGKILL

from callsheet import Retry, State, Task
from callsheet._model.facts import Withdrawn
from callsheet._model.requests import Launch, Signal
from callsheet.actors import Monitor, Reaper, Submitter
from callsheet.actors import messages as m
from callsheet.actors.table import TaskTable
from callsheet.actors.task import TaskActor
from callsheet.testing import Scenario


class Remembering(Monitor):
    def __init__(self):
        self.ever = {}

    def on_launch(self, launch):
        self.ever[launch.attempt] = launch
        super().on_launch(launch)


class PassesOnLateStarts(Remembering):
    def on_started(self, fact):
        super().on_started(fact)
        if launch := self.ever.get(fact.attempt):
            self._stage.tasks.tell(m.Began(launch.job.id, launch))


class WritesRunningDirectly(TaskTable):
    def __init__(self):
        super().__init__()
        self.ever = {}

    def admit(self, task):
        self.ever[task.job.id] = task
        super().admit(task)

    def receive(self, message):
        super().receive(message)
        if isinstance(message, m.Began):
            self.ever[message.task].state = State.RUNNING


class ExpectsTheStartFirst(Monitor):
    def on_exited(self, fact):
        state = self._live(fact.attempt)
        if not (state and fact.started and fact.rank not in state.started):
            super().on_exited(fact)


class DoesNotWaitForTheCollector(Monitor):
    def on_output(self, fact):
        super().on_output(fact)
        if state := self._live(fact.attempt):
            state.has_output = False


class KillsDirectly(Reaper):
    def _kill(self, stopping):
        self._stage.backend.tell(Signal(stopping.launch, SIGKILL))
        super()._kill(stopping)


class FreesCoresAtTheCancel(Submitter):
    def on_cancel(self, message):
        launch = self._where.get(message.task)
        super().on_cancel(message)
        if isinstance(launch, Launch) and launch.core_queue is None:
            super().on_released(m.Released(launch.attempt))

    def on_released(self, message):
        if message.launch_id in self._launches:
            super().on_released(message)

    def on_quarantined(self, message):
        if message.launch_id in self._launches:
            super().on_quarantined(message)

    def on_withdrawn(self, message):
        for attempt in set(message.attempts) - self._launches.keys():
            self._stage.tasks.tell(m.Dropped(self.tasks[attempt]))
        super().on_withdrawn(message._replace(attempts=[a for a in message.attempts if a in self._launches]))

    def _unbook(self, launch):
        self.tasks = {**getattr(self, "tasks", {}), launch.attempt: launch.job.id}
        return super()._unbook(launch)


class TimesTasksNotAttempts(Remembering):
    def on_timeout_expired(self, message):
        task = self.ever[message.launch_id].job.id
        latest = max(attempt for attempt, launch in self.ever.items() if launch.job.id == task)
        super().on_timeout_expired(m.TimeoutExpired(latest))


class ForgetsCancelsOnWithdrawal(Submitter):
    def on_withdrawn(self, message):
        self._canceled -= set(message.attempts)
        super().on_withdrawn(message)


class NeverWithdraws(Submitter):
    def _withdraw(self, core_queue):
        core_queue.withdrawing = True


class RerunsWhatAHostLost(Monitor):
    def on_host_lost(self, fact):
        for launch in list(self._launches.values()):
            if (
                launch.size is None
                and launch.slots[0].host == fact.host
                and launch.attempt not in self._states
            ):
                self.on_withdrawn(Withdrawn((launch.attempt,)))
        super().on_host_lost(fact)


class RetriesDespiteCancel(TaskTable):
    class task_class(TaskActor):
        def on_ended(self, message):
            if (retry := self.job.options.retry) and message.verdict and self.job.attempt <= retry.times:
                self.cancel_requested = False
            super().on_ended(message)


class NeverForgets(Reaper):
    def on_gone(self, message):
        for timer in self._stopping[message.launch_id].timers:
            timer.cancel()


RETRIED = Scenario([Task(print, timeout=1, retry=Retry(1))])
CROWD = Scenario([Task(print, name=name) for name in "abcd"])

# The rule, and the arguments of `explore`. The deepest bugs get a workload of their own, to be found quickly.
BUGS = {
    "late RUNNING": (
        "History only moves forward",
        {"monitor": PassesOnLateStarts, "tasks": WritesRunningDirectly},
    ),
    "exit overtakes its start": ("Every task ends|A task fails only", {"monitor": ExpectsTheStartFirst}),
    "terminal before the output is drained": ("Output is complete", {"monitor": DoesNotWaitForTheCollector}),
    "kill overtakes its launch": (
        "Nothing starts once it has been stopped",
        {"reaper": KillsDirectly, "faults": ["cancel", "cancel_without_grace"]},
    ),
    "core freed before the death": ("No core or GPU is booked twice", {"submitter": FreesCoresAtTheCancel}),
    "stale timer hits the next attempt": (
        "A task fails only for its own",
        {"monitor": TimesTasksNotAttempts, "scenario": RETRIED, "faults": ["crash", "late"]},
    ),
    "cancel lost in a withdraw": (
        "Nothing starts once|What should stop",
        {"submitter": ForgetsCancelsOnWithdrawal, "scenario": CROWD, "faults": ["cancel", "slow"]},
    ),
    "task stranded behind a long one": (
        "No task waits while a core is free",
        {"submitter": NeverWithdraws, "scenario": CROWD, "faults": ["slow"]},
    ),
    "rerun after a host's loss": (
        "No task runs twice|A task that ran has",
        {"monitor": RerunsWhatAHostLost, "scenario": CROWD, "faults": ["host_loss"]},
    ),
    "retry after a cancel": ("A task is retried only as it asked", {"tasks": RetriesDespiteCancel}),
    "leak": ("Nothing is left in any actor's tables", {"reaper": NeverForgets}),
}

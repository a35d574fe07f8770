"""Actors with one race each, and the rule that the explorer must find broken."""

from dataclasses import replace
from signal import SIGKILL

from callsheet import Retry, Service, State, Task
from callsheet._model.diagnosis.wording import deserves_retry
from callsheet._model.facts import Withdrawn
from callsheet._model.inside import MayYield
from callsheet._model.requests import Answer, Launch, Signal
from callsheet._model.serving import SERVICE_ENDED
from callsheet.actors import Monitor, Reaper, Submitter
from callsheet.actors import messages as m
from callsheet.actors.call import CallActor
from callsheet.actors.service import ServiceActor
from callsheet.actors.table import TaskTable
from callsheet.actors.task import TaskActor
from callsheet.backends import Host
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
            retry, verdict = self.job.options.retry, message.verdict
            if retry and verdict and self.job.attempt <= retry.times and deserves_retry(retry, verdict):
                self.cancel_requested = False
            super().on_ended(message)


class NeverForgets(Reaper):
    def on_gone(self, message):
        for timer in self._stopping[message.launch_id].timers:
            timer.cancel()


class ReturnsCallsReversed(TaskTable):
    def admit(self, task):
        if isinstance(task, ServiceActor):
            task._order.put_back = task._order.due.extendleft  # which reverses them
        super().admit(task)


class ResendsCancelledCalls(TaskTable):
    def receive(self, message):
        if isinstance(message, m.CallsReturned):
            for task in self.live.values():
                if isinstance(task, CallActor) and task.launch and task.launch.attempt in message.launch_ids:
                    task.cancel_requested = False
        super().receive(message)


class TakesOrphansForUnstarted(Monitor):
    def on_exited(self, fact):
        super().on_exited(fact._replace(started=False) if fact.problem == SERVICE_ENDED else fact)

    def on_started(self, fact):
        launch = self._launches.get(fact.attempt)
        if launch is None or launch.service is None:
            super().on_started(fact)


class StopsServicesAtOnce(TaskTable):
    def receive(self, message):
        super().receive(message)
        if isinstance(message, m.StopService) and (service := self.services.get(message.task)):
            service._dismiss()


class ForgetsLateChildren(TaskTable):
    class task_class(TaskActor):
        def _ends_children_first(self, family, message):
            return bool(family.waits or family.ended) and super()._ends_children_first(family, message)


class OverlooksCircles(TaskTable):
    def receive(self, message):
        super().receive(message)
        for task in self.live.values():
            if isinstance(task, CallActor):
                task._imposed = None


class KeepsLoansOfEndedTasks(Submitter):
    def _unbook(self, launch):
        self._loans.lenders.pop(launch.attempt, None)
        return super()._unbook(launch)


class RetriesAfterAnItem(TaskTable):
    class task_class(TaskActor):
        def _may_retry(self):
            return True


class NeverHoldsBack(Monitor):
    def on_yielded(self, fact):
        super().on_yielded(fact)
        if fact.waits and (launch := self._launches.get(fact.attempt)):
            self.on_answer(Answer(launch, fact.rank, MayYield()))


class SharesWithoutCounting(Submitter):
    def _book(self, job, queue, reserved):
        slots = super()._book(job, queue, reserved)
        for vacancy in self._bookings._hosts.values():
            vacancy.shared_gpus = {gpu: max(left, 500_000) for gpu, left in vacancy.shared_gpus.items()}
        return slots


class NeverKills(Reaper):
    def on_grace_expired(self, message):
        pass


class HalvesTheGrace(Reaper):
    def _after(self, stopping, seconds, message):
        super()._after(stopping, seconds / 2 if isinstance(message, m.GraceExpired) else seconds, message)


class TimesOutLate(Monitor):
    def _set_timer(self, state, seconds, message):
        super()._set_timer(state, seconds * 60, message)


RETRIED = Scenario([Task(print, timeout=1, retry=Retry(1))])
CROWD = Scenario([Task(print, name=name) for name in "abcd"])
CALLED = Scenario([Service(object, name="s", retry=Retry(1)), *CROWD.tasks], calls=dict.fromkeys("abcd", "s"))
SELF_CALLING = Scenario(CALLED.tasks[:3], calls={"a": "s", "b": "s"}, parents={"b": "a"})
FAMILY = Scenario(CROWD.tasks[:2], [Host("n1", 1)], parents={"b": "a"})
STREAMED = Scenario([Task(print, name="a", retry=Retry(1))], items={"a": 5})
CROSSED = Scenario(
    [Task(print, name=name, gpus=1) for name in "abcd"],
    [Host("n1", 2, gpus=("0", "1"))],
    parents={"c": "a", "d": "b"},
)
SHARING = Scenario([Task(print, cores=0, gpus=0.5)] * 3, [Host("n1", 1, gpus=("0",))])

# The rule, and the arguments of `explore`. The deepest bugs get a workload of their own, to be found quickly.
BUGS = {
    "late RUNNING": (
        "History only moves forward|An observer hears of every change, once",
        {"monitor": PassesOnLateStarts, "tasks": WritesRunningDirectly},
    ),
    "exit overtakes its start": (
        "Every task ends|A task fails only",
        {"monitor": ExpectsTheStartFirst, "scenario": CROWD, "faults": []},
    ),
    "terminal before the output is drained": (
        "Output is complete|An observer gets all output",
        {"monitor": DoesNotWaitForTheCollector, "faults": ["output"]},
    ),
    "kill overtakes its launch": (
        "Nothing starts once it has been stopped",
        {"reaper": KillsDirectly, "faults": ["cancel", "cancel_without_grace"]},
    ),
    "core freed before the death": (
        "No core or GPU is booked twice",
        {"submitter": FreesCoresAtTheCancel, "scenario": Scenario([Task(print, cores=2)] * 2)},
    ),
    "stale timer hits the next attempt": (
        "No timer fires early",
        {"monitor": TimesTasksNotAttempts, "scenario": RETRIED, "faults": ["crash", "late"]},
    ),
    "cancel lost in a withdraw": (
        "Nothing starts once|What should stop",
        {"submitter": ForgetsCancelsOnWithdrawal, "scenario": CROWD, "faults": ["cancel", "slow"]},
    ),
    "task stranded behind a long one": (
        "No task stays behind a slow one",
        {"submitter": NeverWithdraws, "scenario": CROWD, "faults": ["slow"]},
    ),
    "rerun after a host's loss": (
        "No task runs twice|A task that ran has",
        {"monitor": RerunsWhatAHostLost, "scenario": CROWD, "faults": ["host_loss"]},
    ),
    "retry after a cancel": (
        "A task is retried only as it asked",
        {"tasks": RetriesDespiteCancel, "scenario": RETRIED, "faults": ["cancel", "crash"]},
    ),
    "no SIGKILL": ("SIGKILL follows once", {"reaper": NeverKills, "faults": ["cancel", "ignored_sigterm"]}),
    "early timer": ("No timer fires early", {"reaper": HalvesTheGrace}),
    "late timer": ("Every limit is enforced in time", {"monitor": TimesOutLate, "scenario": RETRIED}),
    "leak": ("Nothing is left in any actor's tables", {"reaper": NeverForgets, "faults": ["cancel"]}),
    "returned call loses its place": (
        "One caller's calls start in order",
        {"tasks": ReturnsCallsReversed, "scenario": CALLED, "faults": ["slow"]},
    ),
    "cancel lost as a call is withdrawn": (
        "A cancelled call is not sent",
        {"tasks": ResendsCancelledCalls, "scenario": CALLED, "faults": ["cancel", "slow"]},
    ),
    "call rerun after a restart": (
        "No task runs twice|A task that ran has",
        {"monitor": TakesOrphansForUnstarted, "scenario": CALLED, "faults": ["crash"]},
    ),
    "stop overtakes a call": (
        "A service that is stopped finishes its calls",
        {"tasks": StopsServicesAtOnce, "scenario": CALLED, "faults": ["shutdown"]},
    ),
    "parent ends as its child starts": (
        "Children end before their parent",
        {"tasks": ForgetsLateChildren, "scenario": FAMILY, "faults": ["crash"]},
    ),
    "circle of calls": (
        "Every task ends",
        {"tasks": OverlooksCircles, "scenario": SELF_CALLING, "faults": []},
    ),
    "loan outlives its lender": (
        "Nothing is left in any actor's tables",
        {"submitter": KeepsLoansOfEndedTasks, "scenario": FAMILY, "faults": ["crash"]},
    ),
    "retry after a delivered item": (
        "A stream has one attempt's items",
        {"tasks": RetriesAfterAnItem, "scenario": replace(STREAMED, items={"a": 1}), "faults": ["raise"]},
    ),
    "no back-pressure": (
        "A slow reader holds its generator back",
        {"monitor": NeverHoldsBack, "scenario": STREAMED, "faults": ["slow"]},
    ),
    "GPU shared too often": (
        "No core or GPU is booked twice",
        {"submitter": SharesWithoutCounting, "scenario": SHARING, "faults": []},
    ),
}

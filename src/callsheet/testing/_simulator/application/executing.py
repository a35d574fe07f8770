"""The scenario's tasks as the calls of an `Executor`: its real pool and futures, without their threads."""

import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from callsheet._sync.executor.futures import TaskFuture
from callsheet._sync.executor.pool import Pool
from callsheet.actors.view import TaskDetails, TaskView
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.calls import Call, call
from callsheet.testing._simulator.application.engine import SimulatedEngine
from callsheet.testing._simulator.application.submitting import Spawn, Spawning
from callsheet.testing._simulator.stage import Broken, Step
from callsheet.testing._simulator.strands import Strand, current


class _Pool(Pool):
    def changed(self, view: TaskView) -> None:
        if view.id in self._futures:  # a real one makes futures for sub-tasks too, which nobody takes
            super().changed(view)

    def _wait_for(self, answered: threading.Event) -> None:
        assert current.strand is not None
        current.strand.pause(until=answered.is_set)


class Executing(Spawning):
    def __init__(
        self, names: list[str], spawn: Spawn, next_id: Callable[[], int], engine: SimulatedEngine
    ) -> None:
        super().__init__(names, spawn, next_id)
        self._engine = engine
        spawner: Any = SimpleNamespace(engine=engine)
        self.pool = _Pool(spawner, None)  # which uses its runtime only to start, and that has been done
        self.pool._spawner = spawner
        self.pool._on_open(spawner)
        self._futures: dict[TaskDetails, TaskFuture] = {}
        self._cancelling: dict[TaskDetails, Strand] = {}
        self.never_to_run: set[int] = set()
        """The tasks whose futures are cancelled."""

    def calm_steps(self) -> list[Step]:
        steps = super().calm_steps() + [call("takes a call from another thread")] * bool(self._engine.calls)
        return steps + [
            call("is answered about", task) for task, each in self._cancelling.items() if each.can_go_on()
        ]

    def faults(self) -> Iterator[Step]:
        for task, future in self._futures.items():
            if not (future.done() or future.running() or task in self._cancelling):
                yield call("cancels the future of", task, "cancel")

    def do(self, call: Call) -> None:
        if call.verb == "spawns":
            task = self._spawn(self.unspawned.pop(0), None)._task
            self._futures[task] = self.pool.take_newest()
        elif call.verb == "takes a call from another thread":
            self._engine.calls.popleft()()
        else:
            task = next(each for each in self._futures if each.id == call.task)
            self.unwanted.add(task.id)
            strand = self._cancelling.setdefault(task, Strand(self._futures[task].cancel))
            strand.resume()
            if strand.is_over:
                del self._cancelling[task]

    def check(self, at_rest: bool) -> None:
        for task, future in self._futures.items():
            if future.cancelled():
                self.never_to_run.add(task.id)
                is_right = not at_rest or task.state is State.CANCELED
            elif future.done():
                error = future.exception()
                is_right = task.state.terminal and (error is None) == (task.state is State.DONE)
                is_right = is_right and (error is not None or future.result() is task.value)
            else:
                is_right = not at_rest and (
                    task.state is State.NEW or future.running() or task in self._cancelling
                )
            if not is_right:
                raise Broken(
                    "A future follows its task", f"{task.name} is {task.state}, with {future._state}"
                )

    def check_answered(self) -> None:
        for task in self._cancelling:
            raise Broken("Future.cancel() is answered", f"not for {task.name}")

    def close(self) -> None:
        for strand in self._cancelling.values():
            strand.give_up()

"""Importing this registers the joblib backend "callsheet", on which scikit-learn then runs.

Each of joblib's batches is a task of one `Executor`, which stays warm from call to call as loky's does.
"""

from __future__ import annotations

import concurrent.futures
import contextvars
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from joblib import register_parallel_backend
from joblib._parallel_backends import FallbackToBackend
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, SequentialBackend, ThreadingBackend

import callsheet
from callsheet._model.resources import cores_of, demand_of
from callsheet._model.tasks import Task, function_name
from callsheet._pickling import memmaps
from callsheet.backends.node.worker import current

if TYPE_CHECKING:  # workers import this module too, and must not pay for the runtime
    from callsheet._sync.executor import Executor
    from callsheet._sync.executor.futures import TaskFuture

__all__: list[str] = []

# joblib gives these to every backend. They tune loky's way of sharing arrays, which callsheet has its own of.
_FOR_LOKY = frozenset({"max_nbytes", "temp_folder", "mmap_mode", "verbose", "context"})
_NOT_FOR_A_BATCH = ("key", "version", "ranks", "mpi", "on")

_lock = threading.Lock()
_shared: dict[tuple[int, str | None], Executor] = {}  # at most one


def _shared_executor() -> Executor:
    wanted = os.getpid(), os.environ.get("CALLSHEET_BACKEND")
    with _lock:
        if wanted not in _shared or not _shared[wanted]._pool.is_usable:
            _shared.clear()  # it ends once its calls have
            _shared[wanted] = callsheet.Executor()
        return _shared[wanted]


def _run_batch(calls: Callable[[], list[Any]]) -> list[Any]:
    """To find this, a worker imports the module, and so a nested call may name the backend too."""
    return calls()


class _Batch(NamedTuple):
    calls: Any
    callback: Any
    """joblib's. It takes the future, and knows the `Parallel` that it belongs to."""

    @property
    def is_abandoned(self) -> bool:
        return bool(self.callback.parallel._aborting)


@dataclass
class _Batches:
    """Those of one `Parallel`. Several may use a backend at once, each with its own `n_jobs`."""

    limit: int | None = None
    held: deque[_Batch] = field(default_factory=deque)
    running: dict[Future[Any], _Batch] = field(default_factory=dict)


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """`executor` is where to run. The other keywords are options of a `Task`, and hold for each batch."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self, nesting_level: int | None = None, executor: Executor | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._given = {"executor": executor, **options}
        self._take_options(self._given)
        self._lock = threading.RLock()
        self._batches: weakref.WeakKeyDictionary[Any, _Batches] = weakref.WeakKeyDictionary()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        if current.rank is not None:
            return int(ThreadingBackend(nesting_level=1).effective_n_jobs(n_jobs))
        if n_jobs is None or n_jobs == -1:
            # With 1, joblib would make the calls in this process, and not on the cluster.
            return max(self._places(), 2)
        return max(self._places() + 1 + n_jobs, 1)

    def configure(
        self,
        n_jobs: int | None = 1,
        parallel: Any = None,
        prefer: Any = None,
        require: Any = None,
        **given: Any,
    ) -> int:
        self._take_options(self._given | {name: given[name] for name in given.keys() - _FOR_LOKY})
        # Inside a task, a runtime of its own would use cores that others have booked.
        if current.rank is not None:
            raise FallbackToBackend(ThreadingBackend(nesting_level=1))
        if (jobs := self.effective_n_jobs(n_jobs)) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self.parallel = parallel
        # Where the cores are the limit, batches wait in the runtime, which starts the next one sooner.
        is_by_cores = n_jobs in (None, -1) or (jobs >= self._places() and not self._may_grow())
        if parallel is not None:
            self._batches_of(parallel).limit = None if is_by_cores else jobs
        return jobs

    def submit(self, func: Any, callback: Any) -> None:
        batches = self._batches_of(callback.parallel)
        with self._lock:
            batches.held.append(_Batch(func, callback))
        self._start_held(batches)

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Stop the batches of the call that failed. Other calls may be sharing this backend."""
        with self._lock:
            futures = []
            for batches in list(self._batches.values()):
                batches.held = deque(batch for batch in batches.held if not batch.is_abandoned)
                futures += [future for future, batch in batches.running.items() if batch.is_abandoned]
        # Newest first, so that none moves up into a place that an older one has just left.
        for future in reversed(futures):
            if not future.done():
                cast("TaskFuture", future)._stop()
        concurrent.futures.wait(futures)

    def terminate(self) -> None:
        self.reset_batch_stats()

    def _take_options(self, given: dict[str, Any]) -> None:
        options = dict(given)
        executor = options.pop("executor")
        if executor is not None and not isinstance(executor, callsheet.Executor):
            raise TypeError(
                f'executor must be a callsheet.Executor, such as Executor(backend="slurm"), not {executor!r}.'
            )
        if refused := [name for name in _NOT_FOR_A_BATCH if name in options]:
            raise ValueError(
                f"joblib's batches cannot have the option {refused[0]}. Use callsheet.sync for that."
            )
        self._cores_each = max(cores_of(demand_of(Task(_run_batch, **options)._options)), 1)
        self._own_executor, self._options = executor, options

    def _executor(self) -> Executor:
        return self._own_executor or _shared_executor()

    def _may_grow(self) -> bool:
        return self._executor()._runtime._backend._is_elastic

    def _places(self) -> int:
        """Return how many batches can run at once."""
        executor = self._executor()
        cores = executor._max_workers
        if self._may_grow() and executor._runtime.workers is None:
            # A cluster grows by what is waiting, and joblib hands over only twice this many batches.
            cores = max(cores, executor._runtime._settings.elastic_jobs * self._cores_each)
        return max(cores // self._cores_each, 1)

    def _batches_of(self, parallel: object) -> _Batches:
        with self._lock:
            return self._batches.setdefault(parallel, _Batches())

    def _start_held(self, batches: _Batches) -> None:
        while True:
            with self._lock:
                if not batches.held or (batches.limit is not None and len(batches.running) >= batches.limit):
                    return
                batch = batches.held.popleft()
                if batch.is_abandoned:
                    continue
                future = self._start(batch)
                batches.running[future] = batch
            # Outside our lock, since joblib's comes before it.
            future.add_done_callback(partial(self._on_done, batches, batch))

    def _start(self, batch: _Batch) -> Future[Any]:
        try:
            return contextvars.copy_context().run(self._submit_task, batch.calls)
        except Exception as error:  # in a callback it would only be logged, and joblib would wait for ever
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def _submit_task(self, calls: Any) -> Future[Any]:
        executor, (function, _, _) = self._executor(), calls.items[0]
        is_local = executor._runtime._is_local
        memmaps.workers.set(memmaps.Workers.HERE if is_local else memmaps.Workers.ELSEWHERE)
        options = {"name": function_name(function), **self._options}
        if self.inner_max_num_threads is not None:
            threads = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(self.inner_max_num_threads))
            options["env"] = {**threads, **(self._options.get("env") or {})}
        return executor.submit(Task(_run_batch, (calls,), **options))

    def _on_done(self, batches: _Batches, batch: _Batch, future: Future[Any]) -> None:
        with self._lock:
            del batches.running[future]
        batch.callback(future)  # first, since after a failure nothing else of that call should start
        self._start_held(batches)


register_parallel_backend("callsheet", _Backend)

"""Every call into Dragon. Any of them can hang when a node dies, so none may be made on an event loop.

A process must not exit while a call of its own is unanswered: the late answer ends the whole runtime.

Threads that wait for Dragon take turns at reading its answers. In 0.15 the reader wakes its successor before
it lets go of the lock, so on a busy machine the successor may fail to get that, and sleep on with nobody
reading. Any further call reads the answers for both. So every call is `attended`: while it is slow, others
are made beside it.
"""

import gc
import logging
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from functools import partial
from traceback import format_stack
from typing import Any, NamedTuple, TypeVar

from dragon.data.ddict import DDict
from dragon.globalservices import group as groups
from dragon.globalservices import process as processes
from dragon.infrastructure.facts import PMIBackend
from dragon.infrastructure.parameters import this_process
from dragon.infrastructure.policy import Policy
from dragon.infrastructure.process_desc import ProcessOptions
from dragon.native.machine import Node, System, current
from dragon.native.process import Process
from dragon.native.queue import Queue

from callsheet._model.settings import Settings
from callsheet.backends.dragon.messages import Batch
from callsheet.backends.system import dragon_lock
from callsheet.backends.system.threads import in_thread
from callsheet.backends.wire.flow import Packet

logger = logging.getLogger("callsheet")
T = TypeVar("T")

_BLOCK_BYTES = 1024  # a message is allocated in the pool; its place in the queue only refers to it
_PMIX_BYTES_PER_NODE = 2**27  # as Dragon gives its own jobs
# A round trip between nodes takes 30 ms or more, so a nap adds little. Together they outlast a slow one.
_NAP_SECONDS = 0.005
_NAPS_BEFORE_BLOCKING = 60
_GATHERING_SECONDS = 0.04  # about one such round trip
_SLOW_SECONDS = 1.0
_STUCK_INTERVAL = 16 * _SLOW_SECONDS  # the intervals double, so this one ends after half a minute
_FOLDER = "/tmp"  # every node has it, and the helpers of an MPI job write to their folder

dragon_lock.make_lock()


@contextmanager
def attended() -> Iterator[None]:
    done, caller = threading.Event(), threading.get_ident()

    def attend() -> None:
        seconds, last = _SLOW_SECONDS, None
        while not done.wait(seconds):
            if seconds == _STUCK_INTERVAL and (frame := sys._current_frames().get(caller)):
                logger.warning("A call into Dragon seems stuck here:\n%s", "".join(format_stack(frame)))
            last = in_thread("dragon", partial(processes.query, this_process.my_puid))
            seconds *= 2  # a call about a dead node never returns
        if last is not None:
            wait([last], _SLOW_SECONDS)

    attending = in_thread("dragon", attend)
    try:
        yield
    finally:
        done.set()
        attending.result()


def within(seconds: float, what: str, call: Callable[[], T]) -> T:
    """Wait for a call no longer than `seconds`, and leave it behind if it hangs."""
    collecting = gc.isenabled()
    future = in_thread("dragon", attended()(call))
    try:
        future.exception(seconds)
    except TimeoutError:
        if collecting:
            gc.enable()  # Dragon turns it off, for the whole process, until the call returns
        raise TimeoutError(f"Dragon did not {what} within {seconds:g} s") from None
    return future.result()


class Cluster(NamedTuple):
    nodes: list[str]
    own_node: str
    own_process: int
    """The caller's Dragon process id."""


def survey() -> Cluster:
    nodes = [Node(each).hostname for each in System().nodes]
    return Cluster(nodes, current().hostname, this_process.my_puid)


def _on(node: str) -> Any:
    return Policy(placement=Policy.Placement.HOST_NAME, host_name=node)


def start_process(argv: Sequence[str], node: str) -> int:
    options = ProcessOptions(make_inf_channels=True)
    process = Process(argv[0], list(argv[1:]), cwd=_FOLDER, policy=_on(node), options=options)
    process.start()
    return int(process.puid)


def is_running(process: int) -> bool:
    """As far as Dragon knows: a process on a dead node counts as running."""
    found = processes.query(process)
    return bool(found.state != found.State.DEAD)


def kill(process: int) -> None:
    processes.kill(process, hide_stderr=True)


def end_descendants(process: int) -> None:
    """Kill the Dragon processes that one has started, each after its own, since it may be joining them."""
    while children := list(processes.query(process).live_children):
        for child in children:
            end_descendants(child)
            kill(child)
            processes.join(child)


@contextmanager
def mpi_group(
    ranks: Sequence[tuple[Sequence[str], str]],
    managed: bool,
    settings: Settings,
    on_checked: Callable[[bool], None],
) -> Iterator[None]:
    """Start a command for each rank, on its node, as one PMIx job. On leaving, wait for them to end.

    These are the steps of `ProcessGroup(pmi=PMIX)`, which always takes its job down, even when that is
    fatal. `on_checked` learns whether a job across nodes had to be left standing.
    """
    nodes = list(dict.fromkeys(node for _, node in ranks))
    options = ProcessOptions(make_inf_channels=managed)
    with ExitStack() as stack:
        store = DDict(
            managers_per_node=None,
            n_nodes=None,
            total_mem=len(nodes) * _PMIX_BYTES_PER_NODE,
            policy=[_on(node) for node in nodes],
            orc_policy=_on(nodes[0]),
            wait_for_keys=True,
            working_set_size=2,
        )
        stack.callback(store.destroy)
        requests = [
            processes.get_create_message(
                argv[0], _FOLDER, list(argv[1:]), None, options=options, pmi=PMIBackend.PMIX, policy=_on(node)
            )
            for argv, node in ranks
        ]
        group = groups.create(
            [(1, each.serialize()) for each in requests], None, pmix_ddict=store.serialize()
        )
        stack.callback(groups.cleanup_pmix_resources, group.g_uid)
        stack.callback(groups.destroy, group.g_uid)
        members = [member for each in group.sets for member in each]
        if errors := [member.error_info for member in members if member.error_code]:
            raise RuntimeError(errors[0])
        yield
        processes.multi_join([member.uid for member in members], settings.start_timeout, join_all=True)
        if len(nodes) > 1:
            leftovers = stack.pop_all()
            time.sleep(settings.exit_timeout)  # nothing tells when PMIx has dealt with the ranks' ends
            stranded = _is_in_fence(store, len(nodes))
            on_checked(stranded)
            if not stranded:
                leftovers.close()


def _is_in_fence(store: Any, nodes: int) -> bool:
    """Whether some nodes wait for others in a PMIx fence, as when a rank ends before `MPI_Init`.

    They wait for ever, and taking the job down under them crashes Dragon, as does running another. Each
    fence is a checkpoint of the store, to which each node adds one key. One more key describes the job, and
    is in every checkpoint.
    """
    store.sync_to_newest_checkpoint()
    keys = [len(store)]
    store.rollback()
    return any(0 < count - 1 < nodes for count in [*keys, len(store)])


class Inbox:
    """A queue on this node, for one thread to read.

    Dragon's blocking `get` spins before it sleeps, so under steady traffic it burns a core. Where messages
    come from `afar`, and are slow anyway, this looks between naps for a while before it blocks.
    """

    def __init__(self, capacity: int, afar: bool) -> None:
        self._naps = _NAPS_BEFORE_BLOCKING if afar else 0
        here = Policy(placement=Policy.Placement.LOCAL)
        self._queue = Queue(capacity, block_size=_BLOCK_BYTES, policy=here, pickler=pickle)
        self.address: str = self._queue.serialize()

    def get(self, timeout: float | None = None) -> Batch | None:
        """Return the next batch, or None if none came in time."""
        for _ in range(self._naps):
            if not self._queue.empty():
                break
            time.sleep(_NAP_SECONDS)
        try:
            batch: Batch | None = self._queue.get(timeout=timeout)
        except queue.Empty:
            return None
        return batch

    def interrupt(self, timeout: float) -> None:
        """Have `get` return None."""
        self._queue.put(None, timeout=timeout)

    def close(self) -> None:
        self._queue.close()


class Outbox:
    """Another process's `Inbox`, for one thread to write to."""

    def __init__(self, address: str, settings: Settings, afar: bool) -> None:
        self._afar = afar
        self._queue = Queue.attach(address, pickler=pickle)
        # A slow `put` must not give a host up before its silence would, or while the reader is starting.
        self._timeout = max(settings.host_timeout, settings.start_timeout)

    def forward(self, sender: int | None, unsent: queue.SimpleQueue[Any], last: type) -> None:
        """Pass messages on in batches, up to and including one of the type `last`.

        Across nodes a `put` spins for a round trip. So each takes all that has gathered meanwhile, and
        a steady flow of small packets is given time to gather.
        """
        batch: list[object] = [None]
        while not isinstance(batch[-1], last):
            batch = [unsent.get()]
            while not (unsent.empty() or isinstance(batch[-1], last)):
                batch.append(unsent.get())
            self._queue.put(Batch(sender, batch), timeout=self._timeout)
            transferring = any(isinstance(each, Packet) and each.piece for each in batch)
            if self._afar and len(batch) > 1 and not transferring:
                time.sleep(_GATHERING_SECONDS)

    def close(self) -> None:
        self._queue.close()

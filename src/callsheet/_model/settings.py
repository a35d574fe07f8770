"""The timeouts and limits that a user can change.

They are one frozen value, so that the application, its agents and their workers all go by the same numbers,
and so that a message about a limit can name the field that raises it. `docs/guarantees.md` lists each field.
"""

from dataclasses import MISSING, Field, dataclass, fields
from itertools import zip_longest

from callsheet._model import checks

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Timeouts, in seconds, and limits. Pass one as `Runtime(settings=...)`."""

    start_timeout: float = 60.0
    """For a backend, a worker or an MPI launcher to start, and for a service's program to be ready.

    Also for a warm worker or a custom backend to start a task.
    """
    call_timeout: float = 5.0
    """For one call into a custom backend; after that, later calls go ahead on a new thread."""
    host_timeout: float = 20.0
    """Silence after which a busy host counts as lost."""
    kill_timeout: float = 10.0
    """For SIGKILL to be confirmed; after that the task fails as `lost`."""
    linger_seconds: float = 0.25
    """For a failed job's other ranks to end by themselves, before they are stopped."""
    stack_timeout: float = 2.0
    """For ranks to say where they are."""
    gil_timeout: float = 0.3
    """For a rank to answer from Python; after that its stack is dumped from a signal handler."""
    exit_timeout: float = 2.0
    """For a worker that is no longer needed to run its `atexit` handlers."""
    close_timeout: float = 15.0
    """For a backend to stop."""
    turn_seconds: float = 0.001
    """For the actors to work before they give the event loop back. Amid many spawns, it is 8 times this."""
    batch_seconds: float = 0.02
    """For a worker to gather brief tasks' results while it has more queued. No result waits twice as long."""
    start_attempts: int = 3
    """Tries at starting a worker or a node agent."""
    output_bytes: int = 16 * MIB
    """Output kept per attempt, shared evenly by its ranks and streams. Also a `logs()` reader's backlog."""
    line_bytes: int = 64 * KIB
    """Longer lines reach `logs()` and `echo` in pieces."""
    stderr_tail_bytes: int = 4 * KIB
    """The size of `Failure.stderr_tail`."""
    event_backlog: int = 100_000
    """State changes held for each `events()` reader."""
    pending_tasks: int = 10_000_000
    """Unfinished tasks; `spawn` refuses more, and `room()` waits."""
    map_window: int = 4096
    """The most items that `map` has in flight, or two for each core if that is more."""
    map_bytes: int = 256 * MIB
    """Pickled arguments that `map` has in flight, beyond two items per core."""
    value_bytes: int = 64 * GIB
    """One pickled function, set of arguments or result."""
    inline_bytes: int = 16 * MIB
    """Larger values travel in shared memory instead of inside a frame."""
    frame_bytes: int = 1 * GIB
    """One frame between the application, an agent and a worker."""
    link_backlog_bytes: int = 4 * MIB
    """Unsent bytes at which an agent stops reading output, so that its writers wait."""
    send_ahead: int = 4096
    """Brief tasks handed to one worker at a time; 1 turns sending ahead off."""
    send_ahead_bytes: int = 64 * KIB
    """A task with more pickled arguments than this is not sent ahead."""
    idle_workers_per_core: int = 2
    """Warm workers kept while they have nothing to do."""
    tasks_per_worker: int | None = None
    """Tasks after which a warm worker is replaced; None for never."""
    record_interval: float = 0.05
    """Between two writes to a record."""
    record_heartbeat: float = 10.0
    """Between writes that only note that the run is alive; a killed run's end is known this closely."""
    record_timeout: float = 60.0
    """For a record that is locked or takes no values, and for it and each other observer to close."""
    record_backlog_bytes: int = 256 * MIB
    """Of output, and of values, that may wait for a record's disk. Then output is left out, or tasks wait."""
    progress_interval: float = 0.2
    """Between two drawings of the progress bar."""
    progress_line_interval: float = 30.0
    """Between two lines of progress where no bar can be drawn, as in a batch job's log."""
    module_compare_bytes: int = 32 * KIB
    """A module's variable up to this size goes with each task that reaches it, in case it was changed."""
    module_state_bytes: int = 16 * MIB
    """One that is known to have been changed goes up to this size. Beyond it there is a warning."""
    prompt_hash_bytes: int = 4 * MIB
    """What a worker hashes as its task ends. More is hashed apart, where it counts towards no timeout."""
    package_walk_bytes: int = 512 * KIB
    """A package of the user's counts whole for a task that reaches into more of its source than this."""
    stop_timeout: float = 60.0
    """For a service's object to close."""
    sub_task_depth: int = 64
    """How deep sub-tasks and calls may nest. Each level is a process that waits."""
    waiting_tasks_per_core: int = 8
    """Tasks that wait and lend their cores to any task. Further ones lend only to sub-tasks."""
    coreless_ranks: int = 256
    """Ranks with `cores=0` that run on one host at a time, services aside."""
    stream_items: int = 32
    """Items that a generator may be ahead of the reader of its stream."""
    stream_bytes: int = 16 * MIB
    """The same in pickled bytes. One item may be larger."""
    stream_idle_seconds: float = 0.5
    """For a generator to wait for a reader that takes nothing, before it lends its cores."""
    notice_seconds: float = 10.0
    """For a wait on a service that looks like a mistake, before there is a warning."""
    memory_interval: float = 0.02
    """Between two looks at the tasks' memory. With many tasks it is longer, so that looking stays cheap."""
    memory_reserve_bytes: int | None = None
    """A host with less free is about to run out. None for a size that suits the host."""
    shared_bytes: int = 1 * MIB
    """Larger parts of functions and arguments are held once, however many tasks have them."""
    shared_files: int = 1024
    """Descriptors spent on those, up to a quarter of `ulimit -n`. Then only `inline_bytes` earns one."""
    shared_files_per_value: int = 8
    """New files for one function, set of arguments or `put`. The last takes all the remaining parts."""
    shared_sweep_seconds: float = 0.5
    """For a worker to be idle before it collects garbage, if it still has a shared value mapped."""
    garbage_bytes: int = 32 * MIB
    """Growth of a warm worker, or a quarter of its size if that is more, at which it collects garbage."""
    stopped_timeout: float = 60.0
    """For a worker that a signal has stopped during a task to be continued; after that it is killed."""
    room_timeout: float = 10.0
    """For a rank to get a worker on a host short of descriptors or processes, while all there wait."""
    spare_descriptors: int = 128
    """What an agent leaves free for sub-tasks and large values, up to an eighth of its limit."""
    spare_processes: int = 4
    """Processes and threads that an agent leaves free for each worker, for its task to start."""
    signal_seconds: float = 0.5
    """For the application to get a batch system's SIGTERM too, once it has reached a host's processes."""
    join_timeout: float = 600.0
    """For a host to join a cluster that others size, such as Dask's, while tasks cannot run without one."""
    workload_interval: float = 1.0
    """Between two looks at whether the tasks need more hosts or fewer."""
    queue_interval: float = 30.0
    """The longest time between two questions to Slurm about the runtime's jobs. New jobs get shorter ones."""
    request_interval: float = 0.25
    """Between two looks at a record's folder for a request from `callsheet ps`, `stacks` or `cancel`."""
    request_timeout: float = 2.0
    """For the event loop, and then the hosts, to take such a request. After that it is told of as blocked."""
    answer_timeout: float = 10.0
    """For a live run to answer one of those commands, which go by the default."""
    sample_interval: float = 0.5
    """The least time between two notes in a record of the tasks' memory. In a long run it is longer."""
    elastic_jobs: int = 256
    """What joblib's `n_jobs=-1` stands for at least, on a cluster that grows."""
    calls_before_direct: int = 8
    """Brief calls of a function or a service, one at a time, after which the next go straight to it."""
    # A new setting goes last, since a stored `Settings` has its values by position.

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is float:
                checks.seconds(field.name, value)
            elif value is not None or field.default is not None:
                checks.whole(field.name, value, 1)
        if self.frame_bytes < 4 * self.inline_bytes:
            raise ValueError(
                f"frame_bytes ({self.frame_bytes}) must be at least four times inline_bytes "
                f"({self.inline_bytes}), so that a task fits in a frame. Lower inline_bytes."
            )


def _set_state(settings: Settings, values: list[object]) -> None:
    """A record may hold one that an earlier release pickled, by position. So new fields must come last."""
    for field, value in zip_longest(fields(settings), values, fillvalue=MISSING):
        assert isinstance(field, Field)
        object.__setattr__(settings, field.name, field.default if value is MISSING else value)


Settings.__setstate__ = _set_state  # type: ignore[attr-defined]

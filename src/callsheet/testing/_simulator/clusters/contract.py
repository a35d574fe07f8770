"""What a backend relies on. The cluster checks these as it is asked to do things, and as ranks start."""

from collections.abc import Iterable, Mapping, Sequence

from callsheet._model.facts import Exited, LaunchFailed
from callsheet._model.requests import Job, Launch
from callsheet._model.resources import Host
from callsheet.testing._simulator.clusters.ranks import Rank, label
from callsheet.testing._simulator.stage import Broken

_ROUNDING = 1e-6


def check_booking(host: Host, tenants: list[Rank], everyone: Iterable[Rank]) -> None:
    """Cores that were ever lent do not count, since the lender takes them back while the borrower runs."""
    lent_queues = {rank.launch.core_queue for rank in everyone if rank.has_lent} - {None}
    holding = [rank for rank in tenants if not (rank.has_lent or rank.launch.core_queue in lent_queues)]
    cpus = [cpu for rank in tenants for cpu in rank.slot.cpus]
    gpus: dict[str, float] = {}
    for rank in tenants:
        for gpu in rank.slot.gpus:
            gpus[gpu] = gpus.get(gpu, 0) + (rank.slot.gpu_share or 1)
    if (
        sum(rank.slot.cores for rank in holding) > host.cores
        or len(set(cpus)) < len(cpus)
        or any(share > 1 + _ROUNDING for share in gpus.values())
    ):
        raise Broken(
            "No core or GPU is booked twice, or freed before its process is dead",
            f"{host.name} cannot hold {' and '.join(map(str, tenants))} at once",
        )
    if sum(rank.slot.memory for rank in tenants) > host.memory:
        raise Broken(
            "No memory is booked twice", f"{host.name} has {' and '.join(map(str, tenants))} at once"
        )


def check_resources(launch: Launch, totals: Mapping[str, int], tenants: Iterable[Rank]) -> None:
    """A launch takes them once, however many ranks it has."""
    launches = {rank.launch.attempt: rank.launch for rank in tenants}.values()
    for name in launch.job.options.resources or ():
        total = getattr(name, "total", None) or totals[name]  # a group's limit brings its own
        if sum(dict(each.job.options.resources or ()).get(name, 0) for each in launches) > total:
            holders = " and ".join(map(label, launches))
            raise Broken("No resource is booked twice", f"{holders} take more than {total} of {name!r}")


def check_reports(job: Job, reports: Sequence[object]) -> None:
    if len(reports) != job.options.size:
        raise Broken("Files are judged by what every rank saw", f"the look at {job.name} gets {reports}")


def check_call(home: Rank) -> None:
    """The agent of one rank keeps to `concurrency` by itself, but several could not agree on which calls."""
    spec = home.launch.job.plan.service
    assert spec is not None
    if not home.ready or home.dismissed:
        raise Broken("A service gets calls only while it is ready", f"{home} gets {home.calls[-1]}")
    calls = [call for call in home.calls if not (call.troubled or call.signal)]
    if len(home.launch.slots) > 1 and len(calls) > spec.concurrency:
        raise Broken(
            "No more than `concurrency` calls run at once", f"{home} has {', '.join(map(str, calls))}"
        )


def check_dismissal(service: Rank) -> None:
    if calls := [call for call in service.calls if not (call.troubled or call.signal)]:
        raise Broken("A service that is stopped finishes its calls", f"{service} closes under {calls[0]}")


def check_start(rank: Rank, earlier: list[Rank]) -> None:
    launch = rank.launch
    for other in earlier:
        if label(other.launch) == label(launch) and (
            other.slot.rank == rank.slot.rank or other.launch.attempt != launch.attempt
        ):
            raise Broken("No task runs twice without a retry", f"{rank} starts again")
        # A call that was given up for lost has had its turn, whatever becomes of it.
        is_in_line = rank.home is not None and not rank.troubled and other.slot.rank == rank.slot.rank
        if is_in_line and _follows(other.launch.job, launch.job):
            raise Broken("One caller's calls start in order", f"{rank} starts after {other}")


def check_item(rank: Rank, name: str, started: set[str]) -> None:
    if name in started:
        raise Broken("No task runs twice without a retry", f"the item {name} starts again")
    if rank.item and (rank.written or rank.complained or rank.exit_code or rank.remains):
        raise Broken("An item finds no trace of the one before", f"{name} follows {rank.item}")
    if rank.item and (rank.signal or rank.forwarded):
        raise Broken("Nothing starts once it has been stopped", f"the item {name} does")


def _follows(later: Job, call: Job) -> bool:
    """Whether it is a later call by the same caller on the same service. A retry has had its turn."""
    has_same_caller = (later.lineage and later.lineage.parent) == (call.lineage and call.lineage.parent)
    return (
        has_same_caller and later.options.on == call.options.on and later.id > call.id and call.attempt == 1
    )


def check_relaunch(earlier: Rank) -> None:
    """An attempt that had not started on a host that left is launched again, under its old number."""
    if earlier.started:
        raise Broken("A task runs at most once", f"{earlier} has started, and is launched again")


def check_still_wanted(rank: Rank) -> None:
    if rank.is_called_off or not (rank.waiting or rank.troubled):
        raise Broken("What was given back or called off never starts", f"{rank} does")


def check_reported_end(rank: Rank, fact: Exited | LaunchFailed) -> None:
    """Hold what a real backend says against what happened."""
    if rank.troubled or rank.end is not None:
        return
    if rank.alive or rank.remains:
        raise Broken("Terminal means finished", f"the end of {rank} is reported, but it is not dead")
    if rank.started and not (isinstance(fact, Exited) and fact.started):
        raise Broken("A task that ran has RUNNING in its history", f"{rank} ran, and is said not to have")
    is_known = rank.exit_code is not None and not (rank.lost_worker or rank.is_out_of_memory or rank.home)
    if is_known and isinstance(fact, Exited) and fact.exit_code != rank.exit_code:
        detail = f"{rank} ended with {rank.exit_code}, and is said to have with {fact.exit_code}"
        raise Broken("A rank's own end is reported", detail)

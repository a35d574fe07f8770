"""An elastic backend is told truly what runs and what waits, since it asks for hosts by that."""

from collections import Counter

from callsheet._model.requests import Workload
from callsheet._model.resources import Demand, cores_of
from callsheet.testing._simulator.rules.books import Books, resources_of
from callsheet.testing._simulator.rules.room import Room
from callsheet.testing._simulator.stage import Broken

_ROUNDED_UP = 1.02


def check_workload(told: Workload, books: Books) -> None:
    running = [each for key, each in books.launches.items() if key not in books.quarantined]
    jobs = [job for job in books.waiting.values() if not all(need.host for need in job.plan.demand)]
    room = Room(books.up.values(), books.slots(books.unconfirmed))
    stranded = [job for job in jobs if not room.may_fit(job.plan.demand, books.too_brief(job, 1))]
    doubtful = [job for job in jobs if not room.fits(job.plan.demand, books.too_brief(job, _ROUNDED_UP))]
    held = {slot.host for slot in books.slots(books.unconfirmed)}
    holds = {
        "hosts": told.hosts == books.up.keys(),
        "busy hosts": told.busy >= {slot.host for each in running for slot in each.slots}
        and told.busy <= books.hosts.keys(),
        "stranded jobs": {job.plan.demand for job in stranded}
        <= set(told.stranded)
        <= {job.plan.demand for job in doubtful},
        "unfit hosts": set().union(*(books.too_brief(job, 1) | held for job in stranded))
        <= told.unfit
        <= books.ends.keys() | held,
        "waiting jobs": _counts_are_right(
            dict(told.waiting), Counter(job.plan.demand for job in jobs), books
        ),
    }
    for what in (what for what, is_right in holds.items() if not is_right):
        raise Broken("An elastic backend is told the true workload", f"not of the {what}: {told}")


def _counts_are_right(told: dict[Demand, int], waiting: Counter[Demand], books: Books) -> bool:
    """More hosts are no use to the jobs that wait for a resource, or for `max_workers`."""
    if not all(0 < count <= waiting[demand] for demand, count in told.items()):
        return False
    if most := books.stage.most_cores:
        spare = max(most - sum(slot.cores for slot in books.slots(books.launches.values())), 0)
        left = spare - sum(cores_of(demand) * count for demand, count in told.items())
        unmet = [
            demand for demand in waiting if told.get(demand, 0) < waiting[demand] and not demand[0].resources
        ]
        return bool(books.loans) or (
            left >= 0 and all(cores_of(demand) > left or not cores_of(demand) for demand in unmet)
        )
    for job in books.waiting.values():
        is_met = books.has_resources(job, books.launches.values())
        count = told.get(job.plan.demand, 0)
        if waiting[job.plan.demand] and (
            bool(count) != is_met or not (resources_of(job) or count == waiting[job.plan.demand])
        ):
            return False
    return True

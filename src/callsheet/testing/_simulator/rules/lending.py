"""A task that waits lends its cores, and one that others keep from starting is said to be held up."""

import re

from callsheet._model.requests import Job, Launch
from callsheet.actors import messages as m
from callsheet.actors.call import CallActor
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.base import Cluster
from callsheet.testing._simulator.clusters.ranks import Rank, label
from callsheet.testing._simulator.rules.books import Books, resources_of
from callsheet.testing._simulator.stage import Broken

_HOLDERS = re.compile(
    r'the (service|waiting task|waiting ancestor|paused generator)(s?) ("[^"]+"(?:, "[^"]+")*)'
)


def check_loans(books: Books, app: Application, cluster: Cluster) -> None:
    """Call it when every deadline has passed."""
    for launch_id, launch in books.launches.items():
        own = [rank for rank in cluster.of(launch) if rank.alive]
        ranks = own + [call for rank in own for call in rank.calls if call.alive]
        if len(own) < len(launch.slots) or cluster.troubled:
            continue
        expected = max(filter(None, (_loan_of(rank, app) for rank in ranks)), default=None)
        if books.loans.get(launch_id) != expected:
            detail = f"{label(launch)} lends {books.loans.get(launch_id)!r}, and not {expected!r}"
            raise Broken("A task lends its cores while it waits, and only then", detail)


def _loan_of(rank: Rank, app: Application) -> m.Loan | None:
    if rank.script is None:
        return None
    if rank.script.is_held_back:
        return m.Loan.TO_ALL
    spawned = {
        each.number: task for task, each in app.origins.items() if each.launch.attempt == rank.launch.attempt
    }
    awaited = [app.tasks[spawned[number] - 1] for number in rank.script.awaited if number in spawned]
    if not awaited:
        return None
    return m.Loan.FOR_CALLS if all(isinstance(each, CallActor) for each in awaited) else m.Loan.FOR_SUB_TASKS


def check_hold_ups(books: Books, app: Application, unread: set[int]) -> None:
    """Call it when every deadline has passed."""
    paused = [books.launches[key] for key, loan in books.loans.items() if loan is m.Loan.TO_ALL]
    generators = [each for each in paused if each.job.plan.service is None]
    if any(each.job.id not in unread for each in generators):
        raise Broken("A stream that is not read is told of", f"not that of {label(generators[0])}")
    for task in app.table.live.values():
        told, job = app.table.holders_of(task), books.waiting.get(task.id)
        if told:
            check_naming(told, task.job, books)
        has_calls = any(
            isinstance(each, CallActor) and each.service.id == task.id for each in app.table.live.values()
        )
        if job and job.plan.demand in app.table.held_up and task.id in app.stopped and not has_calls:
            raise Broken(
                "A service that is stopped is not waited for", f"{task.name} is, though it is held up"
            )
        if job is None:
            if told and task.finished is None:
                raise Broken(
                    "A task is said to be held up only if it is", f"{task.name} is said to wait while {told}"
                )
            continue
        demand, holders = job.plan.demand, [*books.services, *generators]
        if told and not any(f'"{each.job.name}"' in told for each in holders):
            raise Broken(
                "A task is said to be held up only if it is", f"{task.name} is said to wait while {told}"
            )
        has_alike = sum(each.plan.demand == demand for each in books.waiting.values()) > 1
        if (
            job.lineage is not None
            or has_alike
            or books.expects_hosts
            or books.holds
            or not books.room_beside(()).fits(demand)
        ):
            continue
        for those, lenders, topic in (
            (books.services, [], "held up"),
            (holders, generators, "held by a stream"),
        ):
            room = books.room_beside(those, lenders)
            if not (room.may_fit(demand) and books.has_resources(job, [*those, *books.unconfirmed])):
                if not told or topic not in app.warnings:
                    raise Broken("A task that is held up is said to be", f"{task.name} is not")
                break
        else:
            if told and room.fits(demand):
                raise Broken(
                    "A task is said to be held up only if it is", f"{task.name} is said to wait while {told}"
                )


def check_naming(text: str, job: Job, books: Books) -> None:
    """Whoever is said to hold something is called what it is, in a whole sentence."""
    groups = _HOLDERS.findall(text)
    names = [name for *_, listed in groups for name in listed.strip('"').split('", "')]
    services = {each.job.name for each in books.services}
    is_right = bool(names) and f'" {"holds" if len(names) == 1 else "hold"} what it needs' in text
    for kind, plural, listed in groups:
        its_names = set(listed.strip('"').split('", "'))
        is_right &= bool(plural) == (len(its_names) > 1)
        is_right &= its_names <= services if kind == "service" else its_names.isdisjoint(services)
    latest = {each.job.name: each for each in books.launches.values()}
    for name in names:
        if name in latest and not _holds_something_for(job, latest[name], books):
            raise Broken("Only what is in the way is named", f"{name} holds nothing that {job.name} needs")
    if not is_right or len(groups) - 1 != text.count('" and the '):
        raise Broken("A failure says why", f"it says {text!r}")


def _holds_something_for(job: Job, holder: Launch, books: Books) -> bool:
    if resources_of(job).keys() & resources_of(holder.job).keys():
        return True
    return any(
        getattr(need, what) and getattr(slot, what)
        for need in job.plan.demand
        for slot in holder.slots
        for what in ("cores", "cpus", "gpus", "memory")
        if slot.host not in books.lost and any(each.host in (None, slot.host) for each in job.plan.demand)
    )

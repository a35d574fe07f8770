"""What may not be left waiting, once all messages have been delivered and all deadlines have passed."""

from collections.abc import Mapping
from signal import SIGKILL

from callsheet._model.facts import Exited
from callsheet.actors.call import CallActor
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.base import Cluster
from callsheet.testing._simulator.stage import Broken


def check_stops_are_enforced(app: Application, cluster: Cluster) -> None:
    """Called when every deadline has passed. What should have been stopped may not end in its own time."""
    for rank in cluster.ranks.values():
        job = rank.launch.job
        is_unwanted = job.id in app.canceled and rank.home is None
        if rank.alive and not rank.troubled and rank.signal and is_unwanted and rank.signal != SIGKILL:
            raise Broken(
                "SIGKILL follows once the grace is over", f"{rank} has had only signal {rank.signal}"
            )
        if rank.alive and not rank.troubled and not rank.signal:
            peers = cluster.of(rank.launch)
            ends = [each.end for each in peers if each.end]
            is_held_back = any(
                each.script and each.script.is_held_back for each in peers
            )  # which is no stall
            reasons = {
                "was cancelled": job.id in app.canceled,
                "ran out of time": job.options.timeout or (job.options.stall_timeout and not is_held_back),
                "lost a peer": any(not isinstance(end, Exited) or end.exit_code for end in ends),
            }
            for reason in filter(reasons.get, reasons):
                raise Broken("What should stop is stopped", f"{rank} {reason}, and still runs")


def check_nothing_stranded(app: Application, cluster: Cluster) -> None:
    """Called when only slow tasks are left to move. A larger job may rightly keep cores free for itself."""
    if "silent" in cluster.health.values() or cluster.is_short or app.table.stage.most_cores:
        return  # a task may be waiting until the silence is noticed, or for something else than a core
    # By attempt, since a lost one may still be running beside its task's retry.
    launches = {r.launch.attempt: r.launch for host in cluster.health for r in cluster.tenants(host)}
    running = {launch.job.id for launch in launches.values()}
    booked = [slot for launch in launches.values() for slot in launch.slots]
    waiting = [
        task
        for task in app.table.live.values()
        if task.id not in running and task.dependencies is None and task.job.plan.demand
        if not (task.family and task.family.ended) and task.finished is None
        if not (task.job.plan.demand in app.table.held_up and app.table.holders_of(task))
    ]
    if app.table.stage.elastic and any(task.options.timeout for task in waiting):
        return  # it may be keeping off a host that ends too soon
    needs = [need for task in waiting for need in task.job.plan.demand]
    if len(needs) > len(waiting) or any(
        n.ranks * n.cores > 1 or n.gpus or n.cpus or n.memory or n.resources for n in needs
    ):
        return
    for host in app.table.stage.hosts:
        used = sum(slot.cores for slot in booked if slot.host == host.name)
        coreless = sum(not slot.cores for slot in booked if slot.host == host.name)
        if cluster.health[host.name] == "up" and host.name not in cluster.leaving:
            for task, need in zip(waiting, needs, strict=True):
                has_room = used < host.cores if need.cores else coreless < app.table.settings.coreless_ranks
                if has_room and need.host in (None, host.name):
                    raise Broken(
                        "No task waits while a core is free", f"{task.job.name} could run on {host.name}"
                    )


def check_no_call_stranded(app: Application, cluster: Cluster) -> None:
    if cluster.troubled:
        return  # a call may be waiting for news from a host, or for a kill
    for call in app.table.live.values():
        if not (isinstance(call, CallActor) and call.is_queued and call.dependencies is None):
            continue
        calls = (each for each in app.table.live.values() if isinstance(each, CallActor))
        same_line = [each for each in calls if (each.service, each.caller) == (call.service, call.caller)]
        if any(each.id < call.id and each.dependencies is not None for each in same_line):
            continue
        homes = [r for r in cluster.ranks.values() if r.launch.job.id == call.service.id and r.alive]
        # A call keeps its place until its children have ended.
        is_ending = any(each.family and each.family.ended for each in app.table.live.values())
        if len(homes) == call.options.size and all(home.has_room for home in homes) and not is_ending:
            running = {each.launch.attempt for home in homes for each in home.calls}
            if len(homes) == 1 or not running:
                raise Broken("No call waits while its service has room", f"{call.name} does")


def check_rest(app: Application, leftovers: Mapping[str, list[object]]) -> None:
    for task in app.tasks:
        if task.job.id not in app.woken:
            raise Broken("Every task ends", f"{task.job.name} stays {task.state} for ever")
    if not app.closed:
        app.submitting.check(at_rest=True)
    if app.asking:
        raise Broken(
            "Every waiter wakes", f"stacks() of {app.tasks[min(app.asking) - 1].job.name} is never answered"
        )
    for name, left in leftovers.items():
        if left:
            raise Broken("Nothing is left in any actor's tables", f"the {name} still holds {left}")

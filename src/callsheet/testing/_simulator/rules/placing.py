"""A launch gets what its task asked for, and its ranks see the GPUs of their host's ranks."""

from callsheet._model.gpus import showing
from callsheet._model.requests import Launch
from callsheet._model.resources import Host
from callsheet.testing._simulator.clusters.ranks import label
from callsheet.testing._simulator.stage import Broken


def check_slots(launch: Launch, up: dict[str, Host]) -> None:
    demand, slots = launch.job.plan.demand, launch.slots
    needs = [(need, index) for need in demand for index in range(need.ranks)]
    if [slot.rank for slot in slots] != list(range(len(needs))):
        raise Broken("Placement is honoured", f"{label(launch)} gets {slots}")
    for slot, (need, index) in zip(slots, needs, strict=True):
        neighbours, count = [each for each in slots if each.host == slot.host], need.gpus or 0
        env = dict(need.env or {})
        if any(each.gpus is not None for each in demand):
            visible = [gpu for each in neighbours for gpu in each.gpus]
            is_private = len(set(visible)) < len(visible) or any(gpu.startswith("MIG-") for gpu in visible)
            variables = up[slot.host].gpu_variables if slot.host in up else ()
            env = showing(slot.gpus if is_private else visible, variables) | env
        holds = {
            "host": slot.host in up and need.host in (None, slot.host),
            "cores": (slot.cores, slot.cpus) == (need.cores, need.cpus[index * need.cores :][: need.cores]),
            "GPUs": len(slot.gpus) == count and need.gpu_ids[index * count :][:count] in ((), slot.gpus),
            "share of a GPU": slot.gpu_share == need.gpu_share,
            "memory": slot.memory == need.memory,
            "directory": slot.cwd == need.cwd,
            "variables": dict(slot.env or {}) == env,
            "local rank": (slot.local_rank, slot.local_size) == (neighbours.index(slot), len(neighbours)),
        }
        for what in (what for what, is_right in holds.items() if not is_right):
            raise Broken("Placement is honoured", f"{label(launch, slot.rank)} gets the wrong {what}: {slot}")

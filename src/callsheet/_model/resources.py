"""What hosts have, what tasks need, and where ranks end up."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from callsheet._model.options import FrozenEnv, Options, Ranks


class Host(NamedTuple):
    """A machine, and the part of it that the runtime may use."""

    name: str
    cores: int
    cpus: tuple[int, ...] = ()
    """The ids that `cores=[...]` may name."""
    gpus: tuple[str, ...] = ()
    gpu_variables: tuple[str, ...] = ("CUDA_VISIBLE_DEVICES",)
    """The variables that choose among `gpus`. Empty if the allocation hides every GPU."""


class Slot(NamedTuple):
    """One rank's place."""

    rank: int
    host: str
    cores: int = 1
    cpus: tuple[int, ...] = ()
    """Its affinity, if the task named CPUs."""
    gpus: tuple[str, ...] = ()
    env: FrozenEnv | None = None
    """Its group's variables, and those that show it its job's GPUs."""
    cwd: str | None = None
    local_rank: int = 0
    local_size: int = 1


class Need(NamedTuple):
    """What each of `ranks` alike ranks needs. Exact ids are split evenly among them, in order."""

    ranks: int
    host: str | None
    cores: int
    cpus: tuple[int, ...]
    gpus: int | None
    gpu_ids: tuple[str, ...]
    env: FrozenEnv | None
    cwd: str | None


Demand: TypeAlias = tuple[Need, ...]


def _shares(name: str, groups: Sequence[Ranks], shared: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """Return each group's count per rank and exact ids, dealing the task's ids to groups without any."""
    heirs = sum(group.count for group in groups if getattr(group, name) is None)
    shares: list[tuple[Any, tuple[Any, ...]]] = []
    dealt = 0
    for group in groups:
        own = getattr(group, name)
        value, ranks = (shared, heirs) if own is None else (own, group.count)
        if not isinstance(value, tuple):
            shares.append((value, ()))
            continue
        each, spare = divmod(len(value), ranks)
        if spare:
            raise ValueError(
                f"{name}={list(value)} cannot be split evenly over {ranks} ranks. "
                f"List a multiple of {ranks} ids, or give a count per rank."
            )
        if own is None:
            value = value[dealt : dealt + each * group.count]
            dealt += len(value)
        shares.append((each, value))
    return shares


def demand_of(options: Options) -> Demand:
    return _demand(options.ranks, options.host, options.cores, options.gpus)


@lru_cache
def _demand(ranks: Any, host: str | None, cores: object, gpus: object) -> Demand:
    groups = ranks if isinstance(ranks, tuple) else (Ranks(ranks or 1),)
    shares = zip(groups, _shares("cores", groups, cores), _shares("gpus", groups, gpus), strict=True)
    return tuple(
        Need(group.count, host if group.host is None else group.host, *cpu, *gpu, group.env, group.cwd)
        for group, cpu, gpu in shares
    )


def limit_host(host: Host, cores: int | None, gpus: int | tuple[str, ...] | None) -> Host:
    """Apply `Runtime(cores=, gpus=)`. Where no GPU is found, and none is hidden, the user's word is taken."""
    if gpus and not (host.gpus or host.gpu_variables):
        raise ValueError(
            f"gpus asks for GPUs on host {host.name}, but CUDA_VISIBLE_DEVICES or a variable like it hides "
            "them all. Unset it, or ask the batch system for GPUs."
        )
    if isinstance(gpus, int):
        if host.gpus and gpus > len(host.gpus):
            raise ValueError(f"gpus={gpus} is more than host {host.name} has. {gpus_of(host)}")
        gpus = host.gpus[:gpus] or tuple(map(str, range(gpus)))
    elif gpus and host.gpus and (foreign := [gpu for gpu in gpus if gpu not in host.gpus]):
        raise ValueError(f"GPU {foreign[0]} is outside the allocation. {gpus_of(host)}")
    return host._replace(cores=cores or host.cores, gpus=host.gpus if gpus is None else gpus)


def gpus_of(host: Host) -> str:
    return f"Host {host.name} has {'GPUs ' + ', '.join(host.gpus) if host.gpus else 'no GPUs'}."

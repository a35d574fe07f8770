"""What each vendor's variables say about the GPUs that a process may use.

A batch system grants GPUs by setting these variables, and callsheet passes a share on to each task by setting
them again. No vendor's library is loaded for it. An id is kept as the text that the allocation used, since it
may be an index, a UUID or a tile.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
LEVEL_ZERO = "ZE_AFFINITY_MASK"
GPU_VARIABLES = (CUDA, HIP, ROCR, LEVEL_ZERO)

_ID = re.compile(r"\d+|(?:GPU|MIG)-\S+")
_DEVICE_OR_TILE = re.compile(r"\d+(?:\.\d+)*")
# To Level Zero an empty mask is no mask, but it passes over a device that does not exist.
_NO_INTEL_DEVICE = "9999"


def allocated_gpus(env: Mapping[str, str], nvidia: int, amd: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the ids of a host's GPUs, and the variables that choose among them.

    `nvidia` and `amd` count the devices that are present. Slurm sets every vendor's variable, and many
    workstations have an AMD GPU in the processor beside their NVIDIA cards, so NVIDIA's come first.

    If a variable is set and hides every GPU, no variables are returned, which is how `Host` records that.
    """
    hip_or_cuda = tuple(name for name in (HIP, CUDA) if name in env)  # AMD's runtime obeys both
    only_amd_granted = CUDA not in env and (HIP in env or ROCR in env)
    intel_granted = env.get(LEVEL_ZERO, "") not in ("", "default")
    amd_granted = amd and (hip_or_cuda or ROCR in env)

    variables: tuple[str, ...]
    if nvidia and not only_amd_granted:
        variables = (CUDA,)
        ids = _listed(env[CUDA], _ID) if CUDA in env else _counted(nvidia)
    elif intel_granted and not amd_granted:
        # With no device in sight the vendor is unknown, so the others' variables are kept in step.
        variables = (LEVEL_ZERO, *hip_or_cuda)
        ids = _listed(env[LEVEL_ZERO], _DEVICE_OR_TILE)
    elif hip_or_cuda:
        variables = hip_or_cuda
        ids = _listed(env[hip_or_cuda[0]], _ID)
        if ROCR in env and (amd or HIP in env):
            # These count within ROCR's list, which therefore stays as it is.
            within = _counted(len(_listed(env[ROCR], _ID)))
            ids = tuple(takewhile(lambda gpu: gpu in within or not gpu.isdecimal(), ids))
    elif ROCR in env:
        variables = (ROCR,)
        ids = _listed(env[ROCR], _ID)
    elif amd:
        return _counted(amd), (ROCR,)
    else:
        return (), (CUDA,)  # none was found and none is hidden, so `Runtime(gpus=)` may still name some
    if not ids:
        return (), ()
    return ids, variables


def showing(gpus: Sequence[str], variables: Sequence[str]) -> dict[str, str]:
    """Return the variables under which a process sees just these GPUs."""
    env = dict.fromkeys(variables, ",".join(gpus))
    if env.get(LEVEL_ZERO) == "":
        env[LEVEL_ZERO] = _NO_INTEL_DEVICE
    return env


def is_mig(gpu: str) -> bool:
    """Whether an id names one of the instances that an NVIDIA GPU can be split into."""
    return gpu.startswith("MIG-")


def _counted(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _listed(value: str, pattern: re.Pattern[str]) -> tuple[str, ...]:
    """Return a variable's distinct ids. It ends at its first invalid entry, such as "-1" or "NoDevFiles"."""
    entries = [entry.strip() for entry in value.split(",")]
    valid = takewhile(pattern.fullmatch, entries)
    return tuple(dict.fromkeys(valid))

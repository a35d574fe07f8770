"""What each vendor's variables say about the GPUs that a process may use."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

CUDA, HIP, ROCR, LEVEL_ZERO = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
GPU_VARIABLES = (CUDA, HIP, ROCR, LEVEL_ZERO)

_ID = re.compile(r"\d+|(?:GPU|MIG)-\S+")
_DEVICE_OR_TILE = re.compile(r"\d+(?:\.\d+)*")
# To Level Zero an empty mask is no mask, but it passes over a device that does not exist.
_NO_INTEL_DEVICE = "9999"


def allocated_gpus(env: Mapping[str, str], nvidia: int, amd: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the ids of a host's GPUs, and the variables that choose among them.

    `nvidia` and `amd` count the devices that are present. Slurm sets every vendor's variable, and many
    workstations have an AMD GPU in the processor beside their NVIDIA cards, so NVIDIA's come first.
    """
    if nvidia and (CUDA in env or not env.keys() & {HIP, ROCR}):
        variables: tuple[str, ...] = (CUDA,)
        ids = _listed(env[CUDA], _ID) if CUDA in env else _counted(nvidia)
    elif env.get(LEVEL_ZERO, "") not in ("", "default") and not (amd and env.keys() & {HIP, CUDA, ROCR}):
        # With no device in sight the vendor is unknown, so the others' variables are kept in step.
        variables = (LEVEL_ZERO, *(name for name in (HIP, CUDA) if name in env))
        ids = _listed(env[LEVEL_ZERO], _DEVICE_OR_TILE)
    elif variables := tuple(name for name in (HIP, CUDA) if name in env):
        ids = _listed(env[variables[0]], _ID)
        if ROCR in env and (amd or HIP in env):
            # These count within ROCR's list, which therefore stays as it is.
            within = _counted(len(_listed(env[ROCR], _ID)))
            ids = tuple(takewhile(lambda gpu: gpu in within or not gpu.isdecimal(), ids))
    elif ROCR in env:
        variables, ids = (ROCR,), _listed(env[ROCR], _ID)
    else:
        return _counted(amd), (ROCR if amd else CUDA,)
    return ids, variables if ids else ()


def showing(gpus: Sequence[str], variables: Sequence[str]) -> dict[str, str]:
    """Return the variables under which a process sees just these GPUs."""
    listed = ",".join(gpus)
    return {name: listed or (_NO_INTEL_DEVICE if name == LEVEL_ZERO else "") for name in variables}


def is_mig(gpu: str) -> bool:
    return gpu.startswith("MIG-")


def _counted(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _listed(value: str, pattern: re.Pattern[str]) -> tuple[str, ...]:
    """A list ends at its first invalid entry, such as "-1" or Slurm's "NoDevFiles"."""
    return tuple(dict.fromkeys(takewhile(pattern.fullmatch, map(str.strip, value.split(",")))))

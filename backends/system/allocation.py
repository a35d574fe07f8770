"""What this process may use of its machine: the allocation, not the hardware.

Under a batch system or in a container, `os.cpu_count` names far more cores than a program is given.
"""

import math
import os
import re
from collections.abc import Iterator
from glob import glob

from callsheet._model.gpus import allocated_gpus
from callsheet._model.resources import Host

_CGROUPS = "/sys/fs/cgroup"


def this_host(name: str) -> Host:
    cpus = tuple(sorted(os.sched_getaffinity(0)))
    return Host(name, min([len(cpus), *_cpu_quotas()]), cpus, *_gpus())


def _own_cgroups(controller: str) -> Iterator[str]:
    """Yield this process's cgroups for a controller, in both versions, each before its parents."""
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            steps = [step for step in path.split("/") if step]
            for depth in range(len(steps), -1, -1):
                yield os.path.join(_CGROUPS, controllers, *steps[:depth])


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path)) as file:
            return file.read()
    except OSError:
        return ""  # which of these files exist depends on the kernel and the container


def _cpu_quotas() -> Iterator[int]:
    for group in _own_cgroups("cpu"):
        text = _read(group, "cpu.max") or _read(group, "cpu.cfs_quota_us") + _read(group, "cpu.cfs_period_us")
        if match := re.fullmatch(r"(\d+)\s+(\d+)\s*", text):
            quota, period = map(int, match.groups())
            yield math.ceil(quota / period)


def out_of_memory_kills() -> int:
    """Return how many processes the kernel has killed in this cgroup for want of memory."""
    for group in _own_cgroups("memory"):
        text = _read(group, "memory.events") or _read(group, "memory.oom_control")
        if match := re.search(r"^oom_kill (\d+)", text, re.M):
            return int(match[1])
    return 0


def _gpus() -> tuple[tuple[str, ...], tuple[str, ...]]:
    nodes = glob("/sys/class/kfd/kfd/topology/nodes/*/properties")  # CPUs are among them
    amd = sum(bool(re.search(r"^simd_count [1-9]", _read(node), re.M)) for node in nodes)
    return allocated_gpus(os.environ, nvidia=len(glob("/dev/nvidia[0-9]*")), amd=amd)

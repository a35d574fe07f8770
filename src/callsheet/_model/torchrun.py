"""The variables that torchrun gives a rank, beyond its number and the job's size and address.

Libraries such as PyTorch Lightning take TORCHELASTIC_RUN_ID to mean that the ranks exist already, and
otherwise may start their own. Left out are those that name what only torchrun has, such as its error file.
"""

import os
from collections.abc import Mapping, Sequence

# Task ids are unique only in a process. A fork of it has the same token, but another process id.
_TOKEN = os.urandom(6).hex()


class TorchrunVariables:
    def __init__(
        self, hosts: Sequence[str], task_id: int, attempt: int, retries: int, inherited: Mapping[str, str]
    ) -> None:
        """`hosts` has each rank's. torchrun calls the ranks of one host a group."""
        self._hosts = hosts
        self._groups = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
        self._common = {
            "GROUP_WORLD_SIZE": str(len(self._groups)),
            "ROLE_NAME": "default",
            "ROLE_WORLD_SIZE": str(len(hosts)),
            "TORCHELASTIC_RUN_ID": f"{_TOKEN}-{os.getpid()}-{task_id}",
            "TORCHELASTIC_RESTART_COUNT": str(attempt - 1),
            "TORCHELASTIC_MAX_RESTARTS": str(retries),
            "TORCHELASTIC_USE_AGENT_STORE": "False",  # so rank 0 serves the store
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": inherited.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        }

    def of(self, rank: int) -> dict[str, str]:
        return self._common | {"GROUP_RANK": str(self._groups[self._hosts[rank]]), "ROLE_RANK": str(rank)}

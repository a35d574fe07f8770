"""A server for PMI-1, the protocol by which MPICH and its descendants form a world. It does no I/O.

The protocol is a table of strings and a barrier, spoken in lines such as `cmd=get kvsname=job key=address`.
MPICH's own launcher, Hydra, is not used for it. Hydra is of no use on Dragon, and it ends an aborted job by
killing its own children without saying which rank aborted. It would also have to be chosen beforehand, and
nobody can tell which MPI a shell script is going to run.
"""

import itertools
import secrets
from collections.abc import Sequence
from typing import NamedTuple, Protocol

# Hydra's own limits
_MAXES = "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024"
_VALUE_BYTES = 1024
_LARGEST_ID = 2**31 - 1  # a client reads it with `atoi`

_OWN_LAUNCHER = "Leave out `mpi` and `ranks`, and run the program's own mpiexec as the command."


class Client(NamedTuple):
    rank: int
    number: int


class PmiListener(Protocol):
    def answer(self, client: Client, data: bytes) -> None:
        """Send to a client. Empty bytes hang up."""

    def aborted(self, rank: int, code: int) -> None:
        """The rank called `MPI_Abort`, and expects to be killed."""

    def refused(self, rank: int, reason: str) -> None:
        """The rank waits for something that it will never get."""


class PmiServer:
    def __init__(self, hosts: Sequence[str], line_bytes: int, listener: PmiListener) -> None:
        """`hosts` has each rank's."""
        self.password = str(1 + secrets.randbelow(_LARGEST_ID))
        """The ranks' PMI_ID. Their ports tell them apart, so it can serve to keep other users out."""
        self.unfinalized: set[int] = set()
        """The ranks in which a program has hung up without calling `MPI_Finalize`."""
        self._size = len(hosts)
        self._line_bytes = line_bytes
        self._listener = listener
        self._name = f"callsheet_{secrets.token_hex(8)}"  # MPICH names its shared memory after it
        self._values: dict[str, str] = {}
        if len(mapping := _process_mapping(hosts)) < _VALUE_BYTES:  # else the ranks compare host names
            self._values["PMI_process_mapping"] = mapping
        self._services: dict[str, str] = {}
        self._unfinished_lines: dict[Client, bytes] = {}
        self._joined: dict[int, Client] = {}  # by rank
        self._at_barrier: dict[int, Client] = {}
        self._departed: int | None = None

    def is_connected(self, rank: int) -> bool:
        return rank in self._joined

    def receive(self, client: Client, data: bytes) -> None:
        """Take a client's next bytes, which are empty if it has hung up."""
        *lines, rest = (self._unfinished_lines.pop(client, b"") + data).split(b"\n")
        for line in lines:
            self._serve(client, line.decode("latin-1"))
        if not data or len(rest) > self._line_bytes:
            self._hang_up(client)
        elif rest:
            self._unfinished_lines[client] = rest

    def note_departure(self, rank: int) -> None:
        """A rank has ended well, so nothing else will stop those that wait for it."""
        self._departed = rank
        self._check_barrier()

    def _hang_up(self, client: Client) -> None:
        if self._joined.get(client.rank) == client:
            self.unfinalized.add(client.rank)
        self._leave(client)
        self._listener.answer(client, b"")

    def _leave(self, client: Client) -> None:
        for table in (self._joined, self._at_barrier):
            if table.get(client.rank) == client:
                del table[client.rank]

    def _serve(self, client: Client, line: str) -> None:
        # A value is last on its line, and may hold anything.
        line, _, value = line.partition(" value=")
        fields = {name: text for name, _, text in (word.partition("=") for word in line.split())}
        command = fields.get("cmd") or fields.get("mcmd")
        if self._joined.get(client.rank) != client:
            reply = self._greet(client, command, fields)
        else:
            reply = self._obey(client, command, fields, value)
        if reply is not None:
            self._listener.answer(client, f"{reply}\n".encode("latin-1"))

    def _greet(self, client: Client, command: str | None, fields: dict[str, str]) -> str | None:
        rank = client.rank
        if command == "init":  # PMI-2 has no `initack`
            self._listener.refused(rank, f"Its MPI speaks PMI-2, and only PMI-1 is served. {_OWN_LAUNCHER}")
        elif command != "initack" or fields.get("pmiid") != self.password:
            self._hang_up(client)
        elif rank in self._joined:
            self._listener.refused(
                rank,
                "Two of its processes called MPI_Init, and only one can be this rank. "
                "Start the other without the PMI_ variables.",
            )
        else:
            self._joined[rank] = client
            return f"cmd=initack\ncmd=set size={self._size}\ncmd=set rank={rank}\ncmd=set debug=0"
        return None

    def _obey(self, client: Client, command: str | None, fields: dict[str, str], value: str) -> str | None:
        key, service = fields.get("key", ""), fields.get("service", "")
        match command:
            case "init":
                return "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case "get_maxes":
                return _MAXES
            case "get_appnum":
                return "cmd=appnum appnum=0"
            case "get_my_kvsname":
                return f"cmd=my_kvsname kvsname={self._name}"
            case "get_universe_size":
                return f"cmd=universe_size size={self._size}"
            case "put":
                self._values[key] = value
                return "cmd=put_result rc=0 msg=success"
            case "get" if key in self._values:
                return f"cmd=get_result rc=0 msg=success value={self._values[key]}"
            case "get":
                return "cmd=get_result rc=-1 msg=not_found value=unknown"
            case "publish_name" if service not in self._services:
                self._services[service] = fields.get("port", "")
                return "cmd=publish_result info=ok rc=0 msg=success"
            case "publish_name":
                return "cmd=publish_result info=ok rc=1 msg=key_already_present"
            case "lookup_name" if service in self._services:
                return f"cmd=lookup_result port={self._services[service]} info=ok rc=0 msg=success"
            case "lookup_name":
                return "cmd=lookup_result rc=1 msg=service_not_found"
            case "unpublish_name" if service in self._services:
                del self._services[service]
                return "cmd=unpublish_result info=ok rc=0 msg=success"
            case "unpublish_name":
                return "cmd=unpublish_result info=ok rc=1 msg=service_not_found"
            case "finalize":
                self._leave(client)
                return "cmd=finalize_ack"
            case "barrier_in":
                self._at_barrier[client.rank] = client
                self._check_barrier()
            case "abort":
                code = fields.get("exitcode", "")
                self._listener.aborted(client.rank, int(code) if code.removeprefix("-").isdecimal() else 1)
            case _:
                wanted = "MPI_Comm_spawn" if command == "spawn" else f"the PMI command {command!r}"
                self._listener.refused(
                    client.rank, f"It needs {wanted}, which is not served. {_OWN_LAUNCHER}"
                )
        return None

    def _check_barrier(self) -> None:
        if len(self._at_barrier) == self._size:
            waiting, self._at_barrier = self._at_barrier, {}
            for client in waiting.values():
                self._listener.answer(client, b"cmd=barrier_out\n")
        elif self._at_barrier and self._departed is not None:
            reason = (
                f"It waits in MPI_Init or MPI_Finalize for rank {self._departed}, which has ended. "
                "Every rank must call both."
            )
            self._listener.refused(min(self._at_barrier), reason)


def _process_mapping(hosts: Sequence[str]) -> str:
    """Say which ranks share a host, as blocks of (first host, number of hosts, ranks on each)."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    blocks: list[list[int]] = []
    for host, ranks in itertools.groupby(hosts):
        number, count = numbers[host], len(list(ranks))
        if blocks and blocks[-1][0] + blocks[-1][1] == number and blocks[-1][2] == count:
            blocks[-1][1] += 1
        else:
            blocks.append([number, 1, count])
    return f"(vector,{','.join(f'({first},{span},{each})' for first, span, each in blocks)})"

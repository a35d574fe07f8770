"""What the application and an agent say about the port through which an MPI rank finds its world.

`agents/mpi_world.py` explains the arrangement. Every `clock` is the agent's `time.monotonic`.
"""

from typing import NamedTuple, TypeAlias

# From the application to an agent


class OpenMpiPort(NamedTuple):
    """Answer with `MpiPortOpened` or `LaunchFailed`, and listen until `CloseMpiPorts`."""

    launch_id: int
    rank: int
    pmix_server: tuple[str, int] | None
    """Where the rank's launcher listens, if it has one."""


class AnswerPmi(NamedTuple):
    launch_id: int
    rank: int
    client: int
    data: bytes
    """Empty to hang up."""


class CloseMpiPorts(NamedTuple):
    launch_id: int


# From an agent to the application


class MpiPortOpened(NamedTuple):
    launch_id: int
    rank: int
    port: int


class PmiSaid(NamedTuple):
    launch_id: int
    rank: int
    client: int
    """Which connection to the rank's port. A script may run several MPI programs in turn."""
    data: bytes
    """Empty when the client has hung up."""
    clock: float


class PmixAborted(NamedTuple):
    """The rank called `MPI_Abort`, and waits to be killed."""

    launch_id: int
    rank: int
    code: int
    clock: float


class MpiUnserved(NamedTuple):
    """The rank's MPI library asked for its world, and cannot get it."""

    launch_id: int
    rank: int
    error: str | None
    """None if it wants a PMIx server and there is none."""
    clock: float


MpiRequest: TypeAlias = OpenMpiPort | AnswerPmi | CloseMpiPorts
MpiNews: TypeAlias = MpiPortOpened | PmiSaid | PmixAborted | MpiUnserved

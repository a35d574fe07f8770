"""What a worker gets from its agent as it starts.

It is all numbers and plain values, so that it can be pickled for a worker that needs a new interpreter.
"""

from collections.abc import Mapping
from typing import NamedTuple

from callsheet._model.settings import Settings


class WorkerDescriptors(NamedTuple):
    """All that stays open in a worker, beside its standard streams."""

    channel: int
    """The socket to the agent."""
    tickets: int
    questions: int
    """The agent writes a byte here to ask the probe for a stack."""
    stdout: int
    stderr: int
    answers: int
    """What the probe says."""
    faults: int
    """What `faulthandler` writes."""
    # The reading side of those four, only to see whether they are empty.
    unread_stdout: int
    unread_stderr: int
    unread_answers: int
    unread_faults: int
    journal: int


class Inheritance(NamedTuple):
    """What is the same for every worker of one agent."""

    settings: Settings
    host_env: Mapping[str, str] | None
    """The variables of this host, if it is not the application's."""
    descriptor_limits: tuple[int, int]
    """As they were before the agent raised its own."""
    agent: int
    """Its process id."""

"""What a worker gets from its agent."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from callsheet._model.settings import Settings

TICKET = struct.Struct("q")
"""A run may start only with its ticket, a number that the worker reads from a pipe. The agent can read
the same pipe, so whatever tickets it gets back belong to runs that have not started and now never will."""


class WorkerEnds(NamedTuple):
    channel: int
    tickets: int
    ask: int
    stdout: int
    stderr: int
    answers: int
    faults: int
    # The reading ends of those four, only to see whether they are empty.
    unread_stdout: int
    unread_stderr: int
    unread_answers: int
    unread_faults: int
    journal: int


class Inheritance(NamedTuple):
    settings: Settings
    host_env: Mapping[str, str] | None
    descriptor_limits: tuple[int, int]
    agent: int

"""Tickets: how an agent takes back a rank that it has sent ahead, without asking the worker.

A worker is sent many brief ranks at once, and may then be stuck in one of them for hours. The ranks behind
that one must still be cancelled or moved, and must then never start. A message could not do that, since a
busy worker reads none.

So the ranks that a worker is sent are numbered from 0, and the agent writes each number, the ticket, to a
pipe. The worker starts a rank only after reading its ticket from that pipe. The agent can read the same
pipe, and the kernel gives each ticket to exactly one reader. Whatever tickets the agent gets back belong
to ranks that have not started and never will.
"""

import array
import os
import select
import struct

from callsheet.backends.system.pipes import read_available

TICKET = struct.Struct("q")

MOST_TICKETS = select.PIPE_BUF // TICKET.size
"""What even the smallest pipe takes in one write, so that the agent never waits or writes half a ticket."""


class TicketIssuer:
    """The agent's side."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reading = reading
        self._writing = writing
        self._issued = 0

    def issue(self, count: int) -> None:
        numbers = range(self._issued, self._issued + count)
        self._issued += count
        os.write(self._writing, array.array(TICKET.format, numbers))

    def withdraw(self) -> int:
        """Take back the tickets that the worker has not drawn, which are the newest, and count them."""
        return len(read_available(self._reading)) // TICKET.size


class TicketHolder:
    """The worker's side."""

    def __init__(self, reading: int) -> None:
        self._reading = reading
        self._number = -1  # of the rank in hand
        self._ticket = (
            -1
        )  # the last one drawn; it is ahead of the number if the agent took back those between

    def claim_next(self) -> bool:
        """Return whether the next of the ranks that have arrived may start."""
        self._number += 1
        if self._ticket < self._number:
            try:
                (self._ticket,) = TICKET.unpack(os.read(self._reading, TICKET.size))
            except BlockingIOError:
                return False  # the agent took it back
        return self._ticket == self._number

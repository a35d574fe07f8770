"""Ranks that end an MPI job on purpose, which their exit status need not show."""

import re

from callsheet._model.facts import Problem
from callsheet._model.failures import FailureKind

MPI_ABORT = Problem(FailureKind.EXITED, "called MPI_Abort")
"""The problem of a rank that aborted its job. It has failed even if its code is 0."""
NOT_FINALIZED = Problem(FailureKind.EXITED, "it did not call MPI_Finalize")
"""The problem of a program that left its world early, with code 0."""

_NOTICE = re.compile(r"^(?:-+\n)?(?:Abort\(.*application called MPI_Abort|MPI_ABORT was invoked)", re.M)


def split_at_notice(stderr: str) -> tuple[str, str]:
    """Return a rank's own words, and then its MPI library's notice of an abort, which may be empty."""
    found = _NOTICE.search(stderr)
    return (stderr[: found.start()], stderr[found.start() :]) if found else (stderr, "")

"""The steps with files around one rank, which are the same for a function and for a program."""

import os
import pickle
from collections.abc import Callable
from contextlib import ExitStack

from callsheet._model.failures import FailureKind
from callsheet._model.files import Files, Report, WithFiles
from callsheet._model.settings import Settings
from callsheet.backends.node.worker.files import streams
from callsheet.backends.node.worker.files.digests import TooMuchToHash
from callsheet.backends.node.worker.files.looking import AbsentInput, look_after, look_before
from callsheet.backends.node.worker.outcome import CannotStart, Outcome
from callsheet.backends.wire import payloads
from callsheet.backends.wire.messages import Setup


class RankFiles(ExitStack):
    """Making one gets the files ready, or raises `CannotStart`. Leaving its block closes them."""

    def __init__(self, files: Files, setup: Setup, settings: Settings, beat: Callable[[], None]) -> None:
        super().__init__()
        self._files = files
        self._settings = settings
        self._is_only_rank = (setup.size or 1) == 1
        if files.makes_directory:
            _make_directory(files.path_of(files.directory))
        try:
            self._before = look_before(files)
        except AbsentInput as error:
            raise CannotStart(str(error), FailureKind.INPUT) from None
        self.streams: dict[int, int] = {}
        if files.stdout or files.stderr:
            self._open_streams(setup, beat)

    def with_report(self, value: object) -> object:
        """Add what the application needs to know of the files to the value of a rank that ended well."""
        report: Report = self._before
        # Other ranks may still be writing. And much hashing here would count towards the task's timeout.
        # In both cases the application has the files looked at later, by a job of its own.
        if self._is_only_rank:
            try:
                report = look_after(self._files, [self._before], self._settings.prompt_hash_bytes)
            except TooMuchToHash:
                report = self._before
        return WithFiles(value, (report,))

    def with_evidence(self, outcome: Outcome) -> Outcome:
        """Complete the outcome of a program that has run."""
        if outcome.exit_code == 0:
            said = self.with_report(None)
        elif self.streams:
            said = streams.search(self.streams, self._settings)
        else:
            return outcome
        return outcome._replace(payload=payloads.dumps(said, self._settings, pickle.Pickler))

    def _open_streams(self, setup: Setup, beat: Callable[[], None]) -> None:
        try:
            self.streams = streams.open_streams(self._files, setup.slot.rank, self)
        except OSError as error:
            self.close()
            raise CannotStart(f"Its output cannot go to {error.filename!r}: {error.strerror}") from error
        if setup.stall_timeout is not None:
            self.enter_context(streams.beating_as_they_grow(self.streams, setup.stall_timeout, beat))


def _make_directory(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise CannotStart(f"Its workdir {path!r} cannot be made: {error.strerror}") from error

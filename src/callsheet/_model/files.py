"""A task's files as values: which ones it has, and what was seen of them on its host.

Only the host can look, since the application may not see the same file system. The names here are relative
unless the user made them absolute, so a project and its record can be moved together and still resume.
"""

import os
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple, TypeAlias

RANK = "{rank}"
"""In the path of a redirected stream, it stands for the rank's number."""


class Use(StrEnum):
    """What the way in which a task names a file says about it."""

    ANY = "any"
    PATTERN = "pattern"
    """A word of a shell line that the shell expands. Each match is like `ANY`."""
    READ = "read"
    CODE = "code"
    """The program itself, or the script of an interpreter. A `version` stands in for these."""
    WRITTEN = "written"


class Files(NamedTuple):
    """All that a host needs to know of one task's files. A task without any has None instead."""

    base: str
    """The application's directory at `spawn`."""
    directory: str = ""
    """The task's directory, from `base`."""
    makes_directory: bool = False
    inputs: tuple[str, ...] = ()
    """These four are the options, as given. They are relative to `directory`."""
    outputs: tuple[str, ...] = ()
    stdout: str | None = None
    stderr: str | None = None
    record: str | None = None
    """The record's folder, if the task's value is to be stored. Only then are files hashed."""
    named: Mapping[str, Use] | None = None
    """The words that may be files, relative to `base`."""
    takes_values: bool = False
    """Whether the values of the handles among its arguments are still to be searched for more."""

    def name_of(self, given: str) -> str:
        """Return a path that is relative to `directory` as one that is relative to `base`."""
        return os.path.join(self.directory, given)

    def path_of(self, name: str) -> str:
        return os.path.join(self.base, name)


class Stamp(NamedTuple):
    """What `stat` says of a file. While it stays the same, so do the contents."""

    size: int
    modified: int
    inode: int
    changed: int
    """The time of the last change of any kind, which unlike `modified` cannot be set back."""


class Role(StrEnum):
    """What a file was to a task that ran. The values are part of a record's format."""

    INPUT = "input"
    OUTPUT = "output"
    # The others are for files that were only named.
    READ = "read"
    CODE = "code"
    MADE = "made"
    CHANGED = "changed"
    """It was there before, and the task changed it in place."""
    REMOVED = "removed"
    FOLDER = "folder"


class Seen(NamedTuple):
    """One declared input or output, or one named file."""

    role: str
    name: str
    """For a declared one, the path or pattern as it was given."""
    versions: Mapping[str, str]
    """For each file whose contents count: its digest, a space and its stamp. Either may be empty."""


class Before(NamedTuple):
    """What one rank saw just before it started."""

    inputs: tuple[Seen, ...]
    outputs: Mapping[str, Stamp]
    named: Mapping[str, Stamp]


class After(NamedTuple):
    """What was seen once all of a task's ranks had ended well."""

    seen: tuple[Seen, ...] = ()
    missing: str = ""
    """If a declared output was not written, the message of the failure."""


Report: TypeAlias = Before | After


class WithFiles(NamedTuple):
    """A task's value, on its way to the task actor with its ranks' reports."""

    value: object
    reports: tuple[Report, ...]


class Comparison(NamedTuple):
    """How a task's files stand against what a record has."""

    changed: tuple[str, ...] = ()
    renewed: tuple[Seen, ...] | None = None
    """If nothing changed but some stamps, what the record should have instead."""


def digest_in(version: str) -> str:
    digest, _, _ = version.partition(" ")
    return digest


def is_pattern(given: str) -> bool:
    return "*" in given or "?" in given or "[" in given

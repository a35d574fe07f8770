"""A package that is too large to walk, and so counts whole: what its files say without being parsed.

Every file counts, imported or not, so that a fingerprint does not depend on what the application has loaded.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES

from callsheet._pickling.bytecode import Uses, uses_in_text
from callsheet._usercode.catalog import catalog, folders_of, read_file, stamp_of

_SHARE_OF_TIME = 0.1  # spent looking at files that are not loaded, which may be too many for every task
_SUFFIXES = (".py", *EXTENSION_SUFFIXES)
_IMPORT = re.compile(rb"import[ (\\]([\w., \t]*)")
_ASSIGNED = re.compile(rb"\.(?<!self\.)(\w++) *+=(?!=)")
_BEFORE_AN_IMPORT = re.compile(rb"(?:.*[:;])?\s*(?:from\s+([\w.]+)\s*)?")


class Package:
    def __init__(self, name: str) -> None:
        self.name = name
        loaded = {source.path: source for source in catalog.loaded() if source.chain[0] == name}
        self._paths = sorted({*_files_of(name), *filter(None, loaded)})
        self._stamps = {path: stamp_of(path) for path in self._paths if path not in loaded}
        self._next_look = 0.0
        self._is_unedited = True
        self.size = 0
        self.imported: set[str] = set()
        """The first names of the modules that it imports."""
        digest, texts = hashlib.sha256(), []
        root = os.path.commonpath(self._paths) if self._paths else ""
        for path in self._paths:
            text = (loaded[path].text if path in loaded else None) or read_file(path) or b""
            digest.update(b"%s\0%d\0%s" % (os.fsencode(path[len(root) :]), len(text), text))
            if path.endswith(".py"):
                texts.append(text)
                self.size += len(text)
                self.imported.update(_imported_by(text))
        self.assigned = {each.decode() for text in texts for each in _ASSIGNED.findall(text)}
        """The attributes that it assigns, on anything but `self`."""
        self.digest = digest.hexdigest()
        self.uses: Uses = uses_in_text(b"\n".join(texts))
        self._edition = catalog.edition

    def is_unedited(self) -> bool:
        """Whether the files that the application has not loaded were as they had been, a moment ago."""
        if time.monotonic() >= self._next_look:
            self._look()
        return self._is_unedited

    def _look(self) -> None:
        began = time.monotonic()
        self._is_unedited &= all(stamp_of(path) == stamp for path, stamp in self._stamps.items())
        self._next_look = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def _is_current(self) -> bool:
        if self._edition is not catalog.edition:
            return False
        self._look()
        if not self._is_unedited:
            catalog.begin_edition()  # a worker may have imported the old text
            return False
        paths = {source.path for source in catalog.loaded() if source.chain[0] == self.name and source.path}
        return paths.issubset(self._paths)


_known: dict[str, Package] = {}


def package_named(name: str) -> Package:
    if name not in _known or not _known[name]._is_current():
        _known[name] = Package(name)
    return _known[name]


def _files_of(name: str) -> Iterator[str]:
    if (source := catalog.source(name)) and source.path:
        yield source.path
    for top in folders_of(name):
        seen = set()
        for folder, inner, files in os.walk(top, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:  # links may lead in a circle
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted(each for each in inner if each.isidentifier() and each != "__pycache__")
            yield from (os.path.join(folder, each) for each in files if each.endswith(_SUFFIXES))


def _imported_by(text: bytes) -> Iterator[str]:
    for found in _IMPORT.finditer(text):
        line = text.rfind(b"\n", 0, found.start()) + 1
        if before := _BEFORE_AN_IMPORT.fullmatch(text, line, found.start()):
            for module in [before[1]] if before[1] else found[1].split(b","):
                if name := module.strip().partition(b" ")[0].partition(b".")[0]:
                    yield name.decode()

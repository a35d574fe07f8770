"""The source of each of the user's modules, as the application has it.

Workers import from these texts and not from the disk, so saving a file changes nothing until the application
reloads it. Texts are only ever added to an edition. When one has to be replaced a new edition begins, and
its tasks get new workers, since reloading a module in place is never quite right.

Python does not keep the text that it imported. A file is therefore read when callsheet first comes across
it, and if it was edited before that, the module's own contents are sent along to put it right.
"""

import ast
import gc
import io
import itertools
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from callsheet._model.requests import ModuleText
from callsheet._pickling.bytecode import Chain, nested_code
from callsheet._pickling.picklers import attributes_of
from callsheet._usercode.changes import Changes
from callsheet._usercode.origins import is_users, is_users_file
from callsheet._usercode.syntax import Syntax
from callsheet._usercode.trees import compile_quietly, definitions_in, parse

_CLOCK_SLACK = 60.0  # between this host and a file server
LONGEST_NAME = 32  # only imports that lead in a circle make longer ones, and would do so without end
_ASSIGNMENT = re.compile(r"\n[ \t]*+(\w++)[ \t]*+(?::[^=\n]++)?=(?!=)[ \t]*+(.*)")
_edition_numbers = itertools.count(1)


class Source:
    """One module's text, and what can be learnt from it."""

    def __init__(self, name: str, path: str | None, spec: ModuleSpec | None, text: bytes | None) -> None:
        self.name, self.path, self.text = name, path, text
        self.chain = tuple(name.split("."))
        self.spec = spec
        """That of the loaded module, which reloading replaces. None if the application has not loaded it."""
        self.stamp = stamp_of(path)
        self.is_package = path is None or os.path.basename(path).startswith("__init__.")
        self.package = name if self.is_package else name.rpartition(".")[0]
        self.contents: bytes | None = None
        """Pickled, if the text is not the one that the application imported."""
        self.live_code: frozenset[CodeType] = frozenset()
        """That of the functions among `contents`."""
        self.needs_text = True
        """Whether workers run the text. They need not if `contents` has everything."""
        self._ids_when_small: dict[tuple[str, ...], int] = {}
        self._first_ids: dict[tuple[str, ...], int | None] = {}

    @cached_property
    def syntax(self) -> Syntax:
        try:
            return Syntax(self.text or b"", self.name, self.package)
        except (SyntaxError, ValueError):
            return Syntax(b"", self.name, self.package)  # importing it fails, or its contents are sent

    @cached_property
    def changes(self) -> Changes:
        return Changes(self.syntax)

    def mentions(self, words: Collection[str]) -> bool:
        """Whether the text has one of these words. Like the next two, this spares parsing most files."""
        return not self.words.isdisjoint(words)

    def may_assign(self, attribute: str) -> bool:
        return attribute in self._assigned_attributes

    def may_define(self, functions: Collection[str]) -> bool:
        return not self._function_names.isdisjoint(functions)

    def assignments(self, name: str) -> list[str]:
        """Return what follows `name =` at the start of a line, in whatever scope."""
        return self._assignments.get(name, [])

    def has_definition(self, name: str) -> bool:
        """Whether a line begins with `def name` or `class name`."""
        return name in self._outermost_definitions

    def may_rebind(self, name: str, is_global: bool) -> bool:
        """Whether a function of the file may assign one of its globals, or a variable in a closure."""
        return self.has_nonlocals or (is_global and (name in self._declared_global or self._uses_globals))

    @cached_property
    def has_nonlocals(self) -> bool:
        return b"nonlocal " in (self.text or b"")

    @cached_property
    def _uses_globals(self) -> bool:
        return b"globals()" in (self.text or b"")

    @cached_property
    def is_newer_than_the_process(self) -> bool:
        return self.stamp is not None and self.stamp[0] >= _earliest_import(slack=0)

    def star_imports_with(self, name: str) -> list[Chain]:
        """Return the modules from which `import *` may have brought a name."""
        modules = [(chain, sys.modules.get(".".join(chain))) for chain in self.syntax.star_imports]
        return [chain for chain, module in modules if module is None or name in attributes_of(module)]

    def has_table(self, name: str) -> bool:
        """Whether the file uses a variable or an attribute of this name as a table of cached results."""
        return self.mentions([name]) and name in self.syntax.caches and self.syntax.caches[name].is_table

    @cached_property
    def _assignments(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, rest in _ASSIGNMENT.findall("\n" + (self.text or b"").decode(errors="replace")):
            found.setdefault(name, []).append(rest)
        return found

    @cached_property
    def _outermost_definitions(self) -> set[str]:
        return self._matches(r"\n(?:async def|def|class) +(\w+)")

    @cached_property
    def _declared_global(self) -> set[str]:
        return {name.strip() for names in self._matches(r"global +([\w, ]+)") for name in names.split(",")}

    @cached_property
    def words(self) -> set[str]:
        return self._matches(r"\w+")

    @cached_property
    def _assigned_attributes(self) -> set[str]:
        return self._matches(r"\.(\w+)\s*(?:[-+*/|&]*=(?!=)|[,:]|in\b)")

    @cached_property
    def _function_names(self) -> set[str]:
        return self._matches(r"def\s+(\w+)")

    def _matches(self, pattern: str) -> set[str]:
        return set(re.findall(pattern, "\n" + (self.text or b"").decode(errors="replace")))

    @cached_property
    def compiled(self) -> frozenset[CodeType] | None:
        try:
            return None if self.text is None else frozenset(nested_code(compile_quietly(self.text)))
        except (SyntaxError, ValueError):
            return None

    @property
    def is_plain(self) -> bool:
        """Whether it is compiled from its text, and not, say, rewritten as pytest does."""
        loader = SourceFileLoader if self.spec is None else type(self.spec.loader)
        return loader is SourceFileLoader and self.path is not None and self.path.endswith(".py")

    def defines(self, fn: FunctionType) -> bool:
        """Whether a worker that imports the module gets this code."""
        return not self.is_plain or fn.__code__ in self.live_code or fn.__code__ in (self.compiled or ())

    def was_rebound(self, path: tuple[str, ...], value: object) -> bool:
        """Whether a variable has been given another value since it was first asked about."""
        if self._first_ids.setdefault(path, id(value)) != id(value):
            self._first_ids[path] = None  # for good, since an id may be used again
        return self._first_ids[path] is None

    def note_small(self, path: tuple[str, ...], value: object) -> None:
        self._ids_when_small[path] = id(value)

    def has_grown(self, path: tuple[str, ...], value: object) -> bool:
        """Whether this very object was once small enough to compare, and so must have been changed."""
        return self._ids_when_small.get(path) == id(value)

    def was_edited_after_import(self) -> bool:
        if not self.is_plain or self.spec is None or (self.stamp and self.stamp[0] < _earliest_import()):
            return False
        if self.compiled is None:
            return True
        members = vars(sys.modules[self.name])
        classes = [each for each in definitions_in(self.syntax.tree.body) if isinstance(each, ast.ClassDef)]
        return not all(map(self.defines, self.functions())) or any(
            _has_other_bases(each, members) for each in classes
        )

    def functions(self) -> Iterator[FunctionType]:
        """Yield the loaded module's own functions and methods."""
        members = vars(sys.modules[self.name])
        found: list[Any] = list(members.values())
        seen: set[int] = set()
        for each in found:  # grows as classes and wrappers are opened
            if id(each) in seen:
                continue
            seen.add(id(each))
            kind = type(each)
            if issubclass(kind, type):
                found += vars(each).values() if each.__module__ == self.name else ()
            elif (
                kind is FunctionType
                and each.__globals__ is members
                and each.__code__.co_filename == self.path
            ):
                yield each
            elif kind is property:
                found.append(each.fget)
            elif kind in (staticmethod, classmethod):
                found.append(each.__func__)
            if callable(each) and not issubclass(kind, type):
                found.append(attributes_of(each).get("__wrapped__"))

    def for_workers(self) -> ModuleText:
        assert self.path is not None
        text = self.text if self.needs_text else None
        return ModuleText(self.name, self.path, text, self.contents, self.spec is not None)


class Edition:
    def __init__(self, texts: list[ModuleText]) -> None:
        self.number = next(_edition_numbers)
        self.texts = texts


class Catalog:
    """One for the process, as `sys.modules` is. Whoever uses it holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.edition = Edition([])
        self._sources: dict[str, Source] = {}
        self._unpublished: list[Source] = []
        self._others: dict[str, object] = {}
        self._users: dict[Source, list[Source]] = {}
        self._not_the_users: set[str] = set()
        """Names that this walk has already looked for on the disk."""
        self._counted = 0, 0
        self._script: tuple[object, Source] | None = None

    def refresh(self) -> list[Source]:
        """Catch up with imports, reloads and edits. Return the new sources, for `publish` to be given."""
        self._not_the_users.clear()
        outdated = [name for name, source in self._sources.items() if not self._is_current(source)]
        for name in outdated:
            del self._sources[name]
        if outdated:
            self.begin_edition()
        for name, module in list(sys.modules.items()):
            if self._others.get(name) is not module and self.source(name) is None:
                self._others[name] = module
        self._users.clear()
        new, self._unpublished = self._unpublished, []
        return [source for source in new if self._sources.get(source.name) is source]

    def begin_edition(self) -> None:
        self.edition = Edition([])
        for source in self._sources.values():
            if source not in self._unpublished:
                self.publish(source)

    def count_loaded(self) -> int:
        """Return how many of the user's modules are loaded. This is quick unless something was imported."""
        if self._counted[0] != len(sys.modules):
            modules = list(sys.modules.items())
            count = sum(self._others.get(name) is not each and is_users(name) for name, each in modules)
            self._counted = len(modules), count
        return self._counted[1]

    def publish(self, source: Source) -> None:
        if source.is_plain:
            self.edition.texts.append(source.for_workers())

    def source(self, name: str) -> Source | None:
        """Return a module of the user's, loaded or not. Nothing is imported to find it."""
        if name in self._sources:
            return self._sources[name]
        if name in sys.modules:
            if not is_users(name):
                return None
            path, spec = attributes_of(sys.modules[name]).get("__file__"), _spec_of(sys.modules[name])
            source = self._sources[name] = Source(name, path, spec or ModuleSpec(name, None), _read(path))
            self._unpublished.append(source)
            return source
        if name in self._not_the_users:
            return None
        self._not_the_users.add(name)
        if (spec := _locate(name)) is None:
            return None
        path = spec.origin if spec.has_location else None
        folders = spec.submodule_search_locations or ()
        if not any(
            is_users_file(name, each) for each in ([path] if path else [f"{f}/__init__.py" for f in folders])
        ):
            return None
        self._not_the_users.remove(name)
        source = self._sources[name] = Source(name, path, None, _read(path))
        self.publish(source)
        return source

    def split(self, chain: Chain) -> tuple[Source, Chain] | None:
        """Return the user's module in which a full name lies, and the rest of the name."""
        source = self.source(chain[0]) if 0 < len(chain) <= LONGEST_NAME else None
        if source is None:
            return None
        rest = chain[1:]
        while rest and source.is_package and rest[0] not in source.syntax.statements:
            inner = self.source(f"{source.name}.{rest[0]}")
            if inner is None:
                break
            # `from .solver import solver` in a package puts the function in the module's place.
            is_hidden = any(len(each) > len(inner.chain) for each in source.syntax.imports.get(rest[0], ()))
            if is_hidden and not (len(rest) > 1 and self._has_member(inner, rest[1])):
                break
            source, rest = inner, rest[1:]
        return source, rest

    def _has_member(self, source: Source, name: str) -> bool:
        syntax = source.syntax
        if name in syntax.statements or name in syntax.imports or source.star_imports_with(name):
            return True
        return source.is_package and self.source(f"{source.name}.{name}") is not None

    def users_of(self, source: Source) -> list[Source]:
        """Return the loaded modules that may import one, judging by whether they spell its name."""
        if source not in self._users:
            package, own_name = source.chain[0], source.chain[-1]
            # From outside, a package's modules are often reached through what the package exports.
            self._users[source] = [
                other
                for other in self.loaded()
                if (own_name if other.chain[0] == package else package).encode() in (other.text or b"")
            ]
        return self._users[source]

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Hold the lock for a long walk, and keep the garbage collector from slowing it.

        Syntax trees are made of very many objects, all of which stay. Collections among them find nothing
        to free, and would take as long as the walk itself.
        """
        with self.lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if was_collecting:
                    gc.enable()

    def has_all(self, sources: Mapping[str, Source]) -> bool:
        return all(self._sources.get(name) is source for name, source in sources.items())

    def loaded(self) -> list[Source]:
        return [source for source in self._sources.values() if source.spec is not None]

    def script(self) -> Source:
        """Return the script, the text after `python -c`, or a notebook's cells so far."""
        members = vars(sys.modules["__main__"])
        cells = members.get("_ih", ())
        if self._script is None or self._script[0] != len(cells):
            text = _read(members.get("__file__")) or b""
            if cells:
                text = "\n".join(filter(_is_python, cells)).encode(errors="replace")
            elif sys.argv[:1] == ["-c"] and len(sys.orig_argv) >= len(sys.argv):
                text = os.fsencode(sys.orig_argv[-len(sys.argv)])
            self._script = len(cells), Source("__main__", "", None, text)
            self._script[1].package = members.get("__package__") or ""
        return self._script[1]

    def _is_current(self, source: Source) -> bool:
        module = sys.modules.get(source.name)
        if source.spec is not None:
            return module is not None and (_spec_of(module) or source.spec) is source.spec
        spec = _locate(source.name) if module is None else _spec_of(module)
        if (
            spec is None
            or (source.path or spec.origin) != spec.origin
            or stamp_of(source.path) != source.stamp
        ):
            return False
        if module is not None:
            source.spec = spec  # loaded since, from the text that the workers have
        return True


catalog = Catalog()
os.register_at_fork(after_in_child=lambda: setattr(catalog, "lock", threading.RLock()))


def stamp_of(path: str | None) -> tuple[float, int, int] | None:
    """Return what changes whenever a file does, even if its time of modification is set back."""
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    return status.st_ctime, status.st_size, status.st_ino


def _spec_of(module: ModuleType) -> ModuleSpec | None:
    return attributes_of(module).get("__spec__")


def folders_of(package: str) -> list[str]:
    """Return the folders of a package at the top level, loaded or not."""
    if package in sys.modules:
        return list(attributes_of(sys.modules[package]).get("__path__", ()))
    spec = _locate(package)
    return list(spec.submodule_search_locations or ()) if spec else []


def _read(path: str | None) -> bytes | None:
    return read_file(path) if path is not None and path.endswith(".py") else None


def read_file(path: str) -> bytes | None:
    try:
        with io.open_code(os.path.abspath(path)) as file:
            return file.read()
    except OSError:
        return None  # removed since, which is an edit like any other


def _locate(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, which would import the packages above it."""
    parent, _, _ = name.rpartition(".")
    if not parent:
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        return next(filter(None, specs), None)
    if parent in sys.modules:
        folders = attributes_of(sys.modules[parent]).get("__path__")
    else:
        above = _locate(parent)
        folders = above and above.submodule_search_locations
    # Under its last name alone, since a namespace package would look its parent up in `sys.modules`.
    return PathFinder.find_spec(name.rpartition(".")[2], list(folders)) if folders else None


def _is_python(cell: str) -> bool:
    try:
        parse(cell)
    except (SyntaxError, ValueError):
        return False
    return True


def _has_other_bases(definition: ast.ClassDef, members: dict[str, Any]) -> bool:
    cls = members.get(definition.name)
    if not isinstance(cls, type) or not all(isinstance(base, ast.Name) for base in definition.bases):
        return False
    named = [members.get(base.id) for base in definition.bases if isinstance(base, ast.Name)]
    own = [base for base in cls.__bases__ if base.__module__ == cls.__module__]
    return own != [base for base in named if isinstance(base, type) and base.__module__ == cls.__module__]


def _earliest_import(slack: float = _CLOCK_SLACK) -> float:
    """Return a time before which no file can have been imported by this process."""
    with open("/proc/self/stat", "rb") as status, open("/proc/uptime") as uptime:
        started = int(status.read().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        return time.time() - (float(uptime.read().split()[0]) - started) - slack

"""Which modules are the user's own: all but those from a package index or the standard library.

The folder alone does not tell, since `pip install .` puts the user's package among the libraries. What the
installer recorded about a package's origin does.
"""

import json
import os
import sys
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import NamedTuple

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SITE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_NEVER = frozenset({"callsheet", "__main__", "__mp_main__"})


def is_users(name: str) -> bool:
    """Whether the loaded module of this name is the user's. The script is not a module in this sense."""
    module = sys.modules.get(name)
    if not isinstance(module, ModuleType):
        return False
    # Past any `__getattribute__`, with which a lazy module would import itself.
    members = object.__getattribute__(module, "__dict__")
    if (path := members.get("__file__")) is None and members.get("__spec__") and "__path__" in members:
        folders = list(members["__path__"])  # a namespace package
        return any(is_users_file(name, os.path.join(folder, "__init__.py")) for folder in folders)
    return isinstance(path, str) and is_users_file(name, path)


@lru_cache(maxsize=16384)
def is_users_file(module: str, path: str) -> bool:
    top = module.partition(".")[0]
    if top in _NEVER:
        return False
    parts = path.split(os.sep)
    for at, part in enumerate(parts):
        if part in _SITE_FOLDERS and at + 1 < len(parts):
            return _is_local(os.sep.join(parts[: at + 1]), parts[at + 1], in_site=True)
    if path.startswith(_STANDARD_LIBRARY):
        return False
    depth = module.count(".") + 1 + parts[-1].startswith("__init__.")
    # `pip install --target` puts packages in a folder of any name.
    return depth >= len(parts) or _is_local(os.sep.join(parts[:-depth]), parts[-depth], in_site=False)


def home_of(fn: FunctionType) -> str | None:
    """Return the module whose globals a function uses; None for a script, a notebook or `exec`."""
    name = fn.__globals__.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    return name if module is not None and getattr(module, "__dict__", None) is fn.__globals__ else None


class _Installed(NamedTuple):
    """Names of files and folders at the top of an installation."""

    local: set[str]
    from_an_index: set[str]


def _is_local(folder: str, entry: str, in_site: bool) -> bool:
    try:
        installed = _installed(folder, os.stat(folder).st_mtime_ns, in_site)
    except OSError:
        return not in_site  # such as the inside of a zip file
    return entry in installed.local or not (in_site or entry in installed.from_an_index)


@lru_cache(maxsize=256)
def _installed(folder: str, _changed: int, in_site: bool) -> _Installed:
    installed = _Installed(set(), set())
    for info in (os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".dist-info")):
        local = _was_installed_locally(info)
        if local or not in_site:
            tops = {line.split(",")[0].split("/")[0] for line in _text(info, "RECORD").splitlines()}
            (installed.local if local else installed.from_an_index).update(tops)
    return installed


def _was_installed_locally(info: str) -> bool:
    """pip notes where a package came from, unless that was an index. conda leaves its own builders' note."""
    if not (note := _text(info, "direct_url.json")) or _text(info, "INSTALLER").strip() == "conda":
        return False
    origin = json.loads(note)
    return "archive_info" not in origin or origin["url"].startswith("file:")


def _text(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8") as file:
            return file.read()
    except FileNotFoundError:
        return ""

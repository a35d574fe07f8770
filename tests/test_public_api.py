"""The promised names and signatures. `python tests/test_public_api.py` prints them as they are now."""

import dataclasses
import enum
import importlib
import inspect
import itertools
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = [
    "callsheet",
    "callsheet.actors",
    "callsheet.backends",
    "callsheet.sync",
    "callsheet.testing",
    "callsheet.integrations.otel",
    "callsheet.integrations.rhapsody",
]
PROTOCOLS = {"__await__", "__aenter__", "__enter__", "__getitem__"}
# Reachable, but not promised: handlers of private messages, the checks themselves, and inner fields.
HIDDEN = re.compile(
    r"(Submitter|Monitor|Reaper|Collector)\.(on_|receive)|BackendConformance\.(?!make_backend|anyio_backend)"
    r"|AgentBackend\.(on_|receive|blocking|features|follow|prepare|report|start\()"
    r"|(Dask|Slurm)\.|sync\.\w+\.__await__"
    r"|Job\.(plan|arguments|inputs|files|lineage)|Launch\.(core_queue|reports_by_output|service)"
    r"|Exited\.(problem|usage)|Inspected\.handling"
)
GIVEN_TO_USERS = {
    "AgentLink",
    "Attempt",
    "Context",
    "Handle",
    "Invocation",
    "Job",
    "Launch",
    "Moment",
    "Replay",
    "ServiceHandle",
    "ServiceReference",
    "Settlement",
    "SubTask",
    "TaskView",
    "Violation",
}


def signature(function):
    try:
        found = inspect.signature(function)
    except ValueError:
        return ""
    parameters = [each.replace(annotation=inspect.Parameter.empty) for each in found.parameters.values()]
    in_order = [
        each.replace(default=sorted(each.default)) if isinstance(each.default, frozenset) else each
        for each in parameters
    ]
    return str(inspect.Signature(in_order))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("callsheet")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return sorted(name for name in names | fields if not name.startswith("_") or name in PROTOCOLS)


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value) if callable(value) else ''}"
        return
    given_to_users = name.split(".")[-1] in GIVEN_TO_USERS
    yield name if given_to_users or issubclass(value, enum.Enum) else f"{name}{signature(value)}"
    for member in members(value):
        found = inspect.getattr_static(value, member, None)
        prefix = "async " if inspect.iscoroutinefunction(found) else ""
        # A fixture is a function only before pytest 8.4, and is never called by its user.
        is_called = inspect.isfunction(found) and not hasattr(found, "_pytestfixturefunction")
        yield f"{prefix}{name}.{member}{signature(found) if is_called else ''}"


def public_api():
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted(module.__all__):
            yield from (
                line for line in describe(f"{path}.{name}", getattr(module, name)) if not HIDDEN.search(line)
            )


def extends(new, old):
    added = new.removeprefix(f"{old[:-1]}, ")
    return old.endswith(")") and added != new and all("=" in each for each in added.split(", "))


def test_public_names_and_signatures_are_as_promised():
    """The file only grows: a signature that gains parameters is listed again, below the one it extends."""
    promised = (ROOT / "tests/public_api.txt").read_text().splitlines()
    pairs = itertools.zip_longest(promised, promised[1:], fillvalue="")
    assert list(public_api()) == [line for line, after in pairs if not extends(after, line)]


def test_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [name for path in MODULES for name in importlib.import_module(path).__all__]
    assert [name for name in names if not re.search(rf"`(\w+\.)*{name}\b", reference)] == []


if __name__ == "__main__":
    print(*public_api(), sep="\n")

"""Small scenarios for decisions that need so much to come together that drawn features seldom get there."""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from string import ascii_lowercase
from typing import Any

from callsheet._model.options import Retry
from callsheet._model.resources import Host
from callsheet._model.service import Service
from callsheet._model.serving import PORT
from callsheet._model.settings import GIB
from callsheet._model.tasks import Command, Description, Task
from callsheet.testing._simulator.clusters.scripts import ITEM_BYTES
from callsheet.testing._simulator.scenario import FEATURES, IN_RUNS, USUAL_SETTINGS, Scenario

_WITH_AGENT, _ELASTIC = (*FEATURES, "agent"), (*FEATURES, "elastic")
_LICENCE: dict[str, Any] = {"resources": {"licence": 1}}


def _tasks(names: str, **options: Any) -> list[Description[Any]]:
    return [Task(print, name=name, **options) for name in names]


def _one_of(random: Random, *choices: dict[str, Any]) -> dict[str, Any]:
    return random.choice(choices)


def _map_in_runs(random: Random) -> Scenario:
    cores = random.randint(1, 2)
    items = _tasks(ascii_lowercase[: 12 * cores])  # the first few for each core are tasks of their own
    return Scenario(items, [Host("n1", cores)], features=_WITH_AGENT, through=random.choice(IN_RUNS))


def _calls_on_the_direct_path(random: Random) -> Scenario:
    tasks = _tasks("a")
    for before, name in zip("abcd", "bcde", strict=True):
        tasks += _tasks(name, after=[before] * (random.random() < 0.9))
    return Scenario(
        tasks,
        [Host("n1", random.randint(1, 2))],
        features=_WITH_AGENT,
        settings=replace(USUAL_SETTINGS, calls_before_direct=1),
        items={"e": 2} if random.random() < 0.3 else None,
    )


def _service_on_the_direct_path(random: Random) -> Scenario:
    options = _one_of(random, {}, {"concurrency": 2}, {"retry": Retry(1)}, {"memory": GIB})
    tasks = [Service(object, name="a", **options), *_tasks("b")]
    for before, name in zip("bcde", "cdef", strict=True):
        tasks += _tasks(name, after=[before] * (random.random() < 0.9))
    return Scenario(
        tasks,
        [Host("n1", 2, memory=2 * GIB)],
        features=_WITH_AGENT,
        calls=dict.fromkeys("bcdef", "a"),
        settings=replace(USUAL_SETTINGS, calls_before_direct=1),
        items={"f": 2} if random.random() < 0.3 else None,
    )


def _calls_on_a_world(random: Random) -> Scenario:
    options = _one_of(random, {"mpi": True}, {"mpi": True, "retry": Retry(1)}, {})
    tasks = [Service(object, name="a", ranks=2, **options), *_tasks("bcdef")]
    hosts = random.choice([[Host("n1", 2)], [Host("n1", 1), Host("n2", 1)]])
    return Scenario(tasks, hosts, calls=dict.fromkeys("bcdef", "a"))


def _parents_that_hold_what_their_children_need(random: Random) -> Scenario:
    held = _one_of(random, {"gpus": 1}, _LICENCE, {"memory": GIB})
    tasks = [*_tasks("ab", **held), *_tasks("cd", **held), *_tasks("e", **_one_of(random, {}, held))]
    parents = {"c": "a", "d": "b"} | _one_of(random, {}, {"e": "a"}, {"e": "b"})
    host = Host("n1", random.randint(2, 3), gpus=("0", "1"), memory=2 * GIB)
    features = random.choice([FEATURES, FEATURES, _ELASTIC])
    return Scenario(tasks, [host], features=features, parents=parents, resources={"licence": 2})


def _more_waiting_parents_than_loans(random: Random) -> Scenario:
    service: Description[Any] = Service(object, name="a", cores=random.randint(0, 1), retry=Retry(1))
    return Scenario(
        [service, *_tasks("bcdefg")],
        [Host("n1", 2)],
        parents={"d": "b", "e": "c", "f": "d", "g": "e"},
        calls=_one_of(random, {"f": "a"}, {"f": "a", "g": "a"}, {}),
        settings=replace(USUAL_SETTINGS, waiting_tasks_per_core=1),
    )


def _calls_in_a_circle(random: Random) -> Scenario:
    tasks = [Service(object, name="a", concurrency=random.randint(1, 2)), *_tasks("bc")]
    tasks += _tasks("d", retry=Retry(1)) + _tasks("e", **_one_of(random, {}, {"after": ["d"]})) + _tasks("f")
    return Scenario(
        tasks, calls=dict.fromkeys("bcdef", "a"), parents={"d": "b", "e": "b", "f": random.choice("bc")}
    )


def _calls_that_wait_for_tasks(random: Random) -> Scenario:
    tasks = [
        Service(object, name="a", retry=Retry(1)),
        *_tasks("b"),
        *_tasks("c", after=["b"], retry=Retry(1)),
    ]
    return Scenario([*tasks, *_tasks("de", retry=Retry(1))], calls=dict.fromkeys("cde", "a"))


def _unread_streams(random: Random) -> Scenario:
    if random.random() < 0.5:
        tasks = [Service(object, name="a"), *_tasks("bc")]
        return Scenario(tasks, calls=dict.fromkeys("bc", "a"), items={"b": 5})
    return Scenario(_tasks("ab", **_LICENCE), resources={"licence": 1}, items={"a": 5})


def _too_many_items(random: Random) -> Scenario:
    tasks = _tasks("a", **_one_of(random, {}, {"ranks": 2}, {"retry": Retry(1)})) + _tasks("b", after=["a"])
    settings = replace(USUAL_SETTINGS, value_bytes=3 * ITEM_BYTES)
    return Scenario(tasks, items={"a": random.randint(3, 5)}, settings=settings)


def _retries_with_more_memory(random: Random) -> Scenario:
    retry = Retry(2, on=["memory", "timeout"], scale=random.choice([1.5, 2, 4]))
    tasks = _tasks("bcd", memory=GIB, retry=retry, **_one_of(random, {}, {"ranks": 2}, {"timeout": 10}))
    services = [Service(object, name="a", memory=GIB)] * (random.random() < 0.3)
    return Scenario([*services, *tasks], [Host("n1", 3, memory=3 * GIB)])


def _outputs(random: Random) -> Scenario:
    options = _one_of(random, {}, {"ranks": 2}, {"retry": Retry(1, on="output")})
    tasks = [Command(["true"], name=name, outputs=[name], **options) for name in "abc"]
    return Scenario(tasks, [Host("n1", 1), Host("n2", 1)])


def _hosts_that_end(random: Random) -> Scenario:
    tasks = (
        _tasks("ab") + _tasks("cd", timeout=10, **_one_of(random, {}, {"ranks": 2}, _LICENCE)) + _tasks("ef")
    )
    return Scenario(
        tasks, [Host("n1", 1), Host("n2", 1)], features=_ELASTIC, resources={"licence": 1}, warm=False
    )


def _servers(random: Random) -> Scenario:
    options = _one_of(random, {}, {"ranks": 2}, {"retry": Retry(1)})
    servers = [
        Service(Command(["true"]), name=name, ready=random.choice([PORT, "up", None]), **options)
        for name in "ab"
    ]
    return Scenario([*servers, *_tasks("c", after=["a"]), *_tasks("d", after=["c"])], [Host("n1", 5)])


THEMES: list[Callable[[Random], Scenario]] = [
    _map_in_runs,
    _calls_on_the_direct_path,
    _service_on_the_direct_path,
    _calls_on_a_world,
    _parents_that_hold_what_their_children_need,
    _more_waiting_parents_than_loans,
    _calls_in_a_circle,
    _calls_that_wait_for_tasks,
    _unread_streams,
    _too_many_items,
    _retries_with_more_memory,
    _outputs,
    _hosts_that_end,
    _servers,
]

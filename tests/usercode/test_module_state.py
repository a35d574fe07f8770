"""What the application changes in its own modules travels, and nothing else does."""

import pytest

CONFIG = """
    import dataclasses, functools, os, pathlib, threading, types
    import numpy

    DT = 0.01
    HALF = DT / 2
    PARAMS = {"dt": 0.01, "layers": [1, 2]}
    GRID = numpy.linspace(0, 1, 3)
    TABLE = numpy.zeros(20_000)
    FROM_ENV = float(os.environ.get("NO_SUCH_VARIABLE", 1))
    HOST = os.uname().nodename
    REGISTRY = {}
    LOCK = threading.Lock()
    MISSING = object()
    options = types.SimpleNamespace(tolerance=1)
    _lazy = None

    @dataclasses.dataclass
    class Settings:
        rate: float = 0.1
        scale: float = dataclasses.field(default_factory=lambda: DT)
        limit = 5
        def method(self): return self.limit

    settings = Settings()

    def configure(dt):
        global DT
        DT = dt

    def register(function):
        REGISTRY[function.__name__] = function
        return function

    def lazy():
        global _lazy
        if _lazy is None:
            _lazy = {"dt": 0.01}
        return _lazy

    def helper(x=1, *, y=2): return x + y
    def make(n): return lambda: n
    made = make(1)

    @functools.cache
    def cached(): return DT

    @functools.singledispatch
    def show(value): return "thing"
"""
CHANGES = [
    ("config.DT = 0.5", "config.DT"),
    ("config.configure(0.25)", "config.Settings().scale"),
    ("setattr(config, 'H' + 'ALF', 7)", "config.HALF"),
    ("config.DT = 0.01", "config.DT"),
    ("config.DT = 3", "config.cached()"),
    ("config.DT = 4; config.cached.cache_clear()", "config.cached()"),
    ("config.PARAMS['layers'].append(3)", "config.PARAMS"),
    ("tweak(config.settings)", "config.settings.rate"),
    ("vars(config.options).update(tolerance=9)", "config.options.tolerance"),
    ("numpy.add(config.GRID, 1, out=config.GRID)", "config.GRID.tolist()"),
    ("config.TABLE[5] = 1", "config.TABLE.sum()"),
    ("config.FROM_ENV = 2.5", "config.FROM_ENV"),
    ("config.HOST = 'chosen'", "config.HOST"),
    ("config.Settings.limit = 6", "config.Settings().method()"),
    ("config.Settings.method = lambda self: -self.limit", "config.Settings().method()"),
    ("config.Settings.added = 1", "config.Settings.added"),
    ("config.NEW = 1", "getattr(config, 'NEW', 0)"),
    ("del config.NEW", "getattr(config, 'NEW', 0)"),
    ("del config.HALF", "hasattr(config, 'HALF')"),
    ("config.register(tweak)", "sorted(config.REGISTRY)"),
    ("config.lazy()['dt'] = 8", "config.lazy()"),
    ("config.helper.__defaults__ = (10,)", "config.helper()"),
    ("config.helper.__kwdefaults__['y'] = 20", "config.helper()"),
    ("config.helper = doubled(config.helper)", "config.helper()"),
    ("config.made = config.make(2)", "config.made()"),
    ("config.show.register(int)(lambda value: 'number')", "config.show(1)"),
    ("config.PARAMS['sentinel'] = config.MISSING", "config.PARAMS['sentinel'] is config.MISSING"),
]


@pytest.mark.parametrize("where", ["script", "module", "import in the function"])
def test_each_kind_of_change_is_seen_as_a_plain_call_sees_it(project, where):
    imports = "import config; " * (where == "import in the function")
    readers = "".join(f"def read{n}(): {imports}return {read}\n" for n, (_, read) in enumerate(CHANGES))
    owner = "" if where == "script" else "model."
    steps = "".join(
        f"        {change}\n"
        f"        assert await rt.spawn(Task({owner}read{n})) == {owner}read{n}(), {change!r}\n"
        for n, (change, _) in enumerate(CHANGES)
    )
    source = f"""
import functools, numpy, config, model
def tweak(settings): settings.rate = 0.9
def doubled(f): return functools.wraps(f)(lambda: 2 * f())
{readers}
async def main():
    async with Runtime(cores=1) as rt:
{steps}"""
    assert project(source, config=CONFIG, model=f"import config\n{readers}") == []


def test_values_that_belong_to_the_process_stay_its_own_beside_those_that_were_changed(project):
    config = """
        import dataclasses, os, time, uuid
        from os import getpid

        def _rank(): return int(os.getenv("RANK", -1))

        DT = 0.01
        RANK = int(os.environ.get("RANK", -1))
        BY_HELPER = _rank()
        PID, TOKEN = getpid(), uuid.uuid4()
        LOADED = time.time()
        MIXED = {"dt": 0.01, "rank": RANK}

        @dataclasses.dataclass
        class Job:
            dt: float = 0.01
            rank: int = dataclasses.field(default_factory=_rank)
            WORLD = os.environ.get("WORLD_SIZE")

        job = Job()

        def never_called(rank):
            global RANK
            RANK = rank

        def default(rank=RANK): return rank
    """
    source = """
        import argparse, os, config, model
        from os import environ
        config.DT = config.MIXED["dt"] = config.job.dt = 0.5
        other = argparse.Namespace()
        other.RANK = other.PID = 0

        def look():
            assert config.PID == os.getpid() and config.LOADED > loaded and config.TOKEN != token
            ranks = config.RANK, config.BY_HELPER, config.MIXED["rank"], config.job.rank, config.default()
            ranks += model.rank(), int(environ["RANK"])
            return {config.DT, config.MIXED["dt"], config.job.dt}, set(ranks), config.Job.WORLD

        loaded, token = config.LOADED, config.TOKEN

        async def main():
            async with Runtime(cores=2) as rt:
                assert await rt.spawn(Task(look, ranks=2)) == [({0.5}, {0}, "2"), ({0.5}, {1}, "2")]
    """
    assert project(source, config=config, model="from config import RANK\ndef rank(): return RANK") == []


def test_what_a_module_copied_or_computed_at_its_import_is_as_in_the_application(project):
    derived = """
        import numpy
        from config import DT
        STEPS = int(1 / DT)
        GRID = numpy.full(20_000, DT)
        def look(): return DT, STEPS, GRID[0]
    """
    source = """
        import config, early
        config.DT = 0.5
        import late

        async def main():
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(lambda: (config.DT, early.look()))) == (0.5, (0.01, 100, 0.01))
                assert await rt.spawn(Task(late.look)) == (0.5, 2, 0.5)
                for config.DT in (0.25, 0.125):
                    assert await rt.spawn(Task(unloaded)) == config.DT

        def unloaded():
            import never_imported_here
            return never_imported_here.look()[0]
    """
    assert project(source, config="DT = 0.01", early=derived, late=derived, never_imported_here=derived) == []


def test_what_a_worker_has_cached_stays_while_other_settings_change(project):
    model = """
        import collections, functools, os, sqlite3
        DT = 1
        _table, _connection, loads = {}, None, collections.Counter()

        def table(n):
            if n not in _table:
                loads["table"] += 1
                _table[n] = n * n
            return _table[n]

        @functools.lru_cache
        def cached(n):
            loads["cached"] += 1
            return n

        def connection():
            global _connection
            if _connection is None:
                _connection = sqlite3.connect(":memory:")
            return _connection

        def work(n):
            return (table(n) + cached(n)) * DT, dict(loads), id(connection()), os.getpid()
    """
    source = """
        import model
        model.connection()

        async def main():
            async with Runtime(cores=1) as rt:
                seen = [await rt.spawn(Task(model.work, (2,))) for model.DT in (1, 2, 3)]
            assert [each[0] for each in seen] == [6, 12, 18]
            assert seen[0][1:] == seen[2][1:] and seen[2][1] == {"table": 1, "cached": 1}
    """
    assert project(source, model=model) == []


def test_task_that_changes_the_applications_setting_does_not_change_it_for_the_next(project):
    source = """
        import config
        from config import PARAMS
        config.DT = 0.5
        config.LIST.append(1)

        def meddle():
            seen = config.DT, len(config.LIST), PARAMS["n"]
            config.DT = 9
            config.LIST.append(2)
            PARAMS["n"] += 1
            return *seen, config.n()

        async def main():
            async with Runtime(cores=1) as rt:
                assert [await rt.spawn(Task(meddle)) for _ in range(3)] == [(0.5, 1, 0, 1)] * 3
                assert await rt.spawn(Task(config.n)) == 0
    """
    assert project(source, config="DT = 1\nLIST = []\nPARAMS = {'n': 0}\ndef n(): return PARAMS['n']") == []


def test_state_is_reached_through_arguments_and_the_values_of_dependencies(project):
    model = """
        DT = 1
        NODES = [[1], [1]]
        class Solver:
            def step(self): return DT
        def step(): return DT
        def index(node): return [each is node for each in NODES]
    """
    source = """
        import operator, model
        model.DT = 2
        step = operator.methodcaller("step")

        async def main():
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(step, (rt.spawn(Task(model.Solver)),), fresh=True)) == 2
                assert await rt.spawn(Task(operator.call, (model.step,))) == 2
                assert await rt.spawn(Task(getattr, (model, "DT"))) == 2
                assert [each async for each in rt.map(step, [model.Solver()] * 3)] == [2] * 3
                assert await rt.spawn(Task(model.index, (model.NODES[1],))) == [False, True]
                spawned = rt.spawn(Task(model.step))
                model.DT = 3
                assert await spawned == 2
            with Executor(1) as pool:
                assert pool.submit(step, model.Solver()).result() == 3
    """
    assert project(source, model=model) == []


def test_packages_relative_imports_and_registries_work(project):
    modules = {
        "pkg/__init__": "from .solver import solver\nfrom . import plugins",
        "pkg/config": "DT = 1\nKINDS = {}\ndef register(f): KINDS[f.__name__] = f; return f",
        "pkg/plugins": "from .config import register\n@register\ndef euler(): return 'euler'",
        "pkg/extra": "from .config import register\n@register\ndef extra(): return 'extra'",
        "pkg/solver": """
            def solver(kind):
                from . import config, extra
                import importlib
                return config.DT, config.KINDS[kind](), importlib.import_module("pkg.config").DT
        """,
    }
    source = """
        import pkg.config
        pkg.config.DT = 2

        async def main():
            async with Runtime(cores=1) as rt:
                for kind in ("euler", "extra", "extra"):
                    assert await rt.spawn(Task(pkg.solver, (kind,))) == (2, kind, 2)
    """
    assert project(source, **modules) == []


def test_changed_state_that_cannot_travel_is_named_once_and_fails_nothing(project):
    store = """
        import sqlite3, threading, numpy
        LOCK, FIXED = threading.Lock(), numpy.ones(4_000_000)
        connection = weights = None
        def connect():
            global connection
            connection = sqlite3.connect(":memory:")
        def fixed():
            with LOCK:
                return FIXED[0]
        def look(): return connection is None, weights is None
    """
    source = """
        import numpy, store
        store.connect()
        store.weights = numpy.ones(4_000_000)

        async def main():
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(store.fixed)) == 1
                assert not warned
                assert [await rt.spawn(Task(store.look)) for _ in range(3)] == [(True, True)] * 3
            async with Runtime(cores=1, initializer=store.connect) as rt:
                assert not await rt.spawn(Task(lambda: store.connection is None))
    """
    connection, weights = sorted(project(source, store=store))
    assert all(word in connection for word in ("`store.connection`", "cannot be pickled", "initializer"))
    assert all(word in weights for word in ("`store.weights`", "module_state_bytes"))


@pytest.mark.parametrize(
    ("note", "installer", "travels"),
    [
        ('{"url": "file:///src/lab", "dir_info": {}}', "pip", True),
        ('{"url": "file:///builds/lab", "dir_info": {}}', "conda", False),
        (None, "pip", False),
    ],
)
def test_package_that_was_installed_from_a_folder_is_the_users_own(
    project, tmp_path, note, installer, travels
):
    (info := tmp_path / "site-packages/lab-1.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text("lab.py,,\n")
    (info / "INSTALLER").write_text(f"{installer}\n")
    if note:
        (info / "direct_url.json").write_text(note)
    source = f"""
        import os, sys
        sys.path.append(os.path.abspath("site-packages"))
        import lab
        lab.DT = 2

        async def main():
            assert await Runtime().spawn(Task(lab.look)) == {2 if travels else 1}
    """
    assert project(source, **{"site-packages/lab": "DT = 1\ndef look(): return DT"}) == []


def test_setting_whose_parts_are_shared_many_times_over_does_not_hold_up_an_import_or_an_initializer(project):
    source = """
        import store
        for _ in range(45):
            store.TREE = [store.TREE, store.TREE]

        def depth():
            import lazy
            return lazy.depth(store.TREE)

        async def main():
            async with Runtime(cores=1, initializer=depth) as rt:
                assert await rt.spawn(Task(depth, timeout=30)) == 45
    """
    lazy = "def depth(tree): return 1 + depth(tree[0]) if tree else 0"
    assert project(source, store="TREE = []", lazy=lazy) == []

"""Changes that comparing a module's variable cannot show, since it is large, random or looks like a cache."""

import textwrap

STORE = """
    import itertools, os, queue, random, types
    import numpy

    ALIASED, HELPED, OUT, SHUFFLED, THREADED, EXPORTED = (
        numpy.zeros(9_000), numpy.zeros(9_000), numpy.zeros(9_000),
        numpy.arange(9_000), numpy.zeros(9_000), numpy.zeros(9_000),
    )
    U, V, VIEWED, COUNTS, NAMED = (numpy.zeros(9_000) for _ in range(5))
    LAYERS = [numpy.zeros(9_000), numpy.zeros(9_000)]
    WEIGHTS = numpy.random.default_rng().random(3)
    HOST = os.uname().nodename
    PENDING = queue.Queue()

    class Mesh:
        def __init__(self): self.cells = numpy.zeros(9_000)
        def refine(self): self._split()
        def _split(self): self.cells += 1

    class Bag: pass

    mesh, bag = Mesh(), Bag()
    run = types.SimpleNamespace(dt=0.1, rng=numpy.random.default_rng())
    _options, _numbers, _counter = {}, {}, itertools.count()

    def options(name):
        if name not in _options:
            _options[name] = {"order": 1}
        return _options[name]

    def number(word):
        if word not in _numbers:
            _numbers[word] = next(_counter)
        return _numbers[word]

    def bump(table): table[0] += 1
"""
CHANGES = [
    ("table = store.ALIASED; table[0] = 1", "store.ALIASED[0]"),
    ("store.bump(store.HELPED)", "store.HELPED[0]"),
    ("numpy.add(store.OUT, 1, out=store.OUT)", "store.OUT[0]"),
    ("numpy.random.shuffle(store.SHUFFLED)", "store.SHUFFLED[:9].tolist()"),
    ("for layer in store.LAYERS: layer += 1", "store.LAYERS[1][0]"),
    ("for field in (store.U, store.V): field.fill(1)", "store.U[0], store.V[0]"),
    ("store.VIEWED.reshape(90, 100)[0] = 1", "store.VIEWED[0]"),
    ("numpy.add.at(store.COUNTS, [0], 1)", "store.COUNTS[0]"),
    ("getattr(store, 'NAMED')[0] = 1", "store.NAMED[0]"),
    ("store.mesh.refine()", "store.mesh.cells[0]"),
    ("EXPORTED[0] = 1", "store.EXPORTED[0]"),
    ("list(ThreadPoolExecutor().map(fill, range(2)))", "store.THREADED.sum()"),
    ("pass", "store.WEIGHTS.tolist()"),
    ("for name, value in {'HOST': 'chosen'}.items(): setattr(store, name, value)", "store.HOST"),
    ("store.options('euler')['order'] = 2", "store.options('euler')"),
    ("store.number('first')", "store.number('second')"),
]


def test_change_through_an_alias_a_helper_or_a_method_is_seen(project):
    readers = "".join(f"def read{n}(): return {read}\n" for n, (_, read) in enumerate(CHANGES))
    steps = "".join(
        f"        {change}\n        assert await rt.spawn(Task(read{n})) == read{n}(), {change!r}\n"
        for n, (change, _) in enumerate(CHANGES)
    )
    source = f"""
from concurrent.futures import ThreadPoolExecutor
import numpy, store
from store import *
def fill(n): store.THREADED[n] = 1
{readers}
async def main():
    async with Runtime(cores=1) as rt:
{steps}"""
    assert project(source, store=STORE) == []


def test_empty_settings_generators_in_settings_and_changes_made_by_tasks(project):
    source = """
        import store
        from store import bag

        def dt(): return getattr(bag, "dt", None)
        def draw(): return store.run.dt, store.run.rng.random()

        def note(n): store.PENDING.put(n)
        def work(n):
            note(n)
            return store.PENDING.get()

        async def main():
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(dt)) is None
                bag.dt = store.run.dt = 0.5
                assert await rt.spawn(Task(dt)) == 0.5
                drawn = {await rt.spawn(Task(draw)) for _ in range(3)}
                assert [dt for dt, _ in drawn] == [0.5] * 3
                assert await rt.spawn(Task(work, (1,))) == 1
    """
    assert project(source, store=STORE) == []


def test_change_to_a_result_that_functools_keeps_is_warned_of(project):
    code = textwrap.dedent("""
        import functools
        @functools.cache
        def settings(): return {"dt": 1}
        @functools.cache
        def table(): return {"dt": 1}
    """)
    source = """
        import config
        def look(): return [each()["dt"] for each in (settings, table, config.settings, config.table)]

        async def main():
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(look)) == [1] * 4 and not warned
                settings()["dt"] = config.settings()["dt"] = 2
                mine = table().copy()
                mine["dt"] = config.table()["dt"] + 1
                await rt.settle([rt.spawn(Task(look)) for _ in range(2)])
    """
    warnings = project(code + textwrap.dedent(source), config=code)
    assert sorted(each.split("`")[1] for each in warnings) == ["config.settings", "settings"]


def test_globals_that_are_looked_up_by_a_computed_name_come_along(project):
    source = """
        import sys, threading
        LOCK, DT, STAGES, TABLE_fine = threading.Lock(), 0.5, [1, 2], list(range(50_000))

        def euler(): return DT
        def setting(name): return globals().get(name)
        def solve(name): return globals()[name]()
        def size(kind): return len(globals()[f"TABLE_{kind}"])
        def by_module(name): return getattr(sys.modules[__name__], name, None)

        async def main():
            global rt
            async with Runtime(cores=1) as rt:
                calls = (setting, "DT"), (setting, "STAGES"), (solve, "euler"), (size, "fine")
                for fn, name in (*calls, (by_module, "DT")):
                    assert await rt.spawn(Task(fn, (name,))) == fn(name), name
    """
    assert project(source) == []


def test_large_package_behind_a_computed_import_has_its_settings_and_counts_by_its_text(project):
    source = """
        import importlib, big.solver
        big.solver.DT = 2
        def run(name): return importlib.import_module(name).step()

        async def main():
            async with Runtime(cores=1, record="record") as rt:
                print(await rt.spawn(Task(run, ("big.solver",), key="run")))
    """
    for scale in (1, 3):
        modules = {"big/__init__": "#" * 600_000, "big/solver": f"DT = 1\ndef step(): return DT * {scale}"}
        [warning] = project(source, **modules)
        assert ("name is computed" in warning, project.printed) == (True, [str(2 * scale)])


def test_unchanged_state_that_a_worker_cannot_load_fails_nothing(project):
    model = """
        class Number:
            def __new__(cls, n): return super().__new__(cls)
        DT, STEPS = 1, [lambda: DT, Number(1)]

        def scaled(n, memo={}):
            if n not in memo:
                memo[n] = n * DT
            return memo[n]
    """
    source = """
        import model

        async def main():
            async with Runtime(cores=1) as rt:
                for model.DT in (1, 2):
                    assert await rt.spawn(Task(lambda: model.STEPS[0]() + model.scaled(1))) == 2 * model.DT
    """
    assert project(source, model=model) == []


def test_package_that_hides_a_subpackage_behind_its_function_is_followed_to_the_end(project):
    modules = {"pkg/__init__": "from .solve import solve", "pkg/solve/__init__": "from .euler import solve"}
    source = """
        def run():
            import pkg
            return pkg.solve()

        async def main():
            async with Runtime(cores=1, record="record") as rt:
                print(await rt.spawn(Task(run, key="run")))
    """
    for n in (1, 2):
        assert project(source, **modules, **{"pkg/solve/euler": f"def solve(): return {n}"}) == []
        assert project.printed == [str(n)]


def test_package_that_is_too_large_to_walk_is_hardly_parsed_and_its_settings_still_travel(project):
    parts = {f"big/part{n}": f"K{n} = {n}\ndef f(x): return x * K{n}\n" + "#" * 20_000 for n in range(200)}
    imports = "".join(f"from . import part{n}\n" for n in range(200))
    total = "def total(x): return " + " + ".join(f"part{n}.f(x)" for n in range(200))
    source = """
        import big
        from callsheet._usercode.catalog import Source, catalog
        Source.was_edited_after_import = lambda _: False  # which parses the files that were saved just now

        async def main():
            async with Runtime(cores=1, record="record") as rt:
                for big.part150.K150 in (1, 2):
                    assert await rt.spawn(Task(big.total, (1,), key=big.part150.K150)) == big.total(1)
            print(sum("syntax" in vars(source) for source in catalog.loaded()))
    """
    assert project(source, **parts, **{"big/__init__": imports + total}) == []
    assert int(project.printed[0]) < 40  # of 200, of which the limit allows 27

"""A script's objects arrive whole, and are one object where they were one."""

import pytest


def test_objects_that_a_function_and_its_arguments_share_are_one(project):
    source = """
        import dataclasses, config
        MISSING, NODES, count = object(), [[1], [1]], 0

        class Unset: pass
        UNSET = Unset()

        class Counter:
            def add(self):
                global count
                count += 1

        def same(a, b, c, d, e=MISSING):
            return a is MISSING, b is UNSET, [c is node for node in NODES], d is config.MISSING, e is a

        def counted(counter):
            counter.add()
            return count

        async def main():
            local, args = object(), (MISSING, UNSET, NODES[1], config.MISSING)
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(same, args)) == (True, True, [False, True], True, True)
                assert await rt.spawn(Task(lambda given: given is local, (local,)))
                assert [each async for each in rt.map(lambda node: node is NODES[1], NODES)] == [False, True]
                assert await rt.spawn(Task(counted, (Counter(),))) == 1
                for sentinel in (MISSING, config.MISSING, config.UNSET, dataclasses.MISSING):
                    assert await rt.spawn(Task(lambda given: given, (sentinel,))) is sentinel
            with Executor(1, initializer=lambda: MISSING) as pool:
                assert pool.submit(same, *args).result() == same(*args)
    """
    assert project(source, config="MISSING = object()\nclass Unset: pass\nUNSET = Unset()") == []


def test_enums_dataclasses_and_other_classes_are_whole(project):
    source = """
        import abc, dataclasses, enum, typing

        class Planet(enum.Enum):
            EARTH = (5.97, 6.37)
            TERRA = (5.97, 6.37)
            def __init__(self, mass, radius): self.mass, self.radius = mass, radius
            @property
            def gravity(self): return self.mass / self.radius**2

        class Code(int, enum.Enum):
            def __new__(cls, number, text):
                member = int.__new__(cls, number)
                member._value_, member.text = number, text
                return member
            OK = 200, "fine"
            @classmethod
            def _missing_(cls, value): return cls.OK

        class Mode(enum.Flag):
            NONE = 0
            READ = enum.auto()
            WRITE = enum.auto()
            BOTH = READ | WRITE

        Colour = enum.StrEnum("Colour", "red green")

        @dataclasses.dataclass(slots=True, frozen=True)
        class Point:
            x: int
            tags: list = dataclasses.field(default_factory=list, metadata={"unit": "m"})
            _: dataclasses.KW_ONLY
            kind: typing.ClassVar[str] = "point"
            y: int = 2

        class Plugin(abc.ABC):
            registered = []
            def __init_subclass__(cls, name):
                Plugin.registered.append(name)
            @abc.abstractmethod
            def run(self): ...

        class Fast(Plugin, name="fast"):
            class Options(typing.NamedTuple):
                level: int = 1
            def run(self): return self.Options()

        T = typing.TypeVar("T")
        class Box(typing.Generic[T]):
            __slots__ = ("__item",)
            def __init__(self, item: T): self.__item = item

        LIMIT = 3

        def look(point, planet):
            class Local:
                limit = LIMIT
            fields = dataclasses.fields(point)
            return (
                planet is Planet.TERRA, planet.gravity, list(Planet), Code(1).text, Code.OK + 1, Code["OK"],
                Mode.READ | Mode.WRITE is Mode.BOTH, list(Mode), Mode(0), ~Mode.READ, Colour("red"),
                [(f.name, f.default is dataclasses.MISSING, dict(f.metadata)) for f in fields],
                f"{Colour.green}", hasattr(point, "__dict__"), dataclasses.replace(point, y=3), Point(1),
                list(Point.__annotations__),
                Plugin.registered, Fast().run(), Fast.Options.__qualname__, hasattr(Box(1), "__dict__"),
                Local.limit, eval("LIMIT + 1"),
            )

        async def main():
            async with Runtime(cores=1) as rt:
                for _ in range(2):
                    args = Point(1), Planet.EARTH
                    got, expected = await rt.spawn(Task(look, args)), look(*args)
                    assert got == expected, [(a, b) for a, b in zip(got, expected) if a != b]
                await rt.spawn(Task(lambda: setattr(Fast, "left_behind", 1)))
                assert not await rt.spawn(Task(lambda: hasattr(Fast, "left_behind")))
    """
    assert project(source) == []


def test_dependent_gets_the_value_as_it_was_returned(project):
    source = """
        import os, numpy
        os.mkfifo("gate")

        class Result:
            def __init__(self): self.items, self.array = [1], numpy.zeros(3)

        def look(result, _): return result.items, result.array.sum()

        async def main():
            async with Runtime(cores=2) as rt:
                made, gate = rt.spawn(Task(Result)), rt.spawn(Task(lambda: open("gate").read()))
                early = rt.spawn(Task(look, (made, gate)))
                await (other := rt.spawn(Task(Result)))
                late = rt.spawn(Task(look, (other, gate)))
                for result in (await made, await other):
                    result.items.append(2)
                    result.array += 1
                await asyncio.to_thread(lambda: open("gate", "w").close())
                assert await early == await late == ([1], 0)
    """
    assert project(source) == []


def test_async_function_runs_under_trio_only_if_a_name_is_really_its(project):
    source = """
        import sniffio, types, trio as nursery_library
        from trio import sleep
        band = types.SimpleNamespace(trio=3)

        async def attribute(): return band.trio and sniffio.current_async_library()
        async def renamed(): return nursery_library and sniffio.current_async_library()
        async def imported(): return await sleep(0) or sniffio.current_async_library()
        async def inside():
            import trio
            return sniffio.current_async_library()

        async def main():
            async with Runtime() as rt:
                ran = [await rt.spawn(Task(each)) for each in (attribute, renamed, imported, inside)]
            assert ran == ["asyncio", "trio", "trio", "trio"], ran
    """
    assert project(source) == []


def test_global_lock_and_breakpoint_fail_with_the_cause_and_the_cure(project):
    source = """
        import threading
        guard = threading.Lock()

        def helper():
            with guard:
                pass

        def by_pdb():
            import pdb; pdb.set_trace()

        async def main():
            async with Runtime() as rt:
                tasks = [Task(lambda: helper()), Task(lambda: breakpoint()), Task(by_pdb)]
                for handle in (await rt.settle(map(rt.spawn, tasks))).failed:
                    print(handle.failure)
                print(await rt.spawn(Task(lambda: breakpoint(), env={"PYTHONBREAKPOINT": "0"})))
    """
    assert project(source) == []
    lock, *debuggers, passed_over = project.printed
    assert "the variable `guard`, of type lock" in lock
    assert ["no terminal" in line and "call it directly" in line for line in debuggers] == [True, True]
    assert passed_over == "None"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_pool_that_a_task_opens_can_run_the_scripts_functions(project, method):
    source = f"""
        import dataclasses, multiprocessing, config
        config.DT = 3

        @dataclasses.dataclass
        class Result:
            value: int

        def start(given):
            global offset
            offset = given

        def scaled(n): return Result(n * config.DT + offset)

        def work():
            with multiprocessing.get_context({method!r}).Pool(1, start, (100,)) as pool:
                return pool.map(scaled, [1, 2])

        async def main():
            assert await Runtime().spawn(Task(work)) == [Result(103), Result(106)]
    """
    assert project(source, config="DT = 1") == []


def test_executors_cached_function_is_emptied_when_what_it_reads_changes(project):
    source = """
        import functools, config

        @functools.cache
        def scaled(n): return n * factor * config.DT

        with Executor(1) as pool:
            for factor, config.DT in [(1, 1), (2, 1), (2, 5)]:
                assert pool.submit(lambda: scaled(1)).result() == factor * config.DT
    """
    assert project(source, config="DT = 1") == []


def test_function_with_a_constant_slice_travels_and_its_bounds_decide_reuse(project):
    source = """
        def head(items): return items[:{}]

        async def main():
            async with Runtime(cores=1, record="record") as rt:
                handle = rt.spawn(Task(head, ("abc",), key="head"))
                print(await handle, len(handle.attempts))
    """
    for end, printed in ((1, "a 1"), (1, "a 0"), (2, "ab 1")):
        assert (project(source.format(end)), project.printed) == ([], [printed])

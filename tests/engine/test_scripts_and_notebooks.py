"""Code that cannot be imported, and the bare form, on every event loop."""

import subprocess
import sys

import pytest

RUNNERS = {
    "asyncio": "import asyncio; run = lambda main: asyncio.run(main())",
    "uvloop": "import uvloop; run = lambda main: uvloop.run(main())",
    "trio": "import trio; run = trio.run",
}
every_loop = pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)


@every_loop
def test_bare_form_works_in_a_script_without_a_main_guard(run_script, runner):
    out = run_script(f"""
        {runner}
        import os
        from callsheet import Runtime, Task
        print("top")
        scale = 2
        def scaled(x): return x * scale
        shared = Runtime(cores=1)
        async def main():
            global scale
            print(await Runtime().spawn(Task(lambda: 7)))
            first = shared.spawn(Task(scaled, (1,)))
            scale += 1
            print(await first, await shared.spawn(Task(scaled, (1,))))
            return await shared.spawn(Task(os.getpid))
        print(run(main) == run(main))
    """)
    assert out.split() == ["top", "7", "2", "3", "7", "3", "4", "True"]


@every_loop
def test_classes_from_a_notebook_come_back_as_themselves(run_script, runner):
    out = run_script(f'''
        {runner}
        import contextlib, io, linecache, traceback
        from callsheet import Runtime, Task
        CELL = """
        unit = "K"
        class TooHot(Exception):
            def explain(self): return f"{{self.args[0]}} {{unit}}"
        def heat():
            print("heating")
            raise TooHot(400)
        """
        linecache.cache["<cell 1>"] = (len(CELL), None, CELL.splitlines(True), "<cell 1>")
        exec(compile(CELL, "<cell 1>", "exec"))
        async def main():
            global unit
            async with Runtime(echo=True) as rt:
                handle = rt.spawn(Task(heat))
                with contextlib.redirect_stdout(io.StringIO()) as cell_output:
                    try:
                        await handle
                    except TooHot as error:
                        unit = "C"
                        printed = "".join(traceback.format_exception(error))
                        seen = error.explain(), "raise TooHot(400)" in printed
            print(seen, repr(cell_output.getvalue()))
        run(main)
    ''')
    assert out == "('400 C', True) 'heating\\n'\n"


def test_cached_function_notices_every_kind_of_change(run_script):
    out = run_script("""
        import asyncio
        from callsheet import Runtime, Task
        table, base = [1], 10
        def helper(): return base
        def plain(extra=0): return helper() + extra
        def reads_table(): return sum(table)
        async def main():
            global base, helper
            async with Runtime() as rt:
                async def show(fn): print(await rt.spawn(Task(fn)))
                await show(plain); base = 20
                await show(plain); helper = lambda: 30
                await show(plain); plain.__defaults__ = (1,)
                await show(plain); plain.__code__ = (lambda extra: 50).__code__
                await show(plain)
                await show(reads_table); table.append(2)
                await show(reads_table)
        asyncio.run(main())
    """)
    assert out.split() == ["10", "20", "30", "31", "50", "1", "3"]


@pytest.mark.heavy
def test_awaiting_a_handle_has_the_functions_return_type(tmp_path):
    (source := tmp_path / "typed.py").write_text("""
from typing import assert_type
from callsheet import Command, CommandResult, Runtime, Task

def plain(x: int) -> float: return x
async def later(x: int) -> str: return ""

async def main(rt: Runtime) -> None:
    assert_type(await rt.spawn(Task(plain, (1,), timeout=1)), float)
    assert_type(await rt.spawn(Task(later, (1,))), str)
    assert_type(await rt.spawn(Task(plain, (1,), ranks=2)), list[float])
    assert_type(await rt.spawn(Command(["ls"])), CommandResult)
    assert_type(await rt.spawn(Command(["ls"], ranks=2)), list[CommandResult])
    async for value in rt.map(later, [1]):
        assert_type(value, str)
    Task(plain, timout=1)  # type: ignore[call-overload]
""")
    argv = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", source]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.startswith("Success"), result.stdout


def test_a_scripts_decorated_functions_and_managed_objects_travel(run_script):
    out = run_script("""
        import asyncio, functools, multiprocessing
        from callsheet import Runtime, Task

        @functools.lru_cache(maxsize=7)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

        @functools.singledispatch
        def show(value): return "thing"
        @show.register
        def _(value: list): return [show(each) for each in value]

        class Mesh:
            @functools.cached_property
            def size(self): return fib(5)

        def work(mesh, shared):
            shared["size"] = mesh.size
            return fib(80), fib.cache_info().maxsize, show([1, [2]])

        async def main(shared):
            async with Runtime() as rt:
                print(await rt.spawn(Task(fib, (10,))), await rt.spawn(Task(show, ([1],))))
                print(*await rt.spawn(Task(work, (Mesh(), shared))), shared["size"])

        with multiprocessing.get_context("fork").Manager() as manager:  # there is no main guard
            asyncio.run(main(manager.dict()))
    """)
    assert out == "55 ['thing']\n23416728348467685 7 ['thing', ['thing']] 5\n"


def test_a_task_can_use_plain_pickle_and_a_pool_on_the_scripts_own_names(run_script):
    out = run_script("""
        import asyncio, dataclasses, multiprocessing, pickle
        from callsheet import Runtime, Task

        @dataclasses.dataclass
        class Config:
            rate: float

        def square(n): return n * n

        def work(config):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pickle.dumps(config), pool.map(square, [2, 3])

        async def main():
            saved, squares = await Runtime().spawn(Task(work, (Config(0.5),)))
            print(pickle.loads(saved), squares)

        asyncio.run(main())
    """)
    assert out == "Config(rate=0.5) [4, 9]\n"

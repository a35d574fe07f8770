"""A task runs the code that the application has, whatever is on the disk."""

import pytest

MODEL = """
import dataclasses, os, threading
from util import shift
LOCK, PID = threading.Lock(), os.getpid()
SCALE = 2

class Base:
    def name(self): return "base"

class Other:
    def name(self): return "other"

@dataclasses.dataclass
class Solver(Base):
    order: int = 3
    def step(self, x): return x * self.order

DEFAULT = Solver()

def helper(x, power=1): return shift(x) ** power * SCALE

def run(x):
    return helper(x), Solver().step(x), DEFAULT.step(x), Solver().name(), type(DEFAULT) is Solver

def locked():
    with LOCK:
        return PID == os.getpid()

def fail(): raise KeyError("as imported")
"""
EDITS = {
    "a helper": MODEL.replace("** power * SCALE", "- 1"),
    "a method": MODEL.replace("x * self.order", "x / self.order"),
    "a constant": MODEL.replace("SCALE = 2", "SCALE = 9"),
    "a default": MODEL.replace("power=1", "power=2"),
    "a field": MODEL.replace("int = 3", "int = 4"),
    "a base": MODEL.replace("Solver(Base)", "Solver(Other)"),
    "a name": MODEL.replace("def helper", "def aide"),
    "a comment": f"# first\n{MODEL}",
    "half typed": MODEL + "def more(:",
    "emptied": "",
    "removed": None,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edit_without_a_reload_changes_nothing_before_the_first_spawn_or_after(project, edit):
    source = f"""
        import os, pathlib, before, after

        def save(name, text={EDITS[edit]!r}):
            os.remove(name) if text is None else pathlib.Path(name).write_text(text)

        async def main():
            save("before.py")
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(before.run, (5,))) == before.run(5)
                assert type(await rt.spawn(Task(before.Solver))) is before.Solver
                if {EDITS[edit] is not None and "def run" in EDITS[edit] and edit != "half typed"}:
                    assert await rt.spawn(Task(before.locked))
                waiting = rt.spawn(Task(after.run, (5,), fresh=True))
                save("after.py")
                save("util.py", "raise ImportError")
                assert await waiting == after.run(5)
                assert await rt.spawn(Task(after.locked, fresh=True))
                await (failing := rt.spawn(Task(after.fail, fresh=True))).wait()
                assert 'raise KeyError("as imported")' in failing.failure.traceback
    """
    assert project(source, before=MODEL, after=MODEL, util="def shift(x): return x + 1") == []


def test_reload_reaches_warm_workers_and_spares_the_tasks_spawned_before_it(project):
    source = """
        import importlib, pathlib, model, util
        from model import run as old

        def lazily():
            import lazy
            return lazy.VALUE

        async def main():
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(model.run)) == (1, 10)
                earlier = rt.spawn(Task(model.run, fresh=True))
                pathlib.Path("util.py").write_text("def shift(): return 20")
                importlib.reload(util)
                assert await rt.spawn(Task(util.shift)) == 20
                assert await rt.spawn(Task(model.run)) == model.run() == (1, 10)
                pathlib.Path("model.py").write_text("from util import shift\\ndef run(): return 2, shift()")
                importlib.reload(model)
                assert await rt.spawn(Task(model.run)) == (2, 20)
                assert await rt.spawn(Task(old)) == old()
                assert await earlier == (1, 10)
                for value in (1, 22):  # a plain call would import what is there
                    pathlib.Path("lazy.py").write_text(f"VALUE = {value}")
                    importlib.invalidate_caches()
                    assert await rt.spawn(Task(lazily)) == value
            with Executor(1) as pool:
                assert pool.submit(util.shift).result() == 20
                pathlib.Path("util.py").write_text("def shift(): return 30")
                importlib.reload(util)
                assert pool.submit(util.shift).result() == 30
    """
    model = "from util import shift\ndef run(): return 1, shift()"
    assert project(source, model=model, util="def shift(): return 10") == []


def test_replaced_agent_is_sent_the_modules_again(project):
    source = """
        import os, pathlib, signal, model
        from callsheet import Retry

        async def main():
            async with Runtime(cores=1) as rt:
                assert await rt.spawn(Task(model.run)) == 1
                pathlib.Path("model.py").write_text("def run(): return 2")
                await rt.spawn(Task(lambda: (os.kill(os.getppid(), signal.SIGKILL), signal.pause()))).wait()
                assert await rt.spawn(Task(model.run)) == 1
    """
    assert project(source, model="def run(): return 1") == []


def test_package_that_counts_whole_is_as_the_application_has_it_after_an_edit_or_a_reload(project):
    source = f"""
        import importlib, pathlib, model, util
        from callsheet import Settings

        async def main():
            pathlib.Path("model.py").write_text({EDITS["a default"].replace("int = 3", "int = 4")!r})
            async with Runtime(cores=1, settings=Settings(package_walk_bytes=1)) as rt:
                assert await rt.spawn(Task(model.run, (5,))) == model.run(5)
                pathlib.Path("util.py").write_text("def shift(x): return x + 20")
                importlib.reload(util)
                assert await rt.spawn(Task(util.shift, (0,))) == 20
                assert await rt.spawn(Task(model.run, (5,))) == model.run(5)
    """
    assert project(source, model=MODEL, util="def shift(x): return x + 1") == []

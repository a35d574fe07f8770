"""Files without a record: options, dependencies by file, redirection, `pipefail` and `each`."""

import os
import sys
import time
import warnings
from pathlib import Path

import pytest

from callsheet import CallsheetWarning, Command, Observer, Retry, Runtime, State, Task
from callsheet._model.files import Files
from callsheet._pickling.notices import Notices
from callsheet._runtime.producers import Producers
from callsheet.testing.conformance.support import FOREVER, failed

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: Command(["ls"], pipefail=True), "needs shell=True"),
        (lambda: Task(print, pipefail=True), "A function has no pipeline"),
        (lambda: Task(print, cwd="a", workdir="b"), "not both"),
        (lambda: Task(print, ranks=2, stdout="log"), "Put {rank} in the path"),
        (lambda: Task(print, stderr=-2), "give both the same path"),
        (lambda: Task(print, inputs=["a"], stdout="./a"), "would empty an input"),
        (lambda: Task(print, inputs=[""]), "empty path"),
        (lambda: Task(print, outputs=3), "list of paths"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(make, told):
    with pytest.raises((TypeError, ValueError)) as refusal:
        make()
    assert told in str(refusal.value)


class Unfinished:
    state, name = State.NEW, "writer"


@pytest.mark.parametrize(
    ("output", "given", "waits"),
    [
        ("a/b.dat", "/w/a/../a/b.dat", True),
        ("a/b.dat", "a/b.dat2", False),
        ("a/b.dat", "a", True),
        ("a/", "a/b.dat", True),
        ("ab/c", "a", False),
        ("a/b.dat", "*/*.dat", True),
        ("a/b.log", "a/*.dat", False),
        ("a/*.dat", "a/b.dat", True),
        ("a/run1_*.dat", "a/run*", True),
        ("a/*.log", "a/*.dat", False),
        ("a/b/c/d.dat", "a/**/*.dat", True),
        ("a/b/c/d.log", "a/**/*.dat", False),
        ("odd[1]", "odd[1]", True),
    ],
)
def test_input_waits_for_an_output_that_it_may_overlap(output, given, waits):
    producers, writer, files = Producers(Notices()), Unfinished(), Files("/w", outputs=(output,))
    producers.add(writer, files)
    assert producers.of_inputs(Files("/w", inputs=(given,)), "reader") == [writer] * waits
    writer.state = State.DONE
    producers.remove(files, writer)
    assert (producers._starts, producers._by_start) == ([], {})


async def test_failed_writer_fails_its_readers_and_a_later_one_is_warned(rt):
    write = Command("echo half >mesh; false", shell=True, outputs=["mesh"], name="mesher")
    read = Command(["cat", "mesh"], inputs=["mesh"])
    writer, reader = rt.spawn(write), rt.spawn(read)
    assert (await failed(reader)).failure.kind == "dependency"
    await failed(writer)
    with pytest.warns(CallsheetWarning, match='"mesher", which was to write it, has failed'):
        await rt.spawn(read)


async def test_absent_input_never_runs_and_absent_output_can_be_retried(rt):
    unfed = rt.spawn(Task(print, inputs=["absent"], ranks=2))
    assert (await failed(unfed)).failure.kind == "input"
    assert [state for state, _ in unfed.history] == [State.NEW, State.FAILED]
    line = "if [ -e tried ]; then echo >out; fi; touch tried"
    retried = rt.spawn(Command(line, shell=True, outputs=["out"], retry=Retry(1, on="output")))
    await retried
    assert [attempt.failure and attempt.failure.kind for attempt in retried.attempts] == ["output", None]


async def test_output_of_a_failed_attempt_does_not_count_as_written(rt):
    line = "[ -e out ] || { echo half >out; false; }"
    handle = rt.spawn(Command(line, shell=True, outputs=["out"], retry=Retry(1)))
    assert (await failed(handle)).failure.kind == "output"


async def test_unwritable_places_are_named(rt):
    Path("file").touch()
    os.mkfifo("unread")
    for options, told in [
        ({"workdir": "file/sub"}, "cannot be made: Not a directory"),
        ({"stdout": "."}, "Is a directory"),
        ({"stdout": "unread"}, "Its output cannot go to"),
    ]:
        failure = (await failed(rt.spawn(Command(["true"], **options)))).failure
        assert (failure.kind, told in failure.message) == ("launch", True)
    with pytest.raises(ValueError, match="would empty the stdin"):
        rt.spawn(Command(["sort"], stdin=Path("file"), stdout="file"))


async def test_output_to_a_file_is_a_sign_of_life(rt):
    def talk_then_hang():
        for _ in range(40):
            print("step")
            time.sleep(0.05)
        time.sleep(FOREVER)

    line = f"for i in $(seq 40); do echo step; sleep 0.05; done; sleep {FOREVER}"
    tasks = (
        Task(talk_then_hang, stdout="a", stall_timeout=1.5),
        Command(line, shell=True, stdout="b", stall_timeout=1.5),
    )
    for name, handle in zip("ab", list(map(rt.spawn, tasks)), strict=True):
        assert (await failed(handle)).failure.kind == "stalled"
        assert Path(name).read_text() == "step\n" * 40


async def test_first_task_of_a_worker_with_an_initializer_keeps_its_file_to_itself():
    async with Runtime(cores=1, initializer=lambda: None) as rt:
        await rt.spawn(Task(print, ("first",), stdout="log"))
        await (second := rt.spawn(Task(print, ("second",))))
    assert (Path("log").read_text(), second.stdout) == ("first\n", "second\n")


async def test_jobs_that_look_at_files_are_not_tasks():
    class Names(Observer, set):
        __hash__ = object.__hash__

        def changed(self, task):
            self.add(task.name)

    async with Runtime(cores=2, observers=[names := Names()]) as rt:
        await rt.spawn(Command(["touch", "out"], ranks=2, outputs=["out"]))
    assert names == {"touch"}


PIPELINES = [
    # A line, what it prints, and the end of its failure's message
    ("cat absent | gzip > x.gz", "", "directory (stage 1 of 2 ended with status 1: cat absent)"),
    ("yes | head -1", "y\n", None),
    ("yes | head -1 && echo next", "y\nnext\n", None),
    ("yes | head -1 || exit 9; echo next", "y\n", "exited with code 9"),
    ("true || false; yes | head -1", "y\n", None),
    ("true || false; set -e; yes | head -1; echo next", "y\n", "exited with code 141"),
    ("true | false | cat && echo next", "", "code 1 (stage 2 of 3 ended with status 1: false)"),
    ("false | cat; echo next", "", "(stage 1 of 2 ended with status 1: false)"),
    ("echo | grep error; echo next", "", "code 1 (stage 2 of 2 ended with status 1: grep error)"),
    ("true || false; false | cat; echo next", "", "(stage 1 of 2 ended with status 1: false)"),
    ("(false | cat) >out", "", "(stage 1 of 2 ended with status 1: false)"),
    ("f() { false | cat; }; f", "", "(stage 1 of 2 ended with status 1: false)"),
    ("for n in 1 2; do false | cat; echo $n; done", "", "(stage 1 of 2 ended with status 1: false)"),
    ("echo a; (exit 4) | cat", "a\n", "code 4 (stage 1 of 2 ended with status 4)"),
    ("trap 'echo bye' EXIT; false | cat", "bye\n", "(stage 1 of 2 ended with status 1: false)"),
    ("echo | grep x | wc -l || true", "0\n", None),
    ("if echo | grep -q x; then echo yes; else echo no; fi", "no\n", None),
    ("set -eu; false || true; echo a b | cat; : kept; echo $_ $# $0", "a b\nkept 0 bash\n", None),
    ("false; echo $? | cat; exit 0", "1\n", None),
    ("echo a | cat; exit 3", "a\n", "exited with code 3"),
    ("true || false; (yes | head -1)", "y\n", None),
    ("cat <<END | cat # a | b\nit's\nEND", "it's\n", None),
    ("echo $((1 + 1))", "2\n", None),
]


async def test_pipefail_fails_a_line_for_any_stage_but_one_that_lost_its_reader(rt):
    commands = [Command(line, shell=True, pipefail=True) for line, _, _ in PIPELINES]
    handles = [handle async for handle in rt.each(commands, handles=True)]
    await rt.settle(handles)
    for handle, (line, printed, ending) in zip(handles, PIPELINES, strict=True):
        message = handle.failure and handle.failure.message
        assert (line, handle.stdout, message and message[-len(ending or "") :]) == (line, printed, ending)
    await rt.spawn(Command("false | cat", shell=True))
    no_bash = await failed(rt.spawn(Command("true", shell=True, pipefail=True, env={"PATH": "/absent"})))
    assert "'bash' is not on PATH. pipefail needs it" in str(no_bash)


async def test_each_runs_tasks_and_commands_as_map_does(rt):
    def tasks():
        yield Task(pow, (2, 3))
        yield Command([sys.executable, "-c", "print(9)"])
        yield Task(int, ("x",))
        yield from (Task(time.sleep, (FOREVER,)) for _ in iter(int, 1))

    each = rt.each(tasks())
    assert (await anext(each), (await anext(each)).stdout) == (8, "9\n")
    with pytest.raises(ValueError, match="invalid literal"):
        await anext(each)
    with pytest.raises(TypeError, match=r"not builtin_function_or_method.*rt\.map"):
        await anext(rt.each([print]))


async def test_map_that_only_describes_commands_points_to_each(rt):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            assert len([_ async for _ in rt.map(lambda name: Command(["gzip", name]), "abc")]) == 3
    assert [(each.category, "rt.each(Command" in str(each.message)) for each in warned] == [
        (CallsheetWarning, True)
    ]

"""With a record, a task is reused only while its files are as it knew them."""

import asyncio
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from callsheet import Command, Runtime, Settings, Task
from callsheet._model.files import Stamp
from callsheet.backends.node.worker.files import digests, listing
from callsheet.testing.conformance.support import Gate, lines


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def ran(*tasks, **options):
    """Run the tasks with a record, and return the keys of those that were not reused."""

    async def main():
        async with Runtime(record="record", cores=2, **options) as rt:
            handles = [handle async for handle in rt.each(tasks, handles=True)]
            assert [handle.failure for handle in handles] == [None] * len(tasks)
            return {handle.name for handle in handles if handle.attempts}

    return asyncio.run(main())


def shell(line, key, **options):
    return Command(line, shell=True, key=key, **options)


def test_script_input_and_output_are_tracked_without_being_declared(cli):
    names = ["same", "input", "script", "output", "touched", "overwritten"]
    for name in names:
        write({f"{name}/solve.sh": 'tr a-z A-Z <"$1" >"$2"', f"{name}/in.dat": "abc"})
    tasks = [Command(["sh", "solve.sh", "in.dat", "out.dat"], cwd=name, key=name) for name in names]
    assert ran(*tasks) == set(names)
    write({"input/in.dat": "xyz", "script/solve.sh": 'cp "$1" "$2"', "overwritten/out.dat": "mine"})
    os.remove("output/out.dat")
    os.utime("touched/in.dat")
    assert ran(*tasks) == {"input", "script", "output"}
    assert Path("input/out.dat").read_text() == "XYZ"
    for key, file in [("input", "in.dat"), ("script", "solve.sh"), ("output", "out.dat")]:
        assert f"Not reused: a file changed: {key}/{file}\n" in cli("why", "record", key)
    assert ran(*tasks) == set()


def test_every_way_of_naming_a_file_counts(caplog):
    def read(*args, **kwargs):
        return 1

    tasks = [
        Task(read, ("text",), key="text"),
        Task(read, (Path("path"),), key="path"),
        Task(read, ([1, "list"],), key="list"),
        Task(read, kwargs={"config": {"mesh": "dict"}}, key="dict"),
        Task(partial(read, "bound"), key="bound"),
        Command(["true", "--mesh=equals"], key="equals"),
        Command(["cat"], stdin=Path("stdin"), cwd="sub", key="stdin"),
        Command(["./program"], key="program"),
        Command(["sh", "-c", "cat <nested"], key="nested"),
        shell("cat 'with space'|wc -c # it's", "with space"),
        shell("cd sub && cat entered", "sub/entered"),
        shell("cat sub/*.part", "sub/1.part"),
        shell('cat "$DATA/variable"', "sub/variable", env={"DATA": "sub"}),
    ]
    names = [task.key for task in tasks]
    write(dict.fromkeys(names, "#!/bin/sh\n"))
    os.chmod("program", 0o755)
    assert ran(*tasks) == set(names)
    assert ran(*tasks) == set()
    write(dict.fromkeys(names, "#!/bin/sh\n\n"))
    with caplog.at_level(logging.WARNING):
        assert ran(*tasks) == set(names)
    assert "a file changed: 13). What changed: " in caplog.text


def test_file_that_a_dependency_returns_counts():
    def copy():
        return shutil.copy("source", "copy")

    async def main():
        async with Runtime(record="record") as rt:
            made = rt.spawn(Task(copy, key="copy", inputs=["source"]))
            return await rt.spawn(Task(lambda name: Path(name).read_text(), (made,), key="read"))

    for text in ("one", "two"):
        write({"source": text})
        assert asyncio.run(main()) == text


def test_task_that_comes_after_one_with_an_edited_input_runs_again():
    async def main():
        async with Runtime(record="record") as rt:
            first = rt.spawn(Command(["cp", "source", "copy"], key="copy"))
            second = rt.spawn(Task(lambda: Path("copy").read_text(), key="read", after=[first]))
            return await second, bool(second.attempts)

    for text, runs in [("one", True), ("one", False), ("two", True), ("two", False)]:
        write({"source": text})
        assert asyncio.run(main()) == (text, runs)


def test_logs_removed_files_and_folders_rerun_nothing_and_are_mentioned(caplog):
    write({"log": "", "scratch": "x", "data/a": "1"})
    append = [Command(["sh", "-c", 'echo $1 >>"$0"', "log", n], key=n) for n in range(3)]
    tasks = [*append, Command(["rm", "scratch"], key="rm"), Command(["ls", "data"], key="ls")]
    assert len(ran(*tasks)) == 5
    write({"scratch": "y", "data/a": "2"})
    assert ran(*tasks) == set()
    assert "were not checked: log, data." in caplog.text or "were not checked: data, log." in caplog.text
    os.remove("log")
    assert ran(*tasks) >= {"0"}


def test_declared_files_folders_and_patterns(tmp_path):
    many = {f"big/{n}": "x" for n in range(20)}
    write(
        {"tree/deep/a": "1", "grown/a": "1", "p/1.dat": "1", "p/notes": "", "odd[1]": "", "named": "", **many}
    )
    tasks = [
        shell("true", "tree", inputs=["tree"]),
        shell("true", "grown", inputs="grown"),
        shell("true", "big", inputs=[Path("big")]),
        shell("true", "pattern", inputs=["**/*.dat"]),
        shell("true", "other", inputs=["p/1.*"]),
        shell("true", "odd", inputs=["odd[1]"]),
        shell("cat named", "off", inputs=[]),
        shell("echo 1 >result", "edited output", outputs=["result"]),
        shell("mkdir -p out; echo 1 >out/a", "output folder", outputs=["out"]),
        shell("mkdir -p empty; touch empty", "empty folder", outputs=["empty"]),
        shell("echo 1", "log", stdout="run.log"),
    ]
    assert len(ran(*tasks)) == len(tasks)
    shutil.copytree(".", tmp_path / "copy", copy_function=shutil.copy)
    os.chdir(tmp_path / "copy")
    assert ran(*tasks) == set()
    write({"tree/deep/a": "2", "grown/b": "", "big/7": "y", "p/2.dat": "", "p/notes": "new", "odd[1]": "new"})
    write({"named": "new", "result": "2\n", "out/plot": ""})
    os.rmdir("empty")
    os.remove("run.log")
    assert ran(*tasks) == {"tree", "grown", "big", "pattern", "odd", "edited output", "empty folder", "log"}


def test_project_folder_as_an_input_leaves_out_the_record():
    write({"a": "1"})
    assert [ran(shell("true", "all", inputs=["."])) for _ in range(2)] == [{"all"}, set()]


def test_version_stands_in_for_the_script_and_not_for_data():
    def tasks():
        yield Command([sys.executable, "-u", "solve.py", "in"], key="python", version=1)
        yield shell("MODE=fast ./run.sh other >out && sh run.sh", "shell", version=1)

    write({"solve.py": "", "run.sh": "#!/bin/sh\n", "in": "1", "other": "1"})
    os.chmod("run.sh", 0o755)
    assert len(ran(*tasks())) == 2
    write({"solve.py": "pass", "run.sh": "#!/bin/sh\ntrue"})
    assert ran(*tasks()) == set()
    write({"in": "2", "other": "2"})
    assert len(ran(*tasks())) == 2


def test_file_that_has_appeared_runs_its_task_again():
    task = shell("if [ -e optional ]; then cat optional; fi", "maybe")
    assert [ran(task), ran(task)] == [{"maybe"}, set()]
    write({"optional": ""})
    assert [ran(task), ran(task)] == [{"maybe"}, set()]


def test_what_is_edited_while_a_task_runs_counts_as_it_was_at_the_start(tmp_path):
    gate = Gate(tmp_path / "gate")
    write({"in": "1", "wait.sh": f"echo up; read _ <{gate.path}\n"})
    tasks = [
        shell(f"echo up; read _ <{gate.path}", "in", inputs=["in"]),
        Command(["sh", "wait.sh"], key="sh"),
    ]

    async def main():
        async with Runtime(record="record", cores=2) as rt:
            for handle in list(map(rt.spawn, tasks)):
                await lines(handle)
            write({"in": "2"})
            with open("wait.sh", "a") as script:
                script.write("# edited\n")
            gate.open()

    asyncio.run(main())
    assert ran(*tasks) == {"in", "sh"}
    gate.close()


def test_pipeline_reruns_only_what_its_files_call_for():
    write({"raw": "b\na\n"})
    tasks = [
        shell("sort raw >sorted", "sort", inputs=["raw"], outputs=["sorted"]),
        shell("wc -l <sorted >count", "count", inputs=["sorted"], outputs=["count"]),
    ]
    assert ran(*tasks) == {"sort", "count"}
    assert ran(tasks[1]) == set()  # it waited for "sort" last time, which makes no difference
    write({"raw": "a\nb\n"})
    assert ran(*tasks) == {"sort"}
    write({"raw": "a\n"})
    assert ran(*tasks) == {"sort", "count"}


def test_files_too_large_to_hash_in_the_worker_are_hashed_apart():
    write({"in": "x" * 100})
    task = Command(["cp", "in", "out"], outputs=["out"], key="copy")
    small = Settings(prompt_hash_bytes=10)
    assert [ran(task, settings=small), ran(task, settings=small)] == [{"copy"}, set()]
    for name in ("in", "out"):
        write({name: name * 99})
        assert ran(task, settings=small) == {"copy"}


def test_touched_file_gets_its_new_stamp_so_that_it_is_not_read_again():
    write({"in": "1"})
    task = Command(["cat", "in"], key="cat")
    ran(task)
    os.utime("in")
    assert ran(task) == set()
    with sqlite3.connect("record/record.sqlite") as database:
        [(seen,)] = database.execute("SELECT seen FROM files")
    database.close()
    assert digests.stamp_text(listing.stamp_of(os.stat("in"))) in seen


class TestDigests:
    @pytest.fixture
    def reads(self, monkeypatch):
        reads, real = [], digests.hashlib.file_digest
        monkeypatch.setattr(digests.hashlib, "file_digest", lambda *args: reads.append(1) or real(*args))
        return reads

    def test_file_is_read_once_for_all_processes_and_runs(self, reads):
        path, stamp = sys.executable, listing.stamp_of(os.stat(sys.executable))
        versions = set()
        for _ in range(3):
            digests._remembered.clear()
            versions.add(digests.Digests(".").version(path, stamp))
        assert (len(reads), len(versions)) == (1, 1)

    def test_host_that_cannot_see_the_record_still_gets_the_digest(self):
        path, stamp = sys.executable, listing.stamp_of(os.stat(sys.executable))
        known = digests.Digests(".").version(path, stamp)
        digests._remembered.clear()
        assert digests.Digests("absent").version(path, stamp) == known

    def test_stamp_is_not_trusted_within_the_tick_of_the_last_write(self, monkeypatch):
        write({"in": "1"})
        stamp = listing.stamp_of(os.stat("in"))
        monkeypatch.setattr(digests.time, "time_ns", lambda: stamp.changed)
        assert digests.Digests(".").version(os.path.abspath("in"), stamp).endswith(" ")
        assert digests.seconds_to_settle(Stamp(1, 0, 1, stamp.changed // 10**9 * 10**9)) > 1


def test_stored_record_with_files_is_reused_until_one_is_edited():
    shutil.copytree(Path(__file__).with_name("format-2-files"), "copy")

    def resume():
        script = Path(__file__).with_name("with_files.py")
        return subprocess.run(
            [sys.executable, script, "copy"], capture_output=True, text=True, check=True
        ).stdout

    assert resume() == "[]\n"
    write({"copy/in.dat": "2\n", "copy/data/4": "5\n"})
    assert resume() == "['named', 'declared']\n"

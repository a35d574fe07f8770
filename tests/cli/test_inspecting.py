import os
import subprocess
import sys
import textwrap

import pytest

from callsheet import Command, Retry, Runtime, Task
from callsheet.testing.conformance.support import Gate

pytestmark = pytest.mark.anyio


def test_status_counts_and_groups_failures_by_cause(sample, cli):
    told = cli("status", sample)
    assert "Run 2 of 2: sweep.py" in told
    assert "7 tasks: 2 done, 3 failed, 1 canceled, 1 interrupted" in told
    assert "Resumed: reused 2 tasks; 2 had to run" in told
    causes = [(each["kind"], each["type_name"]) for each in cli.status(sample)["failures"]]
    assert causes == [("raised", "ZeroDivisionError"), ("raised", "KeyError"), ("dependency", None)]
    assert cli.counts(sample, "--run", 1) == {"DONE": 2, "FAILED": 3, "CANCELED": 1}


def test_why_tells_the_cause_then_other_ranks_attempts_and_the_log(sample, cli):
    told = cli("why", sample, "train")
    parts = [
        "KeyError: 'label'",
        "rank 1 of 2",
        "Rank 0 was stopped",
        "Attempt 1",
        "Attempt 2",
        "rank 1 is up",
    ]
    places = [told.index(part) for part in parts]
    assert places == sorted(places)
    assert places[0] == 0


def test_why_follows_a_failed_dependency_to_its_origin(sample, cli):
    told = cli("why", sample, "total")
    assert told.startswith('Task "total" could not run. Its dependency "x/0" failed: ZeroDivisionError')
    assert "inverting 0" in told
    assert cli("why", sample).startswith("ZeroDivisionError")


def test_logs_come_by_rank_and_from_the_run_that_made_a_reused_value(sample, cli):
    assert cli("logs", sample, "x/2") == "inverting 2\n"
    assert cli("logs", sample, "train", "--rank", 1, "--attempt", 1) == "rank 1 is up\n"
    assert "[rank 1] rank 1 is up\n" in cli("logs", sample, "train")
    assert cli("logs", sample, "длинная задача", "--follow") == "begun\n"
    assert cli("logs", sample, "id:1") == cli("logs", sample, "1") == "inverting 0\n"


def test_mistakes_get_one_line_and_a_suggestion(sample, tmp_path, cli):
    assert "Did you mean 'train'?" in cli.refusal("why", sample, "trian")
    assert "no task" in cli.refusal("logs", sample, "9" * 30)
    assert "no rank 2" in cli.refusal("logs", sample, "train", "--rank", 2)
    assert "no attempt 3" in cli.refusal("logs", sample, "train", "--attempt", 3)
    assert "no run 3" in cli.refusal("status", sample, "--run", 3)
    assert "no such folder" in cli.refusal("status", tmp_path / "nowhere")
    assert f"Did you mean {sample}?" in cli.refusal("status", tmp_path)
    assert "part of the record" in cli.refusal("report", sample, "-o", sample / "record.sqlite")
    assert "cannot be written" in cli.refusal("report", sample, "-o", tmp_path / "nowhere" / "page.html")
    assert os.listdir(tmp_path) == [sample.name]


async def test_name_that_several_tasks_share_lists_them_failed_first(folder, cli):
    async with Runtime("local", record=folder) as rt:
        outcome = await rt.settle([rt.spawn(Task(int, (text,))) for text in ("1", "2", "x")])
    assert f"one of 'id:{outcome.failed[0].id}' (FAILED), " in cli.refusal("why", folder, "int")


async def test_names_and_messages_stay_text(folder, cli):
    name = "[/bold] [red]:smile: \x1b]0;title\x07"
    async with Runtime("local", record=folder) as rt:
        await rt.spawn(Task(lambda: sys.exit(print(name) or name), name=name)).wait()
    for told in (cli("status", folder), cli("why", folder, name)):
        assert r"[/bold] [red]:smile: \x1b]0;title\x07" in told
        assert "\x1b" not in told


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_terminal_gets_colour_unless_it_is_refused(sample, on_terminal, variables, coloured):
    assert ("\x1b[" in on_terminal(["-m", "callsheet", "status", sample], **variables)) == coloured


async def test_follow_and_watch_keep_up_with_a_live_run_and_end_with_it(folder, tmp_path, cli, script):
    gate = Gate(tmp_path / "gate")
    ask = "import sys; from callsheet._cli import main; main(sys.argv[1:])"
    steps = f"echo before; head -c1 {gate.path} >/dev/null; echo after; test -e flag || ! touch flag"
    async with Runtime("local", record=folder) as rt:
        handle = rt.spawn(Command(steps, shell=True, name="job", cwd=tmp_path, retry=Retry(1)))
        waiter = rt.spawn(Task(int, after=handle))
        await anext(handle.logs())
        while cli.counts(folder) != {"RUNNING": 1, "NEW": 1}:
            await handle.wait(0.01)
        assert "is waiting for job" in cli("why", folder, waiter.id)
        follower, watcher = script(ask, "logs", folder, "job", "-f"), script(ask, "status", folder, "--watch")
        assert follower.stdout.readline() == "before\n"
        assert watcher.stdout.readline() == "2 tasks: 1 running, 1 waiting\n"
        gate.open()
    assert follower.stdout.read() == "after\nbefore\nafter\n"
    assert "2 tasks: 2 done" in watcher.stdout.read()
    assert follower.wait() == watcher.wait() == 0
    gate.close()


DASK_JOB = r"""
    import atexit, logging, sys
    from distributed import Client, LocalCluster, as_completed

    def complain():
        for n in range(300):
            logging.getLogger("distributed.worker").warning("Heartbeat %d to the scheduler failed", n)
        try:
            raise ConnectionResetError("the scheduler has gone")
        except OSError:
            logging.getLogger("distributed.worker").exception("Failed to communicate during shutdown")

    if __name__ == "__main__":
        cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        client = Client(cluster)
        atexit.register(client.run, complain)
        for done, _ in enumerate(as_completed(client.map(abs, range(20)))):
            print(f"\r[{'#' * done:20}] {5 * done}%", end="", file=sys.stderr)
        raise OSError("File did not open properly: events.root")
"""


@pytest.mark.heavy
def test_why_leads_with_the_error_that_a_dask_jobs_noise_buries(folder, tmp_path, cli):
    (tmp_path / "job.py").write_text(textwrap.dedent(DASK_JOB))
    only_loopback = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    only_loopback += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    argv = [*only_loopback, sys.executable, "-m", "callsheet", "run", "--record", folder, "job.py"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    cause = "OSError: File did not open properly: events.root"
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, f"callsheet: {cause}")
    assert cli("why", folder).startswith(f"{cause}\n")
    before, after = cli("logs", folder, "job.py").split(cause)
    assert "95%Traceback" in before
    assert after.count("Heartbeat") >= 600
    assert "ConnectionResetError" in after


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_full_disk_under_the_output_is_one_line(sample, flags):
    with open("/dev/full", "w") as full:
        argv = [sys.executable, "-m", "callsheet", "status", sample, *flags]
        result = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "Error: The output could not be written: No space left on device.\n"

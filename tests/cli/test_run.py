import os
import signal
import subprocess
import sys

import pytest

from callsheet.testing.conformance.support import alive

RUN = [sys.executable, "-m", "callsheet", "run"]


@pytest.fixture
def run(tmp_path):
    def run(*args, input=b""):
        done = subprocess.run([*RUN, *map(str, args)], cwd=tmp_path, capture_output=True, input=input)
        return done.returncode, done.stdout.decode(errors="surrogateescape"), done.stderr.decode()

    return run


@pytest.fixture
def start(script):
    return lambda *args: script("from callsheet._cli import main; main()", "run", *args)


def test_ranks_are_labelled_and_may_outnumber_the_cores(run):
    size = len(os.sched_getaffinity(0)) + 1
    code, out, err = run("-n", size, "--", "sh", "-c", "echo $RANK of $WORLD_SIZE; printf err >&2")
    assert code == 0
    assert set(out.splitlines()) == {f"[rank {rank}] {rank} of {size}" for rank in range(size)}
    assert set(err.splitlines()) == {f"[rank {rank}] err" for rank in range(size)}


def test_one_rank_is_a_plain_filter_and_keeps_its_own_options(run):
    assert run("head", "-n", 1, input=b"\xff\rbar\nrest") == (0, "\udcff\rbar\n", "")


def test_culprits_error_comes_last_and_its_status_is_ours(run, tmp_path, folder, cli):
    (tmp_path / "train.py").write_text(
        "import os, sys, time\n"
        "if os.environ['RANK'] == '1':\n"
        "    print('Error: no such dataset', file=sys.stderr)\n"
        "    sys.exit(7)\n"
        "time.sleep(600)\n"
    )
    code, _, err = run("-n", 2, "--retries", 1, "--record", folder, "train.py")
    assert code == 7
    assert "callsheet: attempt 1 of 2 failed: rank 1" in err
    assert "Rank 0 was stopped." in err
    assert err.splitlines()[-1].startswith("callsheet: rank 1 on ")
    assert err.endswith(": Error: no such dataset\n")
    assert cli("why", folder).startswith("Error: no such dataset\n")


def test_module_runs_as_under_torchrun(run, tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "config.py").write_text("NAME = 'model'")
    (package / "train.py").write_text("import sys; from . import config; print(config.NAME, *sys.argv[1:])")
    code, out, _ = run("-n", 2, "-m", "package.train", "-m", "-n", 5)
    assert (code, sorted(out.splitlines())) == (0, [f"[rank {rank}] model -m -n 5" for rank in (0, 1)])


@pytest.mark.parametrize(
    ("name", "text"), [("job", 'echo "$1"'), ("job.py", "import sys; print(sys.argv[1])")]
)
def test_script_needs_no_interpreter_line(run, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (tmp_path / name).chmod(0o755)
    assert run(f"./{name}", "two words") == (0, "two words\n", "")


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["--timeout", 0.1, "sleep", 600], 124, "Timed out after 0.1 s"),
        (["sh", "-c", "printf unfinished >&2; kill -SEGV $$"], 139, "killed by SIGSEGV"),
        (["no-such-program"], 127, "is not on PATH"),
        (["/dev/null"], 126, "Permission denied"),
        (["--gpus", 999, "true"], 1, "999 GPUs"),
    ],
)
def test_exit_status_is_as_a_shells(run, args, status, cause):
    code, _, err = run(*args)
    assert code == status
    assert cause in err.splitlines()[-1]
    assert "unfinishedTask" not in err


def test_signals_reach_the_ranks_and_a_second_stop_kills(start):
    steps = (
        "trap 'echo USR1' USR1; trap 'echo saving' TERM; echo $$; while :; do sleep 0.05; done 2>/dev/null"
    )
    process = start("--grace", "600", "sh", "-c", steps)
    pid = int(process.stdout.readline())
    for number, answer in (signal.SIGUSR1, "USR1\n"), (signal.SIGINT, "saving\n"):
        process.send_signal(number)
        assert process.stdout.readline() == answer
    process.send_signal(signal.SIGINT)
    assert (process.wait(), process.stderr.read()) == (130, "callsheet: stopped by SIGINT\n")
    assert not alive(pid)


def test_closed_pipe_stops_the_job_quietly(start):
    process = start("yes")
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")


@pytest.mark.heavy
def test_mpi_makes_one_world(run):
    source = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1))"
    code, out, _ = run("-n", 2, "--mpi", "--", sys.executable, "-c", source)
    assert (code, sorted(out.splitlines())) == (0, ["[rank 0] 3", "[rank 1] 3"])

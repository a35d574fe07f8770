import shutil
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from callsheet import Command, Retry, Runtime, Task, TaskFailed, TaskTimeout
from callsheet.testing.conformance.support import failed, lines

pytestmark = pytest.mark.anyio
CULPRITS = Path(__file__).with_name("culprits.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def culprit(name, *args):
    module = f"{__package__}.culprits"
    return lambda: getattr(import_module(module), name)(*args)  # so that only the ranks import torch


@pytest.mark.heavy
async def test_torch_rank_that_cleans_up_slowly_is_the_cause(rt):
    handle = rt.spawn(Task(culprit("raises"), ranks=2))
    with pytest.raises(KeyError, match="in load_batch"):
        await handle
    assert [(failure.rank, failure.type_name) for failure in handle.failures] == [
        (1, "KeyError"),
        (0, "RuntimeError"),
    ]


@pytest.mark.heavy
async def test_torch_script_that_cleans_up_slowly_is_the_cause(rt):
    failure = (await failed(rt.spawn(Command([sys.executable, CULPRITS, "raises"], ranks=2)))).failure
    assert (failure.rank, str(failure)) == (1, "KeyError: 'label'")
    assert "in load_batch" in failure.traceback


@pytest.mark.heavy
@pytest.mark.parametrize(
    "task",
    [
        Task(culprit("hangs", False), ranks=2),
        Task(culprit("hangs", True), ranks=3),
        Command([sys.executable, CULPRITS, "hangs"], ranks=2),
    ],
    ids=["python", "c", "script"],
)
async def test_torch_rank_that_hangs_is_the_suspect(rt, task):
    with pytest.raises(TaskTimeout, match="in read_shard") as caught:
        await rt.spawn(task)
    failure = caught.value.failure
    assert (failure.rank, failure.kind, failure.suspect) == (1, "stalled", True)
    assert "Timed out waiting" in str(caught.value.__cause__)


@pytest.mark.heavy
def test_training_example_learns_the_same_weights_on_both_ranks():
    out = subprocess.check_output([sys.executable, EXAMPLES / "train.py"], text=True)
    assert "[train rank 1] step 80" in out
    assert out.endswith("weights by rank: [[2.0, -1.0, 0.5], [2.0, -1.0, 0.5]]\n")


async def test_ranks_get_torchruns_variables_and_a_retry_keeps_the_run_id(rt):
    names = "GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_NAME TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RUN_ID"
    fail_once = '[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] || { echo "$TORCHELASTIC_RUN_ID" >&2; exit 1; }'
    job = Command(
        f"{fail_once}; printenv {names}", shell=True, ranks=2, retry=Retry(3), env={"ROLE_NAME": "mine"}
    )
    first, second = rt.spawn(job), rt.spawn(job)
    results = await first
    run_id = first.attempts[0].failure.stderr_tail.strip()
    assert [each.stdout.split() for each in results] == [
        ["0", "1", rank, "mine", "3", run_id] for rank in "01"
    ]
    assert run_id not in (await second)[0].stdout.split()


LIGHTNING = """
import os
with open("processes", "a") as file:
    print(os.getpid(), file=file)
import lightning, torch

class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return (self.layer(batch) - 2 * batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
trainer.fit(model := Line(), torch.utils.data.DataLoader(torch.linspace(0, 1, 8).reshape(8, 1)))
launcher = type(trainer.strategy.cluster_environment).__name__
print(trainer.global_rank, trainer.world_size, launcher, model.layer.weight.item())
"""


@pytest.mark.heavy
async def test_lightning_script_makes_no_processes_of_its_own(rt, tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    results = await rt.spawn(Command([sys.executable, "train.py"], ranks=2, cwd=tmp_path, timeout=300))
    first, second = (each.stdout.split() for each in results)
    assert [first[:3], second[:3]] == [[rank, "2", "TorchElasticEnvironment"] for rank in "01"]
    assert first[3] == second[3]
    assert len((tmp_path / "processes").read_text().split()) == 2


def test_mpi_example_reduces_over_both_ranks():
    out = subprocess.check_output([sys.executable, EXAMPLES / "mpi_reduce.py"], text=True)
    assert out == "rank 0: 3.14159265\nrank 1: 3.14159265\n"


async def test_mpi_rank_that_raises_is_the_cause_while_the_others_wait(rt):
    def job():
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 2:
            raise KeyError("label")
        MPI.COMM_WORLD.Barrier()

    handle = rt.spawn(Task(job, ranks=3, mpi=True))
    with pytest.raises(KeyError, match="rank 2 of 3"):
        await handle
    assert "Barrier()" in handle.failures[1].traceback


async def test_mpi_function_that_prints_its_error_and_aborts_leads_with_it(rt):
    def job():
        from mpi4py import MPI

        try:
            {0: "only rank 0"}[MPI.COMM_WORLD.rank]
        except KeyError:
            traceback.print_exc()
            MPI.COMM_WORLD.Abort(7)

    failure = (await failed(rt.spawn(Task(job, ranks=2, mpi=True)))).failure
    assert (failure.rank, failure.exit_code, str(failure)) == (1, 7, "KeyError: 1")


PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
int main(int argc, char **argv) {
    int rank, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argv[1][0] == 'a' && rank == 1) {
        fprintf(stderr, "error: mesh is not closed\n");
        MPI_Abort(MPI_COMM_WORLD, 5);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d of sum %d\n", rank, sum);
    fflush(stdout);
    if (argv[1][0] == 'h') pause();
    return MPI_Finalize();
}
"""


async def test_mpi_program_gives_output_and_errors_by_rank(rt, tmp_path):
    (tmp_path / "sum.c").write_text(PROGRAM)
    compiler = shutil.which("mpicc", path=Path(sys.executable).parent) or "mpicc"
    await rt.spawn(Command([compiler, "sum.c", "-o", "sum"], cwd=tmp_path))
    good, aborting, hanging = (
        Command([tmp_path / "sum", how], ranks=3, mpi=True) for how in ("go", "abort", "hang")
    )
    assert [each.stdout for each in await rt.spawn(good)] == [f"{rank} of sum 3\n" for rank in range(3)]
    failure = (await failed(rt.spawn(aborting))).failure
    assert (failure.rank, failure.exit_code, failure.message) == (1, 5, "error: mesh is not closed")
    await lines(handle := rt.spawn(hanging), 3)
    assert await handle.cancel()


async def test_missing_or_broken_mpi_is_refused_and_the_runtime_lives(rt, tmp_path, monkeypatch):
    task = Task(print, ranks=2, mpi=True, env={"PATH": tmp_path})
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"no mpiexec on PATH.*\[mpi\]"):
        patch.setattr(sys, "executable", str(tmp_path / "python"))
        rt.spawn(task)
    (tmp_path / "mpiexec").write_text("#!/bin/sh\necho 'libmpi.so.40: cannot open' >&2; exit 127")
    (tmp_path / "mpiexec").chmod(0o755)
    with pytest.raises(TaskFailed, match=r"libmpi\.so\.40"):
        await rt.spawn(task)
    assert await rt.spawn(Task(abs, (-1,))) == 1


async def test_cancel_while_mpi_starts_leaves_no_launcher():
    async with Runtime("local", cores=2) as rt:
        for turns in range(0, 40, 8):
            handle = rt.spawn(Command(["sleep", 3600], ranks=2, mpi=True))
            await handle.wait(timeout=turns * 0.01)
            assert await handle.cancel()
            names = [child.name() for child in psutil.Process().children(recursive=True)]
            assert not {"mpiexec", "prterun", "sleep"} & set(names)

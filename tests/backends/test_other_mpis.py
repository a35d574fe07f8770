"""Real programs under three MPIs, with each one's launcher first on PATH."""

import functools
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from callsheet import Command, Runtime, Settings, Task
from callsheet.testing.conformance.support import failed

from .mpis import MPIS, VENV, build, one_world

pytestmark = [pytest.mark.anyio, pytest.mark.heavy]
DEBIAN_LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return functools.cache(functools.partial(build, folder=tmp_path_factory.mktemp("programs")))


@pytest.fixture
def first_on_path(tmp_path):
    def variables(mpi):
        if mpi == "openmpi5":
            return {"PATH": f"{VENV}:/usr/bin"}
        (folder := tmp_path / mpi).mkdir()
        launcher = shutil.which("mpiexec.mpich" if mpi == "mpich" else "mpiexec.openmpi")
        (folder / "mpiexec").symlink_to(launcher)
        return {"PATH": f"{folder}:/usr/bin"}

    return variables


def job(*argv, ranks=2, **options):
    return Command(argv, ranks=ranks, mpi=True, timeout=60, **options)


async def printed(handle):
    return [each.stdout for each in await handle]


@pytest.mark.parametrize("launcher", MPIS)
async def test_any_mpis_program_behind_a_script_gets_one_world(rt, program, first_on_path, launcher):
    env = first_on_path(launcher)
    for mpi in MPIS:
        script = job("sh", "-c", '"$0"; exit', program(mpi), env=env)
        assert await printed(rt.spawn(script)) == one_world(2), mpi


@pytest.mark.parametrize("library", ["libmpich.so.12", "libmpi.so.40"])
async def test_function_gets_one_world_from_the_library_that_mpi4py_loads(rt, tmp_path, library):
    def total():
        from mpi4py import MPI

        sharing = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size
        return MPI.get_vendor(), MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1), sharing

    # mpi4py's wheel knows MPICH's library by the name that it has outside Debian.
    link = tmp_path / library.replace("mpich", "mpi")
    link.symlink_to(DEBIAN_LIBRARIES / library)
    env = {"MPI4PY_LIBMPI": link, "LD_LIBRARY_PATH": tmp_path}
    values = await rt.spawn(Task(total, ranks=3, mpi=True, env=env, timeout=60))
    vendor = ("MPICH", 4) if "mpich" in library else ("Open MPI", 4)
    assert [((name, version[0]), *rest) for (name, version), *rest in values] == [(vendor, 6, 3)] * 3


@pytest.mark.parametrize("broken", [False, True], ids=["absent", "broken"])
async def test_without_open_mpis_launcher_only_its_programs_fail(rt, program, tmp_path, monkeypatch, broken):
    (tmp_path / "mpiexec").symlink_to(shutil.which("mpiexec.mpich"))
    (beside := tmp_path / "bin").mkdir()
    (beside / "python").symlink_to(sys.executable)
    if broken:
        (beside / "mpiexec").write_text("#!/bin/sh\necho 'libprrte.so: cannot open' >&2; exit 127")
        (beside / "mpiexec").chmod(0o755)
    programs, env = {mpi: program(mpi) for mpi in MPIS}, {"PATH": tmp_path}
    monkeypatch.setattr(sys, "executable", str(beside / "python"))

    assert await printed(rt.spawn(job(programs.pop("mpich"), env=env))) == one_world(2)
    assert await printed(rt.spawn(job("/bin/echo", "no MPI", env=env))) == ["no MPI\n"] * 2
    for path in programs.values():
        handle = rt.spawn(job("/bin/sh", "-c", '"$0"; true', path, env=env))
        failure = (await failed(handle)).failure
        assert (failure.kind, handle.stdout) == ("launch", "")
        assert ("libprrte.so" if broken else "the only mpiexec on PATH is MPICH's") in failure.message
        assert "Put Open MPI's mpiexec on PATH" in failure.message


async def test_open_mpi_4_starts_fifty_times_with_a_large_environment(program, first_on_path):
    env = first_on_path("openmpi4") | {f"OMPI_PADDING_{n}": "x" * 3000 for n in range(20)}
    async with Runtime("local", cores=4, settings=Settings(start_timeout=30)) as rt:
        # All ranks start in each job, and every tenth joins its world, which takes longer.
        for n in range(50):
            if n % 10:
                await rt.spawn(job("sh", "-c", 'test "$PMIX_RANK" = "$RANK"', ranks=4, env=env))
            else:
                assert await printed(rt.spawn(job(program("openmpi4"), ranks=4, env=env))) == one_world(4)


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["abort", 0], "called MPI_Abort with code 0"),
        (["abort", 200, "error: mesh is not closed"], "error: mesh is not closed"),
        (["abort-copy", 0, "no mesh"], "called MPI_Abort with code 0, after: no mesh"),
    ],
    ids=["zero", "error", "other-communicator"],
)
async def test_rank_that_aborts_is_the_cause(rt, program, first_on_path, mpi, argv, message):
    failure = (await failed(rt.spawn(job(program(mpi), *argv, ranks=3, env=first_on_path(mpi))))).failure
    assert (failure.rank, failure.kind, failure.exit_code, failure.suspect) == (1, "exited", argv[1], False)
    assert failure.message == message


@pytest.mark.parametrize("mpi", ["openmpi4", "mpich"])
async def test_script_cannot_hide_an_abort(rt, program, mpi):
    script = job("sh", "-c", '"$0" abort 3 2>/dev/null; sleep 600', program(mpi))
    failure = (await failed(rt.spawn(script))).failure
    assert (failure.rank, failure.message) == (1, "called MPI_Abort with code 3")


async def test_mpich_programs_run_in_turn_in_one_script(rt, program):
    script = job("sh", "-c", '"$0" && "$0"', program("mpich"))
    assert await printed(rt.spawn(script)) == [line * 2 for line in one_world(2)]


@pytest.mark.parametrize(
    ("line", "rank", "cause"),
    [
        ('"$0" leave', 1, "did not call MPI_Finalize"),
        ('test $RANK = 1 || "$0"', 0, "for rank 1, which has ended"),
        ('"$0" nest', 1, "Two of its processes called MPI_Init"),
    ],
)
async def test_mpich_job_that_could_only_hang_fails(rt, program, line, rank, cause):
    failure = (await failed(rt.spawn(job("sh", "-c", line, program("mpich"))))).failure
    assert failure.rank == rank
    assert cause in failure.message


async def test_error_that_one_rank_prints_for_all_is_the_cause(first_on_path, tmp_path):
    (tmp_path / "in.bad").write_text("units parsecs\n")
    async with Runtime("local", cores=3) as rt:
        lammps = job(
            "lmp", "-log", "none", "-in", "in.bad", ranks=3, cwd=tmp_path, env=first_on_path("openmpi4")
        )
        failure = (await failed(rt.spawn(lammps))).failure
    assert (failure.rank, failure.message.startswith("ERROR: Illegal units command")) == (0, True)

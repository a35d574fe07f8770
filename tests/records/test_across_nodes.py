import pytest
from on_dragon.launch import needs_dragon, run_on_dragon

APP = """
import asyncio, socket
from callsheet import Command, Runtime, Task, context

def where():
    print("on", context().host)
    return context().host

async def main():
    for _ in range(2):
        async with Runtime(record="record") as rt:
            for index, host in enumerate(rt.hosts):
                assert await rt.spawn(Task(where, key=index, host=host)) == host
    ran = []
    for text in ("one", "one", "two"):
        async with Runtime(record="files") as rt:
            # Each node has a /dev/shm of its own, so the application cannot see these files.
            [far] = set(rt.hosts) - {socket.gethostname()}
            there = {"host": far, "workdir": "/dev/shm"}
            await rt.spawn(Command(f"echo {text} >in", shell=True, **there))
            copy = rt.spawn(Command(["cp", "in", "out"], key="copy", **there))
            await copy
            ran.append(len(copy.attempts))
    open("ran", "w").write(str(ran))

asyncio.run(main())
"""


@needs_dragon
@pytest.mark.heavy
@pytest.mark.xdist_group("one at a time")
@pytest.mark.timeout(400)
def test_run_on_two_dragon_nodes_is_recorded_and_resumed(tmp_path, cli):
    (tmp_path / "app.py").write_text(APP)
    printed = run_on_dragon(["app.py"], tmp_path, nodes=2, limit=180)
    assert (tmp_path / "ran").read_text() == "[1, 0, 1]", printed
    record = tmp_path / "record"
    assert cli.status(record)["reused"] == 2, printed
    for index, host in enumerate(cli.status(record)["run"]["hosts"]):
        assert cli("logs", record, index) == f"on {host}\n"
        assert "peak memory" in cli("why", record, index)

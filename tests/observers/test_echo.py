import pytest

from callsheet import Command, Runtime
from callsheet.actors import Collector

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    ("written", "echoed"),
    [
        ([r"\r10%%", r"\r50%%", r"\r100%%\nnext\n"], "10%\r50%\r100%\nnext\n"),
        ([r"a long bar\r", r"short\r"], "a long bar\rshort     \r\n"),
        ([r"one\r\ntwo\r", r"\nthree"], "one\ntwo\r\nthree\n"),
    ],
    ids=["tqdm", "shrinking", "crlf"],
)
async def test_a_progress_bar_is_redrawn_in_place(written, echoed, capsys, tmp_path):
    # Each piece is written only when the one before it has arrived, so that they stay apart.
    script = 'mkfifo more; exec 3<>more; for piece; do printf "$piece"; read _ <&3; done'

    class Pacer(Collector):
        def keep(self, job, rank, stream, data):
            (tmp_path / "more").write_text("\n")
            return data

    async with Runtime(echo=True, collector=Pacer) as rt:
        await rt.spawn(Command(["sh", "-c", script, "sh", *written], cwd=tmp_path))
    assert capsys.readouterr().out == echoed


async def test_a_stream_that_fails_harms_no_task(monkeypatch, caplog):
    class Gone:
        def write(self, text):
            raise RuntimeError("the window has been closed")

    monkeypatch.setattr("sys.stdout", Gone())
    async with Runtime(echo=True) as rt:
        for _ in range(2):
            assert (await rt.spawn(Command(["echo", "hi"]))).stdout == "hi\n"
    assert caplog.text.count("cannot be echoed") == 1

"""Frames, lines, transcripts and error hints: any chunking gives the same result."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callsheet._model.diagnosis.hints import HintFinder
from callsheet._model.lines import LineSplitter
from callsheet._model.resources import Slot
from callsheet._model.transcript import Cursor, Transcript
from callsheet.backends.wire.frames import FrameSplitter, WireError, frame

CUTS = st.lists(st.integers(0, 2000), max_size=30)
OUTPUT = st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", "é€😀".encode()]) | st.binary(max_size=12)).map(
    b"".join
)


def chunks(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges) if end > start]


def split_frames(pieces, limit):
    splitter = FrameSplitter(limit)
    try:
        return [body for piece in pieces for body in splitter.feed(piece)]
    except WireError as error:
        return str(error)


@given(st.lists(st.binary(min_size=1)), CUTS)
def test_frames_survive_any_chunking(bodies, cuts):
    assert split_frames(chunks(b"".join(map(frame, bodies)), cuts), 2**20) == bodies


@given(st.lists(st.binary() | st.binary(max_size=40).map(frame)).map(b"".join), CUTS)
def test_any_bytes_give_the_same_frames_or_the_same_refusal(data, cuts):
    assert split_frames(chunks(data, cuts), 32) == split_frames([data], 32)


def test_oversized_frame_is_refused_from_its_header():
    assert "over Settings.frame_bytes (32)" in split_frames([frame(bytes(33))[:8]], 32)


def split_lines(pieces, limit):
    splitter = LineSplitter(limit)
    return [line for piece in pieces for line in splitter.feed(piece)] + splitter.flush()


@given(OUTPUT, CUTS, st.integers(1, 30))
def test_lines_do_not_depend_on_chunking(data, cuts, limit):
    assert split_lines(chunks(data, cuts), limit) == split_lines([data], limit)


@given(st.text("aé€😀 "), st.integers(4, 30))
def test_long_line_is_cut_between_characters(text, limit):
    pieces = split_lines([text.encode()], limit)
    assert "".join(pieces) == text
    assert all(len(piece.encode()) <= limit for piece in pieces)


def test_line_endings_and_progress_bars():
    assert split_lines([b"a\r\n\r\nb\n\n\r10%\r20%\nend"], 99) == ["a", "", "b", "", "10%", "20%", "end"]


@given(st.text("ab\n", max_size=300).map(str.encode), CUTS, st.integers(1, 60))
def test_transcript_keeps_head_and_tail_and_counts_the_gap(data, cuts, half):
    transcript = Transcript((Slot(0, "host"),), 4 * half)
    follower, followed = Cursor(transcript, 1000), []
    for time, piece in enumerate(chunks(data, cuts)):
        transcript.append(0, "stdout", piece, time)
        followed += follower.lines(final=False)
    followed += follower.lines(final=True)
    text, missing = data.decode(), len(data) - 2 * half
    if missing > 0:
        text = f"{text[:half]}\n[callsheet: {missing} bytes of output left out]\n{text[-half:]}"
    assert transcript.text(0, "stdout") == text
    assert [line.text for line in Cursor(transcript, 1000).lines(final=True) if line.text] == [
        line for line in text.split("\n") if line
    ]
    if all(len(piece) <= half for piece in chunks(data, cuts)):
        assert [line.text for line in followed] == data.decode().splitlines()


def traceback_of(error, top="<module>"):
    return f'Traceback (most recent call last):\n  File "job.py", line 3, in {top}\n    run()\n{error}\n'


NOISE = "distributed.worker - WARNING - error while closing\n" * 3
LOGS = {
    "OSError: short read": "\r 50%"
    + traceback_of("OSError: short read")
    + NOISE
    + traceback_of("KeyError: 1"),
    "Bad: wrapped": traceback_of("KeyError: 1")
    + "\nThe above exception was the direct cause of the following exception:\n\n"
    + traceback_of("pkg.errors.Bad: wrapped"),
    "ValueError: real": "Exception in thread Thread-1:\n"
    + traceback_of("EOFError", "_bootstrap")
    + traceback_of("ValueError: real"),
    "KeyError: 'x'": "".join(f"[rank1]: {line}\n" for line in traceback_of("KeyError: 'x'").splitlines()),
    "MemoryError: ": traceback_of(NOISE + "\x1b[1;35mMemoryError\x1b[0m"),
    "Fortran runtime error: End of file": "0 errors\nL2 error = 1.5e-3\nFortran runtime error: End of file\n"
    "Error termination. Backtrace:\n",
    "FATAL: no mesh": "warning: error handler not set\nerror: retrying\nFATAL: no mesh\nmake: failed\n",
    "FATAL: /data/debug/mesh.h5 is corrupt": "FATAL: /data/debug/mesh.h5 is corrupt\nshutting down\n",
    "Error: cannot open info": "gcc -Wl,--fatal-warnings\nnon-fatal: miss\nError: cannot open info\nbye\n",
    "sh: 1: solver: not found": "starting\nsh: 1: solver: not found",
}


@pytest.mark.parametrize("expected", LOGS)
@given(cuts=CUTS)
def test_likeliest_error_is_found_however_the_log_arrives(expected, cuts):
    finder = HintFinder(1000)
    for piece in chunks(LOGS[expected].encode(), cuts):
        finder.feed(piece)
    hint = finder.finish()
    assert (f"{hint.type_name}: {hint.message}" if hint.type_name else hint.message) == expected

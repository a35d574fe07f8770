"""Frames, lines and transcripts: any chunking gives the same result."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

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

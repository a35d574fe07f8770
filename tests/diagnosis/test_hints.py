"""The hint that is found in a program's output, however that output arrives."""

import itertools
import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callsheet._model.diagnosis.evidence import Evidence, failure_of
from callsheet._model.diagnosis.hints import HintFinder
from callsheet._model.diagnosis.rules import RULES
from callsheet._model.diagnosis.search import plain_text
from callsheet._model.facts import Exited
from callsheet._model.resources import Slot
from callsheet._model.transcript import Transcript
from callsheet.actors.collector import _AttemptOutput, _best_hints

from .cases import CAPTURED, CASES

LINE_BYTES = 2**16
STREAMS = ("stdout", "stderr")
RUNS = json.loads(CAPTURED.read_text())
CUTS = st.lists(st.integers(0, 10**4), max_size=30)
HARMLESS = [
    "error rate: 0.02",
    "L2 error = 1.5e-3",
    "step 5 error: 1e-06",
    "Error: 0.02",
    "test error: 12%",
    "RelError: 0.02",
    "RMS ERROR = 3",
    "ERROR 0.25 after one step",
    "Error in energy is 0.002",
    "the error in the estimate is shrinking",
    "Residual standard error: 3.2 on 8 degrees of freedom",
    "Mean squared error:",
    "0 errors, 0 failed",
    "failures: 0",
    "error: none",
    '{"error": null}',
    "Step   Error   Time",
    "STEP   ERROR   dt",
    "STEP ERROR TIME",
    "| step | ERROR | time |",
    "error,step,time",
    "gcc -Werror -Werror=format -Wfatal-errors -DERROR_CHECKS -c error.c fatal.c panic.c",
    "a.c: In function 'fatal':",
    '    3 |     puts("error: no mesh");',
    "a.c:3:9: warning: unused variable 'error'",
    "2026-01-01 12:00:00,123 WARNING retrying after error: timed out",
    "pool - INFO - error: none of the workers is idle",
    "node 7 says (warning) that it goes on after error: timed out",
    "non-fatal: cache miss",
]
ERRORS = [
    "Error opening mesh.h5",
    "ERROR IN INPUT FILE",
    "12:00:01 ERROR the disk is full",
    "[ERROR] 3 tests are broken",
    "ERROR: L2 error = 0.5 is too large",
    "FATAL: error = 1e3",
    "error[E0425]: no value `x`",
    "Error: 404 from the server",
    "ValueError: 0.5 is too large",
    "CUDA error: an illegal memory access",
    "An error occurred",
    "free(): invalid pointer",
    "a.c:3:1: error: 'info' undeclared",
    "job.sh: line 2: 71 Segmentation fault      ./solver --debug",
    "./a.out: error while loading shared libraries: libm.so.7: cannot open shared object file",
    "make: *** [Makefile:2: all] Error 1",
]


def chunks(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def find(pieces, line_bytes=LINE_BYTES):
    finder = HintFinder(line_bytes)
    for piece in pieces:
        finder.feed(piece)
    return finder.finish()


def message(text):
    hint = find([text.encode()])
    return hint and ": ".join(filter(None, (hint.type_name, hint.message)))


@pytest.mark.parametrize("name", CASES)
def test_captured_failure_leads_with_its_cause(name):
    run = RUNS[name]
    output = _AttemptOutput(None, Transcript((Slot(0, "host"),), 2**20), {})
    for stream in STREAMS:
        data = "".join(run[stream]).encode()
        output.transcript.append(0, stream, data, 0)
        output.finders[0, stream] = HintFinder(LINE_BYTES)
        output.finders[0, stream].feed(data)
    hint = _best_hints(output).get(0)
    exited = Exited(0, exit_code=run["code"])
    failure = failure_of(Evidence("host", exited, None, hint, "".join(run["stderr"]), is_program=True))
    assert CASES[name].is_met_by(str(failure)), failure


@pytest.mark.parametrize("line", HARMLESS)
def test_harmless_line_is_no_hint(line):
    assert message(f"{line}\n" * 3) is None


@pytest.mark.parametrize("line", ERRORS)
def test_error_is_found_among_harmless_lines(line):
    assert message("\n".join([*HARMLESS, line, *HARMLESS])) == line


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


def test_cause_of_a_later_exception_does_not_replace_the_hint():
    later = "java.io.IOException: closing\n\tat A.close(A.java:9)\nCaused by: java.io.IOException: late\n"
    first = 'Exception in thread "main" java.lang.Error: real'
    assert message(f"{first}\n\tat A.main(A.java:3)\n{later}") == first


def test_error_is_found_after_a_line_without_end_or_a_progress_bar():
    assert message("." * 3 * LINE_BYTES + " error: no mesh").endswith("error: no mesh")
    assert message("\r50%" * LINE_BYTES + "\rFatal error:\r\nno mesh\r\n") == "Fatal error: no mesh"


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: plain_text(rule.pattern))
def test_rule_can_be_searched_for_in_linear_time(rule):
    assert len(plain_text(rule.pattern)) >= 4
    assert not rule.any_case or plain_text(rule.pattern).islower()
    outline = re.sub(r"\\.|\[\]?(?:\\.|[^]])*\]", "x", rule.pattern)
    assert not re.search(r"[*+]|,\}", outline), "a repeat has no limit"
    while "(" in outline:
        outline = re.sub(r"\([^()]*\)", "x", outline)
    assert "|" not in outline, "a match need not begin with the plain text"


def test_no_pattern_is_compiled_until_there_is_output():
    source = """if True:
        import re, typing, callsheet
        re._compile = None
        from callsheet._model.diagnosis.hints import HintFinder
        assert HintFinder(100).finish() is None
    """
    subprocess.run([sys.executable, "-c", source], check=True)


REAL = ["".join(run[stream]) for run in RUNS.values() for stream in STREAMS] + list(LOGS.values())
FRAGMENTS = [*(plain_text(rule.pattern) for rule in RULES), *"\n\r\t :é", "\r\n", "\x1b[1m", "[rank1]: "]
NOISE = st.binary(max_size=30) | st.sampled_from(FRAGMENTS).map(str.encode)
LINES = st.sampled_from(HARMLESS + ERRORS).map(lambda line: f"{line}\n".encode())
MIXED = st.lists(st.sampled_from(REAL).map(str.encode) | LINES | NOISE, min_size=3, max_size=12).map(b"".join)


@given(st.binary(max_size=500) | st.lists(NOISE).map(b"".join), CUTS, st.integers(1, 60))
def test_any_bytes_give_the_same_hint_in_any_pieces(data, cuts, line_bytes):
    assert find(chunks(data, cuts), line_bytes) == find([data], line_bytes)


@given(MIXED, CUTS, st.integers(30, 400))
def test_real_output_with_noise_gives_the_same_hint_in_any_pieces(data, cuts, line_bytes):
    whole = find([data], line_bytes)
    assert find(chunks(data, cuts), line_bytes) == whole
    assert find(chunks(data, range(len(data))), line_bytes) == whole


@given(MIXED, st.sampled_from([b"\n", b"\r\n"]), st.integers(0, 100))
def test_hint_does_not_depend_on_where_blocks_end(data, ending, spare):
    data = data.replace(b"\n", ending)
    longest = max(map(len, data.splitlines()), default=0)
    assert find([data], longest + 1 + spare) == find([data])

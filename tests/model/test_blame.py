"""The choice of a job's root cause, for any mix of ranks heard of in any order."""

from hypothesis import given
from hypothesis import strategies as st

from callsheet._model.diagnosis.aborts import MPI_ABORT
from callsheet._model.diagnosis.blame import Deadline, judge
from callsheet._model.diagnosis.evidence import Evidence
from callsheet._model.diagnosis.hints import Hint, Weight
from callsheet._model.diagnosis.wording import story
from callsheet._model.facts import Exited, Inspected, Problem
from callsheet._model.failures import FailureKind
from callsheet._model.packing import PackedError

IN_COLLECTIVE = '  File "torch/distributed/distributed_c10d.py", line 9, in all_reduce\n    work.wait()\n'
IN_OWN_CODE = '  File "train.py", line 5, in load\n    time.sleep(600)\n'


def error(type_name, message, frames='  File "train.py", line 1, in step\n'):
    return PackedError.of_text(type_name, message, f"{frames}{type_name}: {message}")


def raised(packed):
    return {"exit_code": 1, "problem": Problem(FailureKind.RAISED, "", packed)}, None


STOPPED = {"exit_code": -15, "stopped": True}
ROLES = {
    "culprit": raised(error("KeyError", "'label'")),
    "own timeout": raised(error("TimeoutError", "the database timed out")),
    "crashed": ({"exit_code": -11}, None),
    "lost": ({"exit_code": None, "problem": Problem(FailureKind.LOST, "Host a was lost: timed out")}, None),
    "victim": raised(error("RuntimeError", "[gloo/pair.cc:534] Connection closed by peer [127.0.0.1]")),
    "wrapping victim": raised(error("RuntimeError", "step 5 failed", "EOFError\n\nDuring handling ...\n")),
    "database down": raised(error("ConnectionRefusedError", "db down")),
    "gave up": raised(
        error("RuntimeError", "[gloo] Timed out waiting 2000ms for recv operation", IN_COLLECTIVE)
    ),
    "cleaning up": (STOPPED, (IN_OWN_CODE, error("ValueError", "NaN"))),
    "victim cleaning up": (STOPPED, (IN_OWN_CODE, error("ConnectionResetError", ""))),
    "hung": (STOPPED, (IN_OWN_CODE, None)),
    "waiting": (STOPPED, (IN_COLLECTIVE, None)),
    "raised when stopped": ({**raised(error("OSError", "interrupted"))[0], "stopped": True}, None),
    "done": ({}, None),
}
CULPRITS = {"culprit", "own timeout", "crashed", "lost", "database down"}
VICTIMS = {"victim", "wrapping victim", "gave up"}


def evidence(rank, role, host="a", clock=0.0):
    fields, seen = ROLES[role]
    return Evidence(host, Exited(1, rank, clock=clock, **fields), seen and Inspected(1, rank, *seen))


@st.composite
def jobs(draw):
    roles = [draw(st.sampled_from(sorted(CULPRITS | VICTIMS))), *draw(st.lists(st.sampled_from(list(ROLES))))]
    roles = draw(st.permutations(roles))
    places = st.tuples(st.sampled_from("abc"), st.floats(0, 100))
    return roles, draw(
        st.permutations([evidence(rank, role, *draw(places)) for rank, role in enumerate(roles)])
    )


@given(jobs())
def test_kind_of_evidence_decides_before_any_order(job):
    roles, ranks = job
    failures = judge(ranks).failures
    if CULPRITS & set(roles):
        expected = CULPRITS
    elif "cleaning up" in roles:
        expected = {"cleaning up"}
    elif "gave up" in roles and {"hung", "raised when stopped"} & set(roles):
        expected = {"hung", "raised when stopped"}  # nothing shows that the latter was in a collective
    else:
        expected = VICTIMS
    assert roles[failures[0].rank] in expected
    assert failures[0].kind != "stopped"
    assert failures[0].suspect or expected == CULPRITS or len(roles) == 1
    assert sorted(failure.rank for failure in failures) == [
        r for r, role in enumerate(roles) if role != "done"
    ]


@given(jobs(), st.floats(-1e6, 1e6).map(round))
def test_skew_of_one_hosts_clock_changes_nothing(job, skew):
    ranks = [each._replace(exited=each.exited._replace(clock=round(each.exited.clock))) for each in job[1]]
    skewed = [
        each._replace(exited=each.exited._replace(clock=each.exited.clock + skew * (each.host == "b")))
        for each in ranks
    ]
    assert judge(skewed).failures == judge(ranks).failures


def test_clocks_order_one_hosts_ranks_but_order_across_hosts_is_a_guess():
    cause = judge([evidence(0, "culprit", clock=2), evidence(1, "crashed", clock=1)]).failures[0]
    assert (cause.rank, cause.suspect) == (1, False)
    cause = judge([evidence(0, "culprit", "a", 2), evidence(1, "crashed", "b", 1)]).failures[0]
    assert (cause.rank, cause.suspect) == (0, True)


def test_timeout_names_the_rank_outside_the_collective_and_shows_every_stack():
    ranks = [evidence(rank, "hung" if rank == 2 else "waiting") for rank in range(4)]
    failures = judge(ranks, Deadline(FailureKind.TIMEOUT, "Timed out after 5 s")).failures
    text = story("train", failures, 4)
    assert (failures[0].rank, failures[0].suspect) == (2, True)
    assert IN_OWN_CODE.strip() in text
    assert f"Ranks 0, 1, 3 were also still running:\n{IN_COLLECTIVE.rstrip()}" in text


def test_identical_failures_print_once_with_their_ranks():
    ranks = [evidence(rank, "victim" if rank in (4, 6) else "culprit") for rank in range(8)]
    text = story("train", judge(ranks).failures, 8)
    assert text.startswith('Task "train" failed on ranks 0-3, 5, 7 of 8, host a:')
    assert (text.count("KeyError"), text.count("Ranks 4, 6 also failed: RuntimeError")) == (1, 1)


def test_rank_in_another_collective_is_the_suspect_when_none_is_outside_one():
    elsewhere = evidence(2, "waiting")
    stack = IN_COLLECTIVE.replace("line 9, in all_reduce", "line 70, in barrier")
    ranks = [
        evidence(0, "gave up"),
        evidence(1, "waiting"),
        elsewhere._replace(inspected=Inspected(1, 2, stack)),
    ]
    assert [(failure.rank, failure.kind) for failure in judge(ranks).failures] == [
        (2, "stalled"),
        (0, "raised"),
        (1, "stopped"),
    ]


def test_program_that_printed_a_fatal_error_is_suspected_before_its_victims():
    def cause(printed):
        slow = evidence(1, "hung")._replace(hint=Hint(Weight.FATAL, None, printed), is_program=True)
        failure = judge([evidence(0, "victim"), slow]).failures[0]
        return failure.rank, failure.suspect, failure.message == printed

    assert cause("FATAL: bad mesh") == (1, True, True)
    assert cause("FATAL: caught SIGTERM") == (0, True, False)


def test_timeout_of_a_bare_socket_points_at_the_rank_that_never_wrote():
    fields, _ = raised(
        error("TimeoutError", "timed out", '  File "job.py", line 3, in f\n    peer.recv(1)\n')
    )
    failure = judge([Evidence("a", Exited(1, 0, **fields)), evidence(1, "hung")]).failures[0]
    assert (failure.rank, failure.kind) == (1, "stalled")


def test_error_that_a_stopped_rank_was_handling_is_told_even_when_it_is_not_the_cause():
    failures = judge([evidence(0, "culprit"), evidence(1, "cleaning up")]).failures
    assert story("train", failures, 2).endswith("Rank 1 was stopped while handling ValueError: NaN.")


def test_timeout_names_a_rank_that_was_handling_an_error_before_one_that_was_just_slow():
    ranks = [evidence(0, "hung"), evidence(1, "cleaning up")]
    failure = judge(ranks, Deadline(FailureKind.TIMEOUT, "Timed out after 5 s")).failures[0]
    assert (failure.rank, "ValueError: NaN" in failure.traceback) == (1, True)


def test_rank_that_gives_the_reason_for_an_abort_comes_before_those_that_follow():
    def cause(*ranks):
        return (
            judge(
                [
                    Evidence("a", Exited(1, rank, 1, problem=problem, clock=rank), None, hint, stderr, True)
                    for rank, (problem, hint, stderr) in enumerate(ranks)
                ]
            )
            .failures[0]
            .rank
        )

    reason = Hint(Weight.TRACEBACK, "KeyError", "'mesh'", "")
    notice = "Abort(1) on node 1 (rank 1 in comm 4): application called MPI_Abort(comm=0x84000002, 1)"
    assert cause((MPI_ABORT, None, ""), (MPI_ABORT, reason, "")) == 1
    assert cause((None, None, ""), (None, None, notice)) == 1
    assert cause((None, reason, ""), (MPI_ABORT, None, "")) == 0

"""PMI and PMIx as bytes, without an MPI library."""

import itertools
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callsheet.backends.agents.pmi import Client, PmiServer
from callsheet.backends.node.agent.pmix_abort import AbortFinder


class Job:
    def __init__(self, hosts):
        self.server = PmiServer(hosts, 1000, self)
        self.answers, self.faults = [], []
        for rank in range(len(hosts)):
            assert f"cmd=set rank={rank}\n" in self.ask(rank, f"cmd=initack pmiid={self.server.password}")

    def ask(self, rank, line, number=0):
        self.answers.clear()
        for byte in f"{line}\n".encode():
            self.server.receive(Client(rank, number), bytes([byte]))
        return "".join(self.answers)

    def answer(self, client, data):
        self.answers.append(data.decode() or "<hung up>")

    def aborted(self, rank, code):
        self.faults.append((rank, code))

    refused = aborted


def test_values_cross_at_the_barrier():
    job = Job("aa")
    assert "rc=0" in job.ask(0, "cmd=put kvsname=k key=address value=a=b key=c")
    assert job.ask(0, "cmd=barrier_in") == ""
    assert job.ask(1, "cmd=barrier_in") == "cmd=barrier_out\n" * 2
    assert job.ask(1, "cmd=get kvsname=k key=address").endswith(" value=a=b key=c\n")
    assert "rc=-1" in job.ask(1, "cmd=get kvsname=k key=absent")


@pytest.mark.parametrize(
    ("hosts", "blocks"), [("aabbcc", "(0,3,2)"), ("aba", "(0,2,1),(0,1,1)"), ("aab", "(0,1,2),(1,1,1)")]
)
def test_ranks_learn_which_of_them_share_a_host(hosts, blocks):
    assert Job(hosts).ask(0, "cmd=get key=PMI_process_mapping").endswith(f"value=(vector,{blocks})\n")


def test_client_without_the_password_changes_nothing():
    job = Job("a")
    for line in ("cmd=initack pmiid=0", "cmd=abort exitcode=1", "x" * 1001):
        assert job.ask(0, line, number=1).startswith("<hung up>")
    assert (job.faults, job.server.unfinalized, job.server.is_connected(0)) == ([], set(), True)


@pytest.mark.parametrize(
    ("line", "number", "named"), [("mcmd=spawn", 0, "MPI_Comm_spawn"), ("cmd=init pmi_version=2", 1, "PMI-2")]
)
def test_what_is_not_served_is_named(line, number, named):
    (job := Job("a")).ask(0, line, number)
    ((_, reason),) = job.faults
    assert named in reason


def message(body, order="!"):
    return struct.pack(f"{order}iII4x", -1, 0, len(body)) + body


@given(st.lists(st.integers(0, 200)))
@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"\x02\x01\x02\0", 0),
        (b"\x02\x01\x02\x90\x03N/A", 200),
        (b"\0\0\0\x01\x01\0\0\0\x01\xff\xff\xff\xfd", -3),
    ],
)
def test_pmix_abort_is_found_however_it_is_cut_and_not_inside_other_messages(body, code, cuts):
    decoy = message(b"\x02\x01\x02\x0e")
    stream = (
        message(b"\x02\x01\x02\x0e", "=") + message(b"\x02\x02" + decoy * 3) + message(b"") + message(body)
    )
    edges, finder = [0, *sorted(cuts), None], AbortFinder()
    found = [finder.feed(stream[start:end]) for start, end in itertools.pairwise(edges)]
    assert [each for each in found if each is not None] == [code]

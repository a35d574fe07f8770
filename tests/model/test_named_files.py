"""The words of a shell line that may be files. Each one that is missed is a stale result."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callsheet._model.files import Use
from callsheet._model.named_files import as_names, in_command


def named(line, **variables):
    return {os.path.normpath(name): use for name, use in as_names(in_command(line, variables), "").items()}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("F=in.dat; cat $F", "in.dat"),
        ("N=in; cat ${N}.dat", "in.dat"),
        ('for a in x y; do for b in 1 2; do cat "$a/$b"; done; done', "y/1"),
        ('solve --dose="$(cat "in.dat")"', "in.dat"),
        ("diff <(sort a) <(sort b)", "b"),
        ("cat {a,b}.dat", "b.dat"),
        ("cat part{08..11}", "part09"),
        ("(cd a; cat x); (cd b; cat y)", "b/y"),
        ("for d in a b; do cd $d; cat y; cd ..; done", "b/y"),
        ("pushd a >/dev/null && cat x; popd; cd -P b && cat y", "b/y"),
        ("cat $(pwd)/a", "a"),
        ('cat "$PWD/a"', "a"),
        ("timeout 5 sh -ce 'cat a'", "a"),
        ("sh run.sh -c config", "config"),
    ],
)
def test_file_is_found_however_the_line_names_it(line, name):
    assert name in named(line, PWD="/elsewhere")


def test_only_wildcards_outside_quotes_make_a_pattern():
    assert named('cat *."dat"')["*.dat"] is Use.PATTERN
    assert named('for d in run*; do cat "$d/in"; done')["run*/in"] is Use.PATTERN
    assert named("find -name '*.dat'")["*.dat"] is Use.ANY


def test_search_ends_however_far_a_line_would_expand():
    assert named('sh -c "$A"', A='sh -c "$A"; sh -c "$A"')
    assert len(named("a=x; " + "a=$a$a; " * 50 + "cat " + "{1..999999999}" * 3)) < 1000


PIECES = [*"\"'\\`$(){},;|<> \n*=~a", "cd ", "for a in ", "sh -c ", "$a", "..", "1"]


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_line_can_be_searched(line):
    named(line)

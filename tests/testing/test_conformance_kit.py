"""The conformance suite fails each wrong backend, as its author would run it, and never hangs."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from testing.wrong_backends import CHECKS

SUITES = """
from callsheet import Settings
from callsheet.testing import BackendConformance
from testing import wrong_backends

for backend in (wrong_backends.Threaded, *wrong_backends.CHECKS):
    class Suite(BackendConformance):
        make_backend = backend
        check_seconds = 60 if backend is wrong_backends.Threaded else 4

        def runtime(self, **options):
            return super().runtime(grace=0.1, settings=Settings(kill_timeout=1), **options)

    globals()[f"Test{backend.__name__}"] = Suite
"""


@pytest.mark.heavy
def test_each_wrong_backend_fails_with_the_rule_that_it_breaks(tmp_path):
    (tmp_path / "test_suites.py").write_text(SUITES)
    wrong = [f"test_suites.py::Test{backend.__name__}::{check}" for backend, check in CHECKS.items()]
    right = [f"test_suites.py::TestThreaded::{check}" for check in set(CHECKS.values())]
    options = ["-p", "no:timeout", "-o", f"pythonpath={Path(__file__).parents[1]}", "--junitxml=report.xml"]
    said = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *wrong, *right],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert f"{len(wrong)} failed, {len(right)} passed" in said.stdout, said.stdout[-3000:]
    for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase"):
        rule = case.get("name").partition("[")[0].removeprefix("test_").replace("_", " ")
        is_right = case.get("classname").endswith("Threaded")
        messages = [each.get("message") for each in case.iter("failure")]
        assert [f"The backend breaks the rule: {rule}." in each for each in messages] == [True] * (
            not is_right
        )

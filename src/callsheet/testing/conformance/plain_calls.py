"""A task sees what a plain call would see."""

import decimal
import importlib
import logging
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random, random
from typing import Any

import pytest

from callsheet import CallsheetWarning, Runtime, Task
from callsheet.testing.conformance.support import Checks, needs

_MODULE = "checked_model"


class PlainCallChecks(Checks):
    @pytest.fixture
    def save_model(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[[str], Any]]:
        """Write a module of the user's, and return it as the application first imported it."""

        def save(source: str) -> Any:
            (tmp_path / f"{_MODULE}.py").write_text(textwrap.dedent(source))
            importlib.invalidate_caches()
            return importlib.import_module(_MODULE)

        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        yield save
        sys.modules.pop(_MODULE, None)

    @needs("functions")
    async def test_tasks_draw_their_own_numbers_and_a_copied_generator_is_named(self, rt: Runtime) -> None:
        draw = random  # a method of the global generator, which every worker seeds for itself
        dice = Random(0)  # a generator of the user's, of which every task gets a copy
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always", CallsheetWarning)
            handles = [rt.spawn(Task(lambda: draw())) for _ in range(4)]
            assert len({await handle for handle in handles}) == 4
            await rt.settle([rt.spawn(Task(lambda: dice.random())) for _ in range(3)])
        [warning] = [each for each in heard if each.category is CallsheetWarning]
        assert "`dice`" in str(warning.message)

    @needs("functions", "ranks")
    async def test_ranks_see_the_applications_setting_and_their_own_rank(
        self, rt: Runtime, save_model: Callable[[str], Any]
    ) -> None:
        model = save_model("""
            import os
            DT = 0.01
            RANK = int(os.environ.get("RANK", -1))
            def look(): return DT, RANK
        """)
        model.DT = 0.5
        assert await rt.spawn(Task(model.look, ranks=2)) == [(0.5, 0), (0.5, 1)]

    @needs("functions", "fresh")
    async def test_task_runs_the_code_that_the_application_has(
        self, rt: Runtime, save_model: Callable[[str], Any]
    ) -> None:
        model = save_model("DT = 1\ndef step(): return DT + 10")
        assert await rt.spawn(Task(model.step)) == 11
        model.DT = 2
        save_model("def step(: half typed")
        assert [await rt.spawn(Task(model.step, fresh=fresh)) for fresh in (False, True)] == [12, 12]
        importlib.reload(save_model("DT = 3\ndef step(): return DT + 200"))
        assert await rt.spawn(Task(model.step)) == 203

    @needs("functions")
    async def test_task_has_the_applications_log_level_filters_and_precision(
        self, rt: Runtime, caplog: pytest.LogCaptureFixture
    ) -> None:
        def look() -> object:
            logging.getLogger("checked").info("told")
            try:
                warnings.warn("raised", FutureWarning, stacklevel=1)
            except FutureWarning:
                return str(decimal.Decimal(1) / 3)
            return None

        with (
            caplog.at_level(logging.INFO, "checked"),
            decimal.localcontext(prec=3),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("error", FutureWarning)
            handle = rt.spawn(Task(look))
        assert (await handle, "told" in handle.stderr) == ("0.333", True)
        handle = rt.spawn(Task(look))
        assert (await handle, "told" in handle.stderr) == (None, False)

    @needs("functions")
    async def test_initializer_runs_before_a_function_and_its_settings_stay(
        self, save_model: Callable[[str], Any]
    ) -> None:
        model = save_model("""
            calls, source = 0, "import"
            def set_up():
                global calls, source
                calls, source = calls + 1, "initializer"
            def look(): return calls, source
        """)
        async with self.runtime(cores=1, initializer=model.set_up) as rt:
            model.source = "application"
            assert [await rt.spawn(Task(model.look)) for _ in range(3)] == [(1, "initializer")] * 3

"""The failure of a real program leads with its cause."""

import pytest

from callsheet import Command, TaskFailed

from .cases import CASES, ENV


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.heavy
@pytest.mark.anyio
@pytest.mark.parametrize("name", CASES)
async def test_failure_of_a_real_program_leads_with_its_cause(rt, tmp_path, name):
    case = CASES[name]
    with pytest.raises(TaskFailed) as caught:
        await rt.spawn(Command(case.prepare(tmp_path), cwd=tmp_path, env=ENV))
    assert case.is_met_by(str(caught.value).splitlines()[0]), caught.value

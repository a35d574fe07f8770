import pytest

from on_dragon.launch import HERE, needs_dragon, pytest_on_dragon


@needs_dragon
@pytest.mark.heavy
@pytest.mark.xdist_group("one at a time")
@pytest.mark.timeout(300)
@pytest.mark.parametrize("nodes", [1, 2])
def test_rhapsody_and_the_executor_work_under_dragon(nodes, tmp_path):
    assert len(pytest_on_dragon([HERE / "inside_integrations.py"], tmp_path, nodes=nodes)) == 3

import pytest

from callsheet.backends.local import LocalBackend
from callsheet.testing import BackendConformance
from callsheet.testing.conformance.support import Checks

LOOPS = {"asyncio": "asyncio", "trio": "trio", "uvloop": ("asyncio", {"use_uvloop": True})}


class TestLocalBackend(BackendConformance):
    def make_backend(self):
        return LocalBackend()

    @pytest.fixture(
        params=["asyncio", *(pytest.param(loop, marks=pytest.mark.heavy) for loop in ("trio", "uvloop"))]
    )
    def anyio_backend(self, request):
        return LOOPS[request.param]


@pytest.mark.heavy
class TestLocalBackendAtLength(Checks):
    """The two checks of races, with as many rounds as it takes to trust them."""

    make_backend = TestLocalBackend.make_backend
    race_rounds, blame_rounds = 3000, 100
    test_stopping = BackendConformance.test_stopping_a_task_as_it_ends_never_harms_the_next
    test_blame = BackendConformance.test_rank_that_cleans_up_slowly_is_blamed_before_its_victims

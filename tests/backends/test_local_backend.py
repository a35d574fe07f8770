from dataclasses import replace

import pytest

from callsheet import Settings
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
class TestDirectPath(BackendConformance):
    """The second of two like calls already takes it."""

    make_backend = TestLocalBackend.make_backend

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    def runtime(self, cores=4, settings=None, **options):
        return super().runtime(
            cores, settings=replace(settings or Settings(), calls_before_direct=1), **options
        )


@pytest.mark.heavy
class TestLocalBackendAtLength(Checks):
    """The two checks of races, with as many rounds as it takes to trust them."""

    make_backend = TestLocalBackend.make_backend
    race_rounds, blame_rounds = 3000, 100
    test_stopping = BackendConformance.test_stopping_a_task_as_it_ends_never_harms_the_next
    test_blame = BackendConformance.test_rank_that_cleans_up_slowly_is_blamed_before_its_victims

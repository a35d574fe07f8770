import os
import threading
import time
import types

import numpy as np
import psutil
import pytest
from backends.test_agent_backend import Here
from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from threadpoolctl import threadpool_info

import callsheet.integrations.joblib  # noqa: F401
from callsheet import Executor, Retry, TaskFailed, TaskTimeout, context
from callsheet.testing.conformance.support import FOREVER, Gate


@pytest.fixture(scope="module")
def pool():
    with Executor(4, backend="local", grace=0) as executor:
        yield executor


@pytest.fixture(autouse=True)
def configured(pool):
    with parallel_config(backend="callsheet", executor=pool):
        yield


def test_one_line_is_enough(run_script):
    source = """
        import callsheet.integrations.joblib
        from callsheet import context
        from joblib import Parallel, delayed, parallel_config

        with parallel_config(backend="callsheet"):
            print(Parallel()(delayed(lambda n: n + context().size)(n) for n in range(3)))
        print(Parallel(2, backend="callsheet")([delayed(lambda: context().size)()]))
    """
    assert run_script(source) == "[1, 2, 3]\n[1]\n"


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 7}, {"pre_dispatch": "all"}, {"n_jobs": 2}, {"n_jobs": 9}]
)
def test_values_come_in_order_call_after_call(options):
    with Parallel(**options) as parallel:
        for count in (0, 1, 1000):
            assert parallel(delayed(abs)(-n) for n in range(count)) == list(range(count))


def test_generators_may_be_read_in_turns_and_dropped():
    first = Parallel(return_as="generator")(delayed(abs)(n) for n in range(300))
    second = Parallel(return_as="generator_unordered")(delayed(abs)(n) for n in range(300))
    # One call to a batch, or the first could share its batch with one that never ends.
    endless = Parallel(2, return_as="generator", batch_size=1)(
        delayed(time.sleep)(n * FOREVER) for n in range(9)
    )
    next(endless)
    with pytest.warns(UserWarning, match="cancelled"):
        endless.close()
    assert (list(first), sorted(second)) == (list(range(300)), list(range(300)))


def test_dropping_a_call_leaves_another_that_overlaps_it_to_finish(pool):
    endless = Parallel(2, return_as="generator", batch_size=1)(delayed(time.sleep)(FOREVER) for _ in range(2))
    behind = Parallel(2, return_as="generator")(delayed(abs)(n) for n in range(9))
    # Keep the callbacks' thread busy, so that it hears of the stopped batches only after the close.
    is_busy, may_go_on = threading.Event(), threading.Event()
    pool._pool._callbacks.put((lambda _: (is_busy.set(), may_go_on.wait()), None))
    is_busy.wait()
    with pytest.warns(UserWarning, match="cancelled"):
        endless.close()
    may_go_on.set()
    assert list(behind) == list(range(9))


def test_n_jobs_counts_the_executors_cores():
    assert [effective_n_jobs(n) for n in (-1, -2, -9, 3)] == [4, 3, 1, 3]
    assert Parallel(1)([delayed(os.getpid)()]) == [os.getpid()]
    with pytest.raises(ValueError, match="no meaning"):
        Parallel(0)([delayed(int)()])


def test_no_more_than_n_jobs_run_at_once(tmp_path):
    def count_others(n):
        (mine := tmp_path / str(n)).touch()
        time.sleep(0.01)
        count = len(os.listdir(tmp_path))
        mine.unlink()
        return count

    assert max(Parallel(2, pre_dispatch="all")(delayed(count_others)(n) for n in range(40))) <= 2


def test_calls_that_overlap_keep_their_own_n_jobs(tmp_path):
    (running := tmp_path / "running").mkdir()
    wait = (gate := Gate(tmp_path / "gate")).wait

    def count_others(n):
        (mine := running / str(n)).touch()
        wait()
        count = len(os.listdir(running))
        mine.unlink()
        return count

    narrow = Parallel(2, pre_dispatch="all", batch_size=1, return_as="generator")
    counts = narrow(delayed(count_others)(n) for n in range(8))
    for n_jobs in (-1, 2):  # there are cores to spare only if the first call keeps to two
        assert Parallel(n_jobs)([delayed(abs)(-1)]) == [1]
    gate.open()
    assert max(counts) <= 2
    gate.close()


def test_error_is_the_calls_own_and_stops_the_others(tmp_path):
    os.mkfifo(pipe := tmp_path / "pid")

    def stay():
        pipe.write_text(str(os.getpid()))
        time.sleep(FOREVER)

    def fail():
        raise KeyError(int(pipe.read_text()))

    with Parallel() as parallel:
        with pytest.raises(KeyError) as caught:
            parallel([delayed(stay)(), delayed(fail)()])
        assert not psutil.pid_exists(caught.value.args[0])
        assert parallel([delayed(abs)(-1)]) == [1]


def test_crash_timeout_and_what_cannot_travel_say_why():
    with pytest.raises(TaskFailed, match="SIGABRT"):
        Parallel()([delayed(os.abort)()])
    with pytest.raises(Exception) as caught:
        Parallel(timeout=0.1)([delayed(time.sleep)(FOREVER)])
    assert caught.typename == "TimeoutError"
    with pytest.raises(TaskFailed, match="lock"):
        Parallel()(delayed(id)(n if n < 50 else threading.Lock()) for n in range(99))


def test_options_of_a_task_hold_for_each_batch(pool):
    def second_time_lucky():
        return 1 / (context().attempt - 1)

    with parallel_config(backend="callsheet", executor=pool, retry=Retry(1, on=ZeroDivisionError), cores=2):
        assert (effective_n_jobs(-1), Parallel()([delayed(second_time_lucky)()])) == (2, [1])
    with parallel_config(backend="callsheet", executor=pool, timeout=0.1), pytest.raises(TaskTimeout):
        Parallel()([delayed(time.sleep)(FOREVER)])
    with parallel_config(backend="callsheet", executor=pool, cores=99), pytest.raises(ValueError, match="99"):
        Parallel()([delayed(int)()])
    with pytest.raises(TypeError, match="memroy"):
        parallel_config(backend="callsheet", memroy="1GB")
    with pytest.raises(ValueError, match="ranks"):
        parallel_config(backend="callsheet", ranks=2)


def test_nested_calls_stay_inside_their_task():
    def nested(depth, **options):
        if not depth:
            return {context().task_id}
        return set().union(*Parallel(2, **options)(delayed(nested)(depth - 1) for _ in range(2)))

    assert len(nested(4)) == 2
    [tasks] = Parallel()([delayed(nested)(2, backend="callsheet")])
    assert len(tasks) == 1


def test_large_array_may_be_written_to_and_the_next_call_sees_none_of_that():
    def spoil(array):
        before = array.sum()
        array += 1
        return before

    assert Parallel(batch_size=1)([delayed(spoil)(np.ones(1_000_000))] * 9) == [1_000_000] * 9


@pytest.mark.heavy
def test_grid_search_over_two_hosts_gives_what_it_gives_alone():
    from sklearn.datasets import load_digits
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import GridSearchCV, cross_val_score

    def search():
        forest = RandomForestClassifier(10, random_state=0, n_jobs=2)
        return GridSearchCV(forest, {"max_depth": [2, 4, 8]}, cv=3)

    def scores():
        data = load_digits(return_X_y=True)
        found = search().fit(*data).cv_results_["mean_test_score"]
        return [*found, *cross_val_score(search(), *data, cv=2)]

    with parallel_config(backend="sequential"):
        expected = scores()
    with Executor(2, backend=Here("a", "b")) as hosts, parallel_config(backend="callsheet", executor=hosts):
        assert scores() == expected
        assert set(Parallel(batch_size=1)([delayed(lambda: context().host)()] * 50)) == {"a", "b"}


def test_writes_to_a_memmap_reach_the_application(tmp_path):
    def fill(holder, at):
        holder.view[at] = at + 1
        return type(holder.view)

    whole = np.memmap(tmp_path / "out", "f8", "w+", offset=24, shape=(4, 3))
    for view in (whole[:, 0], whole[::-1, 1], np.asarray(whole).T[2]):
        holder = types.SimpleNamespace(view=view)
        assert set(Parallel()(delayed(fill)(holder, at) for at in range(4))) == {type(view)}
    assert whole.tolist() == [[1, 4, 1], [2, 3, 2], [3, 2, 3], [4, 1, 4]]
    private = np.memmap(tmp_path / "out", "f8", "c", offset=24, shape=(2,))
    private[0] = 7
    assert Parallel()([delayed(list)(private)]) == [[7, 4]]
    with Executor(backend=Here("a")) as hosts, parallel_config(backend="callsheet", executor=hosts):
        with pytest.raises(TaskFailed, match='mode="r"'):
            Parallel()([delayed(len)(whole)])
        assert Parallel()([delayed(sum)(np.memmap(tmp_path / "out", "f8", "r"))]) == [30]


def test_inner_max_num_threads_is_honoured(pool):
    def blas_threads():
        return np.ones(1).sum() * threadpool_info()[0]["num_threads"]

    for threads in (1, min(2, len(os.sched_getaffinity(0)))):
        with parallel_config(backend="callsheet", executor=pool, inner_max_num_threads=threads):
            assert Parallel()([delayed(blas_threads)()]) == [threads]

"""Logging, warnings, flags and numeric modes come along, and one task's do not reach the next."""

import pytest


def test_logging_warnings_and_numeric_modes_come_along(project):
    source = """
        import decimal, logging, sys, numpy
        logging.basicConfig(level=logging.INFO, format="<%(name)s %(message)s>")
        logging.getLogger("quiet").setLevel(logging.ERROR)
        warnings.simplefilter("error", numpy.exceptions.ComplexWarning)
        warnings.filterwarnings("ignore", "harmless")
        decimal.getcontext().prec = 4
        numpy.seterr(divide="raise")
        sys.setrecursionlimit(5000)

        def raises(call):
            try:
                call()
            except Exception as error:
                return type(error).__name__

        def look():
            import numpy
            logging.info("root")
            logging.getLogger("loud").info("named")
            logging.getLogger("loud").debug("hidden")
            logging.getLogger("quiet").warning("hidden")
            warnings.warn("harmless")
            errors = raises(lambda: numpy.ones(1) / 0), raises(lambda: numpy.ones(1, complex).astype(float))
            return str(decimal.Decimal(1) / 3), errors, sys.getrecursionlimit()

        def meddle():
            decimal.getcontext().prec = 2
            numpy.seterr(all="ignore")
            warnings.resetwarnings()
            logging.getLogger("loud").setLevel(logging.DEBUG)
            logging.disable()

        async def main():
            expected = "0.3333", ("FloatingPointError", "ComplexWarning"), 5000
            async with Runtime(cores=1) as rt:
                assert not await rt.spawn(Task(lambda: "numpy" in sys.modules))
                for _ in range(2):
                    assert await (handle := rt.spawn(Task(look))) == expected
                    assert handle.stderr == "<root root>\\n<loud named>\\n", handle.stderr
                    await rt.spawn(Task(meddle))
                numpy.seterr(divide="ignore")
                decimal.setcontext(decimal.Context())
                assert await rt.spawn(Task(look)) == ("0." + "3" * 28, (None, "ComplexWarning"), 5000)
            with Executor(1, echo=False) as pool:
                assert pool.submit(look).result()[2] == 5000
    """
    assert project(source) == []
    assert project.logged == ""  # `transitions` and the runtime have nothing to say at INFO


def test_pandas_options_and_queries_work_and_a_mode_that_cannot_travel_is_named(project):
    source = """
        import threading, numpy, pandas
        LIMIT = 1
        pandas.set_option("display.precision", 2, "compute.use_bottleneck", False)
        numpy.set_printoptions(nanstr="-", formatter={"int": lambda n: f"#{n}"})

        def look():
            rows = pandas.DataFrame({"size": [1 / 3, 4 / 3]}).query("size > @LIMIT")
            arrays = numpy.arange(2), numpy.array([numpy.nan])
            return rows.to_string(), pandas.get_option("compute.use_bottleneck"), *map(str, arrays)

        async def main():
            async with Runtime(cores=1) as rt:
                for _ in range(2):
                    assert await rt.spawn(Task(look)) == look()
                    await rt.spawn(Task(lambda: pandas.set_option("display.precision", 9)))
                assert not warned
                numpy.set_printoptions(formatter={"int": lambda n, lock=threading.Lock(): ""})
                assert [await rt.spawn(Task(lambda: str(numpy.arange(2)))) for _ in "ab"] == ["[0 1]"] * 2
    """
    [warning] = project(source)
    assert all(word in warning for word in ("numpy.set_printoptions", "cannot be pickled", "initializer"))


@pytest.mark.heavy
def test_settings_of_scikit_learn_and_mpmath_come_along(project):
    source = """
        import mpmath, sklearn
        sklearn.set_config(transform_output="pandas")
        mpmath.iv.dps, mpmath.mp.pretty = 30, True

        def look(): return sklearn.get_config(), repr(mpmath.iv.mpf(1) / 3), repr(mpmath.mpf(1))

        async def main():
            async with Runtime(cores=1) as rt:
                for _ in range(2):
                    assert await rt.spawn(Task(look)) == look()
                    await rt.spawn(Task(lambda: sklearn.set_config(assume_finite=True)))
                sklearn.set_config(transform_output="default")
                assert await rt.spawn(Task(look)) == look()
    """
    assert project(source) == []


@pytest.mark.parametrize(
    "flags",
    [["-W", "error"], ["-X", "dev", "-X", "mine=1", "-X", "utf8", "-bb"], ["-I", "-B"], ["-OO", "-s"]],
    ids=" ".join,
)
def test_interpreters_flags_come_along(project, flags):
    source = """
        import ctypes, sys

        def look():
            return tuple(sys.flags), sys._xoptions, sys.warnoptions, sys.dont_write_bytecode

        async def main():
            async with Runtime(cores=1) as rt:
                for env in ({}, {"LC_TIME": "C"}):  # with which the worker is a new interpreter
                    handle = rt.spawn(Task(look, env=env))
                    print(await handle == look(), repr(handle.stderr))
                await (crash := rt.spawn(Task(lambda: ctypes.string_at(0), fresh=True))).wait()
                print("string_at" in crash.failure.traceback)
    """
    assert project(source, *flags) == []
    assert project.printed == ["True ''", "True ''", "True"]


def test_each_task_has_its_own_log_and_figure_and_what_an_import_set_up_lasts(project, tmp_path):
    setup = """
        import decimal, logging, warnings
        log = logging.getLogger("kept")
        log.addHandler(logging.FileHandler("kept.log"))
        log.propagate = False
        decimal.getcontext().prec = 5
        warnings.simplefilter("error", FutureWarning)
    """
    source = """
        import decimal, logging, os
        logging.basicConfig(level=logging.ERROR)

        def work(name):
            import matplotlib.pyplot as plt, setup
            logging.basicConfig(filename=f"{name}.log", level=logging.INFO, format="%(message)s")
            logging.getLogger("task").info(name)
            setup.log.error(name)
            width = plt.rcParams["lines.linewidth"]
            plt.rcParams["lines.linewidth"] = 9
            plt.plot([1, 2])
            return len(plt.gca().lines), width, decimal.getcontext().prec, warnings.filters[0][0], os.getpid()

        async def main():
            os.environ["MPLBACKEND"] = "agg"
            async with Runtime(cores=1) as rt:
                first, second = [await rt.spawn(Task(work, (name,))) for name in "ab"]
                assert first == second and first[:4] == (1, 1.5, 5, "error"), (first, second)
                import matplotlib
                matplotlib.rcParams["lines.linewidth"] = 4
                assert (await rt.spawn(Task(work, ("c",))))[1] == 4
    """
    assert project(source, setup=setup) == []
    assert [(tmp_path / f"{name}.log").read_text() for name in ("a", "b", "kept")] == [
        "a\n",
        "b\n",
        "a\nb\nc\n",
    ]


def test_worker_outlasts_the_monitor_thread_of_tqdm(project):
    source = """
        from tqdm import tqdm

        def start():
            global count
            count = 0

        def add():
            global count
            for _ in tqdm(range(1)):
                count += 1
            return count

        async def main():
            with Executor(1, initializer=start, echo=False) as pool:
                assert [pool.submit(add).result() for _ in range(3)] == [1, 2, 3]
            async with Runtime(cores=1, initializer=start) as rt:
                assert [await rt.spawn(Task(add)) for _ in range(3)] == [1, 2, 3]
    """
    assert project(source) == []


def test_initializers_modes_stay_and_its_failure_is_each_tasks(project):
    source = """
        import decimal, logging

        def set_up():
            decimal.getcontext().prec = 7
            logging.basicConfig(filename="worker.log", format="%(message)s")

        def look():
            logging.error("line")
            return decimal.getcontext().prec

        async def main():
            async with Runtime(cores=2, initializer=set_up) as rt:
                assert await rt.spawn(Task(look)) == 7
                decimal.getcontext().prec = 3
                assert await rt.spawn(Task(look)) == 7
                assert await rt.spawn(Task(look, ranks=2)) == [7, 7]
            assert open("worker.log").read() == "line\\n" * 4
            async with Runtime(initializer=lambda: {}["database"]) as rt:
                for handle in (await rt.settle([rt.spawn(Task(int)) for _ in range(3)])).failed:
                    print(handle.failure.kind, "KeyError: 'database'" in handle.failure.message)
    """
    assert project(source) == []
    assert project.printed == ["launch True"] * 3

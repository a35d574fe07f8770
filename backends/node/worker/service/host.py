"""A service in its worker: build the object, take calls until told to stop, and close it.

Calls arrive as a worker's ranks do, each with a ticket, and their starts and ends go through the journal. So
a call that was cancelled in time never starts, and after a crash it is known exactly which calls had begun.

**Threads.** Up to `concurrency` threads take turns to wait for the next call, and each runs the one that it
got. The first is the main thread, so with one call at a time there is no other. If the object has `async`
methods, the main thread runs their loop instead. With one call at a time its plain methods then run there
too, so that all of the object's code shares one thread, as a database connection may demand.
"""

import inspect
import os
import signal
import sys
import threading
import time
import traceback
from _thread import get_ident
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from callsheet._model.facts import Inspected, Ready, Requested
from callsheet._model.inside import JoinedWorld
from callsheet._model.service import method_name
from callsheet._model.serving import Method
from callsheet.backends.node.probe._callsheet_probe import Probe
from callsheet.backends.node.worker import arrivals, current, generators
from callsheet.backends.node.worker.coroutines import library_for, library_of, library_of_class
from callsheet.backends.node.worker.inside.uplink import Uplink
from callsheet.backends.node.worker.intake import Intake
from callsheet.backends.node.worker.outcome import Outcome, cannot_travel, is_plain_exit, raised, returned
from callsheet.backends.node.worker.script.script_setup import ScriptSetup
from callsheet.backends.node.worker.service.calls import INTERRUPT_SIGNAL, Call, CallInterrupted
from callsheet.backends.node.worker.service.intake import CallIntake
from callsheet.backends.node.worker.service.loops import Loop
from callsheet.backends.node.worker.service.output import CallOutput
from callsheet.backends.node.worker.service.script_globals import ScriptGlobals
from callsheet.backends.node.worker.service.threads import ThreadModes, start_thread
from callsheet.backends.wire import payloads
from callsheet.backends.wire.messages import SERVING, InterruptCall, RecallDirect, Setup, ShowCall, StartCall

_METHODS_KEPT = 1024
_NO_ARGUMENTS = ((), None)


class ServiceHost:
    def __init__(
        self, uplink: Uplink, intake: Intake, setup: Setup, script: ScriptSetup, probe: Probe
    ) -> None:
        assert setup.service is not None
        self._uplink = uplink
        self._reporter = uplink.reporter
        self._settings = uplink.settings
        self._intake = CallIntake(intake, uplink.reporter, uplink.lock, uplink.settings.batch_seconds)
        self._setup = setup
        self._state, self._modes = script.state, script.modes
        self._probe = probe
        self._concurrency = setup.service.concurrency
        self._reached = setup.service.variables
        self._may_join_world = (setup.size or 1) > 1
        self._output = CallOutput(uplink, setup.slot.rank, intake.unread)
        self._main_thread = get_ident()
        self._target: Any = None
        self._methods: dict[bytes, str] = {}  # by the pickle of a `Method`
        self._loop: Loop | None = None
        self._loop_is_main = False

        self._places: SimpleQueue[None] = SimpleQueue()
        """One for each call that may start."""
        self._turn = threading.Lock()
        """Held by the thread that waits for the next call. It guards the rest of these."""
        self._threads = 1
        self._busy_threads: set[int] = set()
        self._stopping = False

    def run(self, build: Callable[[], Any], factory: object) -> None:
        """Return once the object has been closed. An exception from building or closing it is raised."""
        self._script_globals = ScriptGlobals(factory, self._settings.module_compare_bytes)
        signal.signal(INTERRUPT_SIGNAL, self._on_interrupt_signal)
        self._uplink.handlers[InterruptCall] = self._interrupt
        self._uplink.handlers[ShowCall] = self._show
        self._uplink.handlers[RecallDirect] = self._intake.on_recall
        if self._concurrency > 1:
            self._output.route_by_call()
            self._modes.prepare_for_threads()
        try:
            self._live(build, factory)
        except BaseException:  # such as a signal's handler may raise, between calls or beside one
            if self._reporter.phase == SERVING:
                self._uplink.lock.acquire()  # for good, so that no other thread begins or ends a call
                self._intake.close()
            raise

    # The object's life

    def _live(self, build: Callable[[], Any], factory: object) -> None:
        default = self._setup.surroundings.async_library
        if inspect.iscoroutinefunction(factory):
            self._serve_beside_loop(library_of([factory], default), build)
        elif isinstance(factory, type) and (library := library_of_class(factory, default)):
            # Built on the loop, so that its constructor can start background tasks.
            self._serve_beside_loop(library, build)
        elif isinstance(built := build(), CoroutineType):
            self._serve_beside_loop(library_for(built, default), lambda: built)
        elif library := library_of_class(type(built), default):
            self._serve_beside_loop(library, lambda: built)
        else:
            self._serve(built)
            self._close()

    def _serve_beside_loop(self, library: str, build: Callable[[], Any]) -> None:
        self._modes.prepare_for_threads()
        loop = self._loop = Loop(library)
        self._loop_is_main = True
        over: Future[None] = Future()

        def serve_and_close(target: object) -> None:
            self._serve(target)
            self._on_loop(self._closing_method())

        def serve() -> None:
            try:
                target = self._on_loop(build)
                self._modes_of_loop.run(partial(serve_and_close, target))
                over.set_result(None)
            except BaseException as error:
                over.set_exception(error)
            finally:
                loop.stop()

        start_thread(serve)
        loop.run()
        over.result()

    def _serve(self, target: object) -> None:
        assert current.rank is not None
        if target is None:
            raise TypeError("A Service's function must return the object, and this one returned None.")
        self._target = target
        if self._output.has_unread():  # what building it wrote is not the first call's
            self._output.catch_up()
        with self._uplink.lock:
            _, _, _, launch_id = current.rank
            if self._may_join_world:
                self._tell_of_world()
            self._uplink.send(None, Ready(launch_id, self._setup.slot.rank))
            self._reporter.phase = SERVING
        for _ in range(self._concurrency):
            self._places.put(None)
        self._take_calls()
        with self._uplink.lock:
            self._intake.close()

    def _closing_method(self) -> Callable[[], Any]:
        names = ("aclose", "close") if self._loop_is_main else ("close", "aclose")
        methods = (getattr(self._target, name, None) for name in names)
        return next(filter(callable, methods), lambda: None)

    def _close(self) -> None:
        if isinstance(closing := self._closing_method()(), CoroutineType):
            self._ensure_loop(closing)
            self._on_loop(lambda: closing)

    def _on_loop(self, function: Callable[[], Any]) -> Any:
        """Call a plain or `async` function on the loop, and wait for it."""
        assert self._loop is not None
        outcome: Future[Any] = Future()

        async def work() -> None:
            try:
                value = function()
                if isinstance(value, CoroutineType):
                    self._probe.coroutine = value
                    value = await value
                self._modes_of_loop = ThreadModes()  # as building the object has left them
                outcome.set_result(value)
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                self._probe.coroutine = None

        self._loop.start(work)
        if (error := outcome.exception()) is not None:
            raise error  # from here, so that the traceback has no frame of `Future` in it
        return outcome.result()

    def _ensure_loop(self, first: Any) -> Loop:
        with self._uplink.lock:
            if self._loop is None:
                self._loop = Loop(library_for(first, self._setup.surroundings.async_library))
                start_thread(self._loop.run)
            return self._loop

    # Taking calls

    def _take_calls(self) -> None:
        is_alone, thread = self._concurrency == 1, get_ident()
        on_loop = is_alone and self._loop_is_main
        while True:
            self._places.get()
            with self._turn:
                if self._stopping or (start := self._next_start()) is None:
                    self._places.put(None)  # for the next thread that has to find this out
                    return
                call = self._begin(start)
                try:
                    function = self._load(start)
                except BaseException as error:
                    message = "Its function or arguments could not be unpickled in the service"
                    self._end(call, cannot_travel(self._settings, message, error), flush=True)
                    continue
                finally:
                    del start  # a large argument is not kept while waiting for the next call
                # Still in its turn, so that calls reach the loop in order.
                if on_loop or (not is_alone and self._loop_is_main and _is_async(function)):
                    assert self._loop is not None
                    self._loop.start(partial(self._run_on_loop, call, function))
                    del function
                    continue
                if not is_alone:
                    self._busy_threads.add(thread)
                    self._add_thread_if_needed()
            self._run(call, function, flush=not is_alone)
            del function
            self._busy_threads.discard(thread)

    def _add_thread_if_needed(self) -> None:
        if len(self._busy_threads) == self._threads < self._concurrency:
            self._threads += 1
            start_thread(self._take_calls)

    def _next_start(self) -> StartCall | None:
        while (message := self._intake.take()) is None:
            pass
        if type(message) is StartCall:
            return message
        self._stopping = True
        return None

    def _begin(self, start: StartCall) -> Call:
        call = Call(start)
        with self._uplink.lock:
            self._uplink.scopes[call.launch_id] = call
            self._intake.begin(call.launch_id)
        call.began = time.monotonic()
        return call

    def _load(self, start: StartCall) -> Callable[[], Any]:
        """Return the call, ready to be made. The method is looked up only then, since that may raise."""
        pickled, state, _, _ = start.work  # the fields of `FunctionPieces`
        if state:
            self._state.add(state, self._reached)
        name = self._methods.get(pickled)
        try:
            function: Any = payloads.loads(pickled) if name is None and pickled else None
            if start.inputs:
                payloads.inputs[:] = payloads.loads(start.inputs)
            loaded: Any = payloads.loads(start.arguments) if start.arguments else _NO_ARGUMENTS
        finally:
            if start.inputs:
                payloads.inputs.clear()
            # The service's modules are its own, and it may draw from the generators that it is given.
            arrivals.shared.clear()
            arrivals.generators.clear()
        if not pickled:
            function, loaded = loaded
        if type(function) is Method:
            name = function.__name__
            if isinstance(pickled, bytes) and pickled and len(self._methods) < _METHODS_KEPT:
                self._methods[pickled] = name
        elif name is None:
            name = method_name(function, type(self._target))
        args, kwargs = loaded
        if name is None:
            self._script_globals.share_with(function)
            return partial(function, self._target, *args, **(kwargs or {}))
        return partial(_call_method, self._target, name, args, kwargs)

    # Running a call

    def _run(self, call: Call, function: Callable[[], Any], flush: bool) -> None:
        token = current.call.set(call)
        try:
            value = self._run_plain_part(call, function)
            if type(value) is CoroutineType or type(value) is AsyncGeneratorType:
                self._ensure_loop(value).start(partial(self._run_on_loop, call, lambda: value))
                return
            outcome = self._returned(value)
        except BaseException as error:
            outcome = self._raised(error)
        finally:
            current.call.reset(token)
        self._end(call, outcome, flush)

    async def _run_on_loop(self, call: Call, function: Callable[[], Any]) -> None:
        current.call.set(call)  # in this coroutine's own context
        try:
            value = self._run_plain_part(call, function)
            if type(value) is CoroutineType:
                value = await self._run_async_part(call, value, value)
            if type(value) is AsyncGeneratorType:
                value = await self._run_async_part(call, generators.run_async(value, self._settings), value)
            outcome = self._returned(value)
        except BaseException as error:
            outcome = self._raised(error)
        self._end(call, outcome, flush=True)

    def _run_plain_part(self, call: Call, function: Callable[[], Any]) -> Any:
        lock = self._uplink.lock
        try:
            try:
                with lock:
                    if call.interrupted:
                        raise CallInterrupted
                    call.thread = get_ident()
                value = function()
                return generators.run(value, self._settings) if type(value) is GeneratorType else value
            finally:
                with lock:
                    call.thread = None
                _let_an_interruption_arrive()
        finally:
            call.thread = None  # again, since the one interruption may have cut the above short

    async def _run_async_part(self, call: Call, coroutine: Coroutine[Any, Any, Any], shown: object) -> Any:
        assert self._loop is not None

        def offer(cancel: Callable[[], None]) -> None:
            with self._uplink.lock:
                call.cancel = cancel
                if call.interrupted:
                    cancel()

        call.coroutine = shown
        if self._concurrency == 1:
            self._probe.coroutine = shown
        try:
            return await self._loop.cancellable(coroutine, offer)
        finally:
            self._probe.coroutine = None

    def _returned(self, value: object) -> Outcome:
        self._leave_if_forked(0)
        return returned(self._settings, value, time.monotonic())

    def _raised(self, error: BaseException) -> Outcome:
        # `sys.exit(0)` gives a call no value: it may be the service's handler for SIGTERM that cut it short.
        if is_plain_exit(error):
            self._leave_if_forked(0)
        outcome = raised(self._settings, error)
        if self._uplink.pid != os.getpid() and not isinstance(error, SystemExit):
            traceback.print_exception(error)  # nobody else will hear of it
        self._leave_if_forked(outcome.exit_code or 1)
        return outcome

    def _leave_if_forked(self, code: int) -> None:
        """The call forked, and this is the child, which must not go on to take calls."""
        if self._uplink.pid != os.getpid():
            os._exit(code)

    def _end(self, call: Call, outcome: Outcome, flush: bool) -> None:
        if self._concurrency == 1 and self._output.has_unread():
            self._output.catch_up()
        with self._uplink.lock:
            if self._may_join_world:
                self._tell_of_world()
            self._uplink.close(call)
            self._intake.end(call.launch_id, outcome.ended - call.began, outcome, flush)
        self._places.put(None)

    def _tell_of_world(self) -> None:
        assert current.rank is not None
        if getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)():
            _, _, _, launch_id = current.rank
            self._uplink.send(None, Requested(launch_id, self._setup.slot.rank, JoinedWorld()))
            self._may_join_world = False

    # From the agent, in the line's thread

    def _interrupt(self, message: InterruptCall) -> None:
        with self._uplink.lock:
            if isinstance(call := self._uplink.scopes.get(message.launch_id), Call):
                call.interrupt(self._main_thread)

    def _show(self, message: ShowCall) -> None:
        call = self._uplink.scopes.get(message.launch_id)
        stack = call.stack() if isinstance(call, Call) else ""
        self._uplink.send(None, Inspected(message.launch_id, self._setup.slot.rank, stack))

    def _on_interrupt_signal(self, *_: object) -> None:
        for scope in list(self._uplink.scopes.values()):
            if isinstance(scope, Call):
                scope.raise_if_interrupted_here()


def _call_method(target: object, name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    if not callable(method := getattr(target, name)):
        raise TypeError(f"`{name}` is no method. To read it, write call(lambda self: self.{name}).")
    return method(*args, **kwargs) if kwargs else method(*args)


def _is_async(call: Any) -> bool:
    """Whether a call that `_load` made only makes a coroutine or an async generator."""
    function = call.func
    if function is _call_method:
        target, name, _, _ = call.args
        function = getattr(type(target), name, None)
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _let_an_interruption_arrive() -> None:
    """Python raises an exception that another thread has asked for when it next enters a function."""

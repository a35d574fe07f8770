"""Calling a task's function in a worker: load it, call it, and pickle what came of it.

Each of the three steps runs the user's code and can fail. They are caught apart, so that the failure says
which one it was, and none of them takes the worker down.
"""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any

from callsheet._model.failures import FailureKind
from callsheet._model.packing import pack, text_of
from callsheet._model.requests import ModuleText
from callsheet._model.settings import Settings
from callsheet._pickling import classes
from callsheet._pickling.guards import Guard, guard_of
from callsheet._pickling.notices import deliver
from callsheet._pickling.picklers import (
    Call,
)
from callsheet.backends.node.probe._callsheet_probe import Probe
from callsheet.backends.node.worker import arrivals, current
from callsheet.backends.node.worker.cleanup import Cleanup
from callsheet.backends.node.worker.coroutines import library_for
from callsheet.backends.node.worker.descriptors import WorkerDescriptors
from callsheet.backends.node.worker.initializer import Initializer, InitializerFailed
from callsheet.backends.node.worker.inside.uplink import Uplink
from callsheet.backends.node.worker.intake import Intake
from callsheet.backends.node.worker.outcome import (
    CannotStart,
    Outcome,
    cannot_enter,
    cannot_travel,
    failed,
    is_plain_exit,
    raised,
    returned,
)
from callsheet.backends.node.worker.script.randomness import Draws
from callsheet.backends.node.worker.script.script_setup import ScriptSetup
from callsheet.backends.node.worker.setup import ResolvedSetup
from callsheet.backends.wire import payloads
from callsheet.backends.wire.messages import CLAIMED, STARTED, FunctionPieces, StartRank

if TYPE_CHECKING:
    from callsheet.backends.node.worker.files.rank import RankFiles

_FUNCTIONS_KEPT = 64  # more than a program uses by turns; a stream of closures must not pile up
_NO_ARGUMENTS = ((), None)
_UNFINISHED = frozenset({CoroutineType, GeneratorType, AsyncGeneratorType})


class FunctionRunner:
    def __init__(
        self,
        descriptors: WorkerDescriptors,
        resolved: ResolvedSetup,
        settings: Settings,
        enter_phase: Callable[[int], None],
    ) -> None:
        self._settings = settings
        self._enter_phase = enter_phase
        self._forked = False
        os.register_at_fork(after_in_child=partial(setattr, self, "_forked", True))
        self._functions: dict[bytes, tuple[Callable[..., Any], Guard]] = {}
        self._probe = Probe(
            descriptors.questions, descriptors.answers, descriptors.faults, self._describe_handled
        )
        self._cleanup = Cleanup(descriptors, resolved)
        self.restore_thoroughly = self._cleanup.restore_thoroughly
        self._is_fresh = resolved.setup.fresh
        self._mpi = resolved.setup.mpi  # an MPI rank has its worker to itself
        self._script_setup = ScriptSetup(resolved)
        self._initializer = Initializer(self._script_setup)
        self._is_service = resolved.setup.service is not None  # which has its worker to itself too
        self._scopes: Mapping[int, object] = {}
        if "DRAGON_MY_PUID" in dict(resolved.setup.rendezvous):
            from callsheet.backends.system import dragon_lock  # most functions are no Dragon processes

            dragon_lock.make_lock()

    def connect(self, uplink: Uplink, intake: Intake) -> None:
        """Take what only a worker under an agent has."""
        self._uplink, self._intake, self._scopes = uplink, intake, uplink.scopes

    def add_texts(self, texts: Iterable[ModuleText]) -> None:
        self._script_setup.imports.add(texts)

    def suits(self, start: StartRank) -> bool:
        """Whether the rank would find here the code and the settings that it was spawned with."""
        state = FunctionPieces._make(start.work).state
        return not self._script_setup.imports.outdated and self._script_setup.state.suits(state)

    def is_small(self, start: StartRank) -> bool:
        """Whether the function may be kept after its call, to compare the next one with."""
        return isinstance(FunctionPieces._make(start.work).function, bytes)

    def restore(self) -> bool:
        """Return whether the worker is fit for another rank."""
        if self._is_fresh:
            return False
        try:
            self._script_setup.restore()  # first, since closing the task's log may write to it
        except Exception as error:
            print(f"callsheet: the task's settings could not be undone: {error!r}", file=sys.stderr)
            return False
        return self._cleanup.restore()

    def run(self, start: StartRank, resolved: ResolvedSetup, files: "RankFiles | None" = None) -> Outcome:
        if files is None and start.files is not None:
            return self._run_with_files(start, resolved)
        try:
            os.chdir(resolved.cwd)
        except OSError as error:
            self._enter_phase(CLAIMED)
            return failed(self._settings, FailureKind.LAUNCH, cannot_enter(resolved.cwd, error))
        self._enter_phase(STARTED)
        current.rank = (resolved.setup, start.task_id, start.number, start.launch_id)
        outcome = self._call(start, resolved, files)
        if self._forked:
            os._exit(outcome.exit_code or 0)  # the task forked, and this is the child returning or exiting
        if self._scopes:
            self._uplink.close_all()
        return outcome

    def _run_with_files(self, start: StartRank, resolved: ResolvedSetup) -> Outcome:
        from callsheet.backends.node.worker.files.rank import RankFiles  # most functions have none

        assert start.files is not None
        self._enter_phase(CLAIMED)
        try:
            with RankFiles(start.files, resolved.setup, self._settings, self._probe.beat) as files:
                return self.run(start, resolved, files)
        except CannotStart as error:
            return failed(self._settings, error.kind, str(error))

    def _call(self, start: StartRank, resolved: ResolvedSetup, files: "RankFiles | None") -> Outcome:
        function, state, initializer, notices = start.work  # the fields of `FunctionPieces`
        arguments, inputs = start.arguments, start.inputs
        script_setup = self._script_setup
        part = "function"  # which is being loaded
        draws = None
        imports, module_state = script_setup.imports, script_setup.state
        imports.loading = True
        try:
            if classes.filled:
                classes.filled.clear()
            if (modes := resolved.setup.surroundings.modes) != script_setup.modes.pickled:
                script_setup.follow_modes(modes)
            if initializer is not None:
                self._initializer.prepare(*initializer)
                classes.filled.clear()
            if files is not None:  # only now, or the files would count as the initializer's, and stay
                for number, fd in files.streams.items():
                    os.dup2(fd, number)  # `Cleanup` puts the pipes back
            if module_state.has_work or state != module_state.pickled:
                module_state.apply(state)
            fn = self._load_function(function) if function else None
            part = "arguments"
            if inputs:
                self._load_inputs(inputs)
            loaded: Any = payloads.loads(arguments) if arguments else _NO_ARGUMENTS
            if fn is None:  # it shares objects with its arguments, and so came with them
                fn, loaded = loaded
            args, kwargs = loaded
            if (
                module_state.has_work
                or arrivals.shared
                or arrivals.generators
                or self._initializer.generators
            ):
                draws = self._take_arrivals()
        except InitializerFailed as error:
            return failed(
                self._settings,
                FailureKind.LAUNCH,
                "The initializer failed",
                text_of(error.with_traceback(None)),
            )
        except BaseException as error:
            arrivals.shared.clear()
            arrivals.generators.clear()
            return cannot_travel(self._settings, f"Its {part} could not be unpickled in the worker", error)
        finally:
            imports.loading = False
            if inputs:
                payloads.inputs.clear()
        try:
            if self._is_service:
                value = self._serve(fn, args, kwargs or {}, resolved)
            else:
                value = fn(*args, **kwargs) if kwargs else fn(*args)
            if type(value) in _UNFINISHED:
                value = self._finish(value, resolved.setup.surroundings.async_library)
        except BaseException as error:
            if self._forked and not isinstance(error, SystemExit):
                traceback.print_exc()  # nobody else will hear of it
            if self._is_service or not is_plain_exit(error):
                return raised(self._settings, error)
            value = None
        ended = time.monotonic()
        if self._mpi:
            _finalize_mpi()
        kind = type(value)
        if files is not None:
            value = files.with_report(value)
        if draws is not None or module_state.notes:
            try:
                notes = self._take_notes(start, draws)
            except Exception as error:
                return cannot_travel(self._settings, "Its random generators could not be pickled", error)
            if notes:  # they travel inside the value's pickle, and are given as the application loads it
                value = Call(deliver, value, notices, notes)
        return returned(self._settings, value, ended, kind)

    def _serve(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], resolved: ResolvedSetup) -> Any:
        from callsheet.backends.node.worker.service.host import ServiceHost  # most functions are no service

        host = ServiceHost(self._uplink, self._intake, resolved.setup, self._script_setup, self._probe)
        host.run(partial(fn, *args, **kwargs), fn)

    def _finish(self, value: Any, library: str) -> Any:
        """Run a coroutine or a generator to its end."""
        if type(value) is CoroutineType:
            value = self._await(value, value, library)
        if type(value) is not GeneratorType and type(value) is not AsyncGeneratorType:
            return value
        from callsheet.backends.node.worker import generators  # most functions are none

        if type(value) is GeneratorType:
            return generators.run(value, self._settings)
        return self._await(generators.run_async(value, self._settings), value, library)

    def _take_notes(self, start: StartRank, draws: Draws | None) -> list[Any]:
        """Return what the application should be warned of, since a plain call would have differed."""
        module_state = self._script_setup.state
        notes = [*module_state.notes, *(draws.notes(start.task_id) if draws else ())]
        module_state.notes.clear()
        return notes

    def _load_function(self, payload: payloads.Payload) -> Any:
        """Use the last copy again only if no task can have changed it."""
        if not isinstance(payload, bytes):
            return payloads.loads(payload)
        if kept := self._functions.get(payload):
            fn, kept_guard = kept
            if kept_guard.holds():
                return fn
        fn = pickle.loads(payload)
        is_alone = not (arrivals.shared or arrivals.generators)
        if (
            is_alone
            and len(payload) <= self._settings.send_ahead_bytes
            and (guard := guard_of(fn)) is not None
        ):
            if len(self._functions) >= _FUNCTIONS_KEPT:
                self._functions.clear()
            self._functions[payload] = fn, guard
        return fn

    def _load_inputs(self, inputs: payloads.Payload) -> None:
        # They were pickled after `spawn`, so the arguments have the last word on a class that both bring.
        brought = set(classes.filled)
        payloads.inputs[:] = payloads.loads(inputs)
        classes.filled.intersection_update(brought)

    def _take_arrivals(self) -> Draws | None:
        module_state = self._script_setup.state
        if arrivals.shared:
            module_state.share(arrivals.shared)
        watched = [*arrivals.generators, *self._initializer.generators, *module_state.generators()]
        arrivals.shared.clear()
        arrivals.generators.clear()
        # One generator may be known by several names.
        unique = {}
        for each in reversed(watched):
            *_, generator = each
            unique[id(generator)] = each
        return Draws(list(unique.values())) if unique else None

    def _await(self, coroutine: Coroutine[Any, Any, Any], users: Any, library: str) -> Any:
        """Run a coroutine under the library that the user's own code names, or else the application's."""
        runner = __import__(library_for(users, library))

        async def main() -> tuple[Any, BaseException | None]:
            # Carried out by hand, since a loop takes some exceptions for its own cancellation or exit.
            try:
                return await coroutine, None
            except BaseException as error:
                return None, error

        self._probe.coroutine = users
        try:
            value, error = runner.run(main if runner.__name__ == "trio" else main())
        finally:
            self._probe.coroutine = None
        if error is not None:
            raise error
        return value

    def _describe_handled(self, error: BaseException) -> bytes:
        packed = pickle.dumps(pack(error))
        return packed if len(packed) <= self._settings.inline_bytes else pickle.dumps(text_of(error))


def _finalize_mpi() -> None:
    """Do what mpi4py leaves to the interpreter's exit. It waits for every rank, so a failed one skips it."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()

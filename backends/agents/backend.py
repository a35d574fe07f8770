"""The part of a backend that speaks to node agents, however it reaches them."""

import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from callsheet._model.facts import Exited, LaunchFailed, Usage
from callsheet._model.features import FEATURES
from callsheet._model.requests import Abandon, Inspect, Launch, PackedFunction, Ping, Signal, Withdraw
from callsheet._model.resources import Slot
from callsheet.backends.agents.rendezvous import Rendezvous, Sponsor
from callsheet.backends.base import Backend
from callsheet.backends.system.threads import in_thread
from callsheet.backends.wire import payloads, results
from callsheet.backends.wire.messages import InspectRank, ModuleTexts, PortReserved, Setup, SignalRank

_SETUPS_KEPT = 4096


class AgentBackend(Backend):
    """A subclass carries messages with `_send`, and passes what its agents say to `_hear`."""

    features = frozenset(FEATURES) - {"dragon"}
    blocking = False

    def _attach(self, *args: Any) -> None:
        super()._attach(*args)
        self._setups: dict[Setup, bytes] = {}
        self._last_setup: tuple[object, object, bytes] = (None, None, b"")
        self._meetings: dict[int, Rendezvous] = {}
        self._texts_sent: dict[tuple[str, int], int] = {}
        """How many modules of each edition each host's agent has."""

    def _send(self, host: str, message: object, size: int = 0) -> None:
        raise NotImplementedError

    def _address(self, lead: str, hosts: set[str]) -> str:
        """Return the address at which ranks on `hosts` reach the host `lead`."""
        return "127.0.0.1" if hosts == {lead} else lead

    def _sponsor(self, launch: Launch) -> Sponsor | None:
        """Return what gives the ranks their identity with another launcher, if they need one."""
        return None

    def on_launch(self, launch: Launch) -> None:
        if launch.core_queue is not None or (
            (sponsor := self._sponsor(launch)) is None and launch.size is None
        ):
            self._run(launch, launch.slots[0])
        else:
            meeting = self._meetings[launch.attempt] = Rendezvous(self, launch, sponsor)
            meeting.open()

    def on_signal(self, signal: Signal) -> None:
        launch = signal.launch
        if (meeting := self._meetings.get(launch.attempt)) and not meeting.launched:
            if signal.stopping:
                meeting.call_off()
            return
        for slot in launch.slots:
            self._send(
                slot.host,
                SignalRank(launch.attempt, _core_queue(launch, slot), signal.number, signal.stopping),
            )

    def on_inspect(self, inspect: Inspect) -> None:
        launch = inspect.launch
        for slot in launch.slots:
            self._send(slot.host, InspectRank(launch.attempt, _core_queue(launch, slot), slot.rank))

    def on_withdraw(self, withdraw: Withdraw) -> None:
        self._send(withdraw.host, withdraw)

    def on_ping(self, ping: Ping) -> None:
        self._send(ping.host, ping)

    def on_abandon(self, abandon: Abandon) -> None:
        for meeting in list(self._meetings.values()):
            meeting.lose_host(abandon.host)
        self._texts_sent = {key: count for key, count in self._texts_sent.items() if key[0] != abandon.host}
        self._last_setup = (None, None, b"")

    def _run(self, launch: Launch, slot: Slot, rendezvous: Mapping[str, str] | None = None) -> None:
        attempt, (task, _, plan, arguments, number, inputs), _, core_queue = launch
        last_plan, last_slot, setup = self._last_setup
        if plan is not last_plan or slot is not last_slot or rendezvous is not None:
            setup = self._setup(launch, slot, rendezvous)
        function: Any = plan.function
        run = (
            attempt,
            core_queue or _core_queue(launch, slot),
            setup,
            plan.program if function is None else function.pieces,
            arguments,
            inputs,
            task,
            number,
        )
        size = len(arguments) + len(inputs) + (_program_size(launch) if function is None else function.size)
        self._send(slot.host, run, size)

    def _setup(self, launch: Launch, slot: Slot, rendezvous: Mapping[str, str] | None) -> bytes:
        options, _, surroundings, function, _, measure = plan = launch.job.plan
        if isinstance(function, PackedFunction):
            self._send_texts(slot.host, function)
        setup = Setup(
            surroundings,
            slot,
            launch.size,
            is_program=function is None,
            fresh=function is not None and (options.fresh or rendezvous is not None),
            mpi=options.mpi,
            measure=measure,
            stall_timeout=options.stall_timeout,
            rendezvous=tuple((rendezvous or {}).items()),
            edition=function.edition if isinstance(function, PackedFunction) else 0,
        )
        if rendezvous is not None:
            return pickle.dumps(setup)
        if (pickled := self._setups.get(setup)) is None:
            if len(self._setups) >= _SETUPS_KEPT:
                self._setups.clear()
            pickled = self._setups[setup] = pickle.dumps(setup)
        if function is not None and len(function) <= self.settings.send_ahead_bytes:
            self._last_setup = (plan, slot, pickled)
        return pickled

    def _send_texts(self, host: str, parcel: PackedFunction) -> None:
        sent = self._texts_sent.get((host, parcel.edition), 0)
        if texts := tuple(parcel.texts[sent:]):
            self._texts_sent[host, parcel.edition] = sent + len(texts)
            size = sum(len(each.text or b"") + len(each.contents or b"") for each in texts)
            self._send(host, ModuleTexts(parcel.edition, texts), size)

    def _hear(self, messages: Sequence[Any]) -> None:
        monitor = self._monitor
        for message in messages:
            kind = type(message)
            if kind is tuple:
                attempt, seconds, payload, usage = message
                usage = usage and Usage(*usage)
                if type(payload) is bytes:
                    monitor.tell(results.returned(attempt, seconds, payload, usage))
                else:
                    self._unpack(Exited(attempt, 0, 0, payload, seconds, stopped=False, usage=usage))
            elif kind is Exited:
                self._unpack(message)
            elif kind is PortReserved:
                if meeting := self._meetings.get(message.attempt):
                    meeting.set_port(message.port)
            else:
                self._route(message)

    def _unpack(self, exited: Exited) -> None:
        if isinstance(exited.value, payloads.Blob):  # large enough to stall the loop
            loading = in_thread("loading", lambda: results.opened(exited))
            loading.add_done_callback(lambda done: self._reactor.call(lambda: self._route(done.result())))
        else:
            self._route(results.opened(exited))

    def _route(self, fact: Any) -> None:
        if isinstance(fact, Exited | LaunchFailed) and fact.attempt in self._meetings:
            self._meetings[fact.attempt].note_end(fact)
        else:
            self._deliver(fact)


def _core_queue(launch: Launch, slot: Slot) -> Hashable:
    return launch.core_queue or (launch.attempt, slot.rank)


def _program_size(launch: Launch) -> int:
    return len(launch.program.stdin or b"") if launch.program else 0

"""What really happens to each rank, which the actors only hear about. The rules compare the two.

Each kind of cluster carries out requests in its own way. What a rank's own code does is the same in all.
"""

import pickle
from collections.abc import Iterator
from signal import SIGKILL, SIGSEGV
from typing import Any

from callsheet._model import facts, inside
from callsheet._model.failures import FailureKind
from callsheet._model.files import After, Before, Comparison, WithFiles
from callsheet._model.packing import PackedError
from callsheet._model.requests import Launch
from callsheet.actors.actor import Actor
from callsheet.backends.node.worker.files.looking import look_after
from callsheet.testing._simulator.clusters import contract
from callsheet.testing._simulator.clusters.ranks import Act, Elapsed, HostAct, Rank, label
from callsheet.testing._simulator.clusters.scripts import ITEM_BYTES, Script, item
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step

BRIEF, A_WHILE, LONG = 1e-4, 0.04, 1.0
"""How many seconds a rank says that it has run."""
NO_HOST_COMES = "No simulated host will come for it"
OUT_OF_MEMORY = "Out of memory: simulated"
MISSING_OUTPUT = "A simulated output is missing"
RAISED = facts.Problem(FailureKind.RAISED, "", PackedError.of_text("ValueError", "simulated", "ValueError"))
BAD_ITEM = RAISED._replace(kind=FailureKind.SERIALIZATION, message="Its item could not be unpickled")


class Cluster(Actor):
    answers_at_once = False
    """Whether its ranks give their stacks as soon as they are asked."""
    has_files = False
    """Whether a program's output goes to the files that its task names."""

    def __init__(self, stage: SimulatedStage, scenario: Scenario) -> None:
        self._join(stage)
        self._scenario = scenario
        self.hosts = {host.name: host for host in stage.hosts}
        self.ranks: dict[tuple[int, int], Rank] = {}
        self.in_start_order: list[tuple[int, int]] = []
        self.health = dict.fromkeys(self.hosts, "up")
        self.leaving: set[str] = set()
        self.were_taken: set[str] = set()
        self.stopped: set[object] = set()
        self.overdue: set[int] = set()
        self.amiss: set[str] = set()
        """The tasks of whose files a look has found that they are not as they should be."""
        self.troubled = self.hurried = self.is_short = self.has_brief_hosts = False

    def calm_steps(self) -> list[Step]:
        """Return what can happen next if nothing goes wrong."""
        raise NotImplementedError

    def brief_waits(self) -> list[Step]:
        """Return what happens once all else has settled, but before any timer of the runtime's."""
        return []

    def slow_steps(self) -> list[Step]:
        """Return what happens only when all else has settled."""
        running = (rank for rank in self.ranks.values() if rank.alive and self.health[rank.slot.host] == "up")
        return [act(verb, rank) for rank in running for verb in rank.next_verbs()]

    def faults(self) -> Iterator[Step]:
        raise NotImplementedError

    def stop(self) -> None:
        """The runtime closes, with nothing left to run."""

    def close(self) -> None:
        """Give back what the run has used, at whatever point it stands."""

    def of(self, launch: Launch) -> list[Rank]:
        return [rank for slot in launch.slots if (rank := self.ranks.get((launch.attempt, slot.rank)))]

    def tenants(self, host: str) -> list[Rank]:
        """Return the ranks that hold part of a host. The first of a core queue stands for all of it."""
        held: dict[object, Rank] = {}
        for key, rank in self.ranks.items():
            if rank.slot.host == host and (rank.waiting or rank.alive or rank.remains) and rank.home is None:
                held.setdefault(rank.launch.core_queue or key, rank)
        return list(held.values())

    def on_elapsed(self, elapsed: Elapsed) -> None:
        if elapsed.attempt is None:
            self.troubled = self.hurried = True
        else:
            self.overdue.add(elapsed.attempt)

    # Noting what happens

    def _note_launch(self, launch: Launch) -> None:
        if stop_key(launch) in self.stopped:
            raise Broken("Nothing starts once it has been stopped", f"{label(launch)} is launched too late")
        for earlier in self.ranks.values() if self.were_taken else ():
            if label(earlier.launch) == label(launch) and earlier.home is None:
                contract.check_relaunch(earlier)
                earlier.withdrawn = True
        part = self._scenario._part(launch.job.name) if launch.job.id > 0 else None
        for slot in launch.slots:
            up = self.health[slot.host] == "up"
            rank = self.ranks[launch.attempt, slot.rank] = Rank(launch, slot, waiting=up, troubled=not up)
            if part and (part.children or part.items):
                rank.script = Script(0 if slot.rank else len(part.children), part.items)
            if launch.service is None:
                contract.check_booking(self.hosts[slot.host], self.tenants(slot.host), self.ranks.values())
            else:
                rank.home = self.ranks[launch.service, slot.rank]
        if any(need.resources for need in launch.job.plan.demand):
            # A process on an abandoned host is never known to be dead, so a wait for that might not end.
            tenants = (rank for host in self.health for rank in self.tenants(host) if not rank.was_abandoned)
            contract.check_resources(launch, self._stage.resources, tenants)

    def _note_start(self, rank: Rank) -> None:
        contract.check_start(rank, [self.ranks[key] for key in self.in_start_order])
        rank.waiting, rank.alive, rank.started = False, True, True
        self.in_start_order.append((rank.launch.attempt, rank.slot.rank))

    def _wipe(self, host: str, state: str) -> None:
        self.health[host], self.troubled = state, True
        for rank in self.ranks.values():
            if rank.slot.host == host and rank.end is None and not rank.withdrawn:
                rank.troubled = True
                rank.was_abandoned |= state == "abandoned"
                if state not in ("silent", "abandoned"):  # out of reach is not dead
                    rank.waiting = rank.alive = False
                    rank.calls.clear()

    # What a rank's own code does

    def _mishaps_of_code(self, rank: Rank) -> Iterator[tuple[str, str]]:
        """Yield the verbs, each with its fault, of a rank that is running."""
        plan, is_call = rank.launch.job.plan, rank.home is not None  # which has no process of its own
        yield "writes", "output"
        if "stderr" not in rank.error_lines:
            yield "complains", "output"
        if plan.program is not None and plan.service is None and "stdout" not in rank.error_lines:
            yield "complains on stdout", "output"
        ends_with_service = is_call and rank.signal == SIGKILL  # as `ServiceCalls` has it
        if not ends_with_service and (plan.program is not None or rank.dismissed or not rank.ready):
            yield "raises", "raise"
        if not is_call:
            yield "segfaults", "crash"
        if not rank.traits:
            yield from (("turns slow", "slow"), ("turns deaf", "ignored_sigterm"))
            if not (is_call or rank.is_out_of_memory):
                yield "turns unkillable", "unconfirmed_kill"
        if (rank.is_own_job or plan.options.outputs) and not rank.found_file_amiss:
            yield "finds a file amiss", "raise"
        if (script := rank.script) is not None and script.pending:
            if script.awaited:
                yield "gives up waiting", "timeout"
            else:
                yield from (("cancels a child", "cancel"), ("returns early", "cancel"))
        if script is not None and rank.next_verbs() == ("yields",):
            yield "yields nonsense", "raise"

    def _run_code(self, rank: Rank, verb: str) -> None:
        match verb:
            case "writes":
                self._write(rank, f"{rank}\n")
            case "complains" | "complains on stdout":
                stream: facts.StreamName = "stdout" if "stdout" in verb else "stderr"
                line = rank.error_lines[stream] = f"{rank} is unwell, says its {stream}"
                # The error need not be the last line.
                self._write(rank, f"Error: {line}\nclosing\n", stream)
            case "returns":
                self._exit(rank, 0)
            case "raises":
                self._exit(rank, 1, None if rank.launch.program else RAISED)
            case "segfaults":
                self._exit(rank, -SIGSEGV)
            case "turns slow" | "turns deaf":
                rank.traits.add(verb.split()[1])
            case "turns unkillable":
                rank.traits |= {"deaf", "unkillable"}
                rank.troubled = self.troubled = True
            case "finds a file amiss":
                rank.found_file_amiss = True
            case "returns early":  # without waiting for its children; a service then stays up beside them
                assert rank.script is not None
                rank.script.children = rank.script.spawned
                rank.script.pending.clear()
            case _:
                self._follow_script(rank, verb)

    def _write(self, rank: Rank, text: str, stream: facts.StreamName = "stdout") -> None:
        if rank.launch.program is not None and getattr(rank.launch.job.options, stream) and self.has_files:
            rank.in_files[stream] = rank.in_files.get(stream, "") + text
            return
        if rank.alive and stream == "stdout":
            rank.written += text
        elif rank.alive:
            rank.complained += text
        self._put_out(rank, stream, text.encode())

    def _follow_script(self, rank: Rank, verb: str) -> None:
        script, attempt, number = rank.script, rank.launch.attempt, rank.slot.rank
        assert script is not None
        rank.announced = True
        if verb.startswith("yields"):
            script.note_item()
            fact = facts.Yielded(attempt, number, item(script.yielded, rank), ITEM_BYTES, script.is_held_back)
            script.yielded_nonsense |= verb == "yields nonsense"
            self._speak(rank, fact if verb == "yields" else fact._replace(item=None, problem=BAD_ITEM))
        else:
            for request in script.requests(verb):
                self._speak(rank, facts.Requested(attempt, number, request))
        if script.awaited or script.is_held_back:  # then the cores of all its ranks may be lent
            for each in self.of(rank.launch):
                each.has_lent = (each.home or each).has_lent = True

    def _value_of(self, rank: Rank) -> object:
        """Return what a rank that ends well hands over."""
        job = rank.launch.job
        if rank.is_own_job:
            return self._look_at_files(rank)
        value: object = None if job.plan.program is not None else rank.value
        if rank.script is not None and rank.script.items:
            value = inside.Gathered(rank.script.yielded)
        if job.files is None:
            return value
        # As in a worker: with several ranks, or much to hash, the look afterwards is a job of its own.
        is_prompt = rank.launch.size is None and not rank.traits
        if is_prompt and rank.found_file_amiss:
            self.amiss.add(job.files.base[1:])
        after = After(missing=MISSING_OUTPUT * rank.found_file_amiss)
        return WithFiles(value, (after if is_prompt else Before((), {}, {}),))

    def _look_at_files(self, rank: Rank) -> object:
        job: Any = rank.launch.job
        args, _ = pickle.loads(job.arguments)
        if pickle.loads(job.plan.function.pieces[0]) is look_after:
            files, reports = args
            part = self._scenario._parts[files.base[1:]]
            contract.check_reports(part.job, reports)
            is_amiss = rank.found_file_amiss and bool(part.job.options.outputs)
            self.amiss.update([part.job.name] * is_amiss)
            return After(missing=MISSING_OUTPUT * is_amiss)
        (questions,) = args
        self.amiss.update(each.files.base[1:] for each in questions if rank.found_file_amiss)
        return [Comparison(("a file",) * rank.found_file_amiss)] * len(questions)

    def _put_out(self, rank: Rank, stream: facts.StreamName, data: bytes) -> None:
        raise NotImplementedError

    def _speak(self, rank: Rank, fact: Any) -> None:
        """Pass on what a rank says to the application."""
        raise NotImplementedError

    def _exit(self, rank: Rank, code: int, problem: facts.Problem | None = None) -> None:
        raise NotImplementedError


def stop_key(launch: Launch) -> object:
    """A call that one rank never got is stopped on the others, and may rightly be sent again."""
    return label(launch) if launch.service is None else launch.attempt


def act(verb: str, rank: Rank, fault: str | None = None) -> Step:
    return Step("os", "backend", Act, Act(verb, rank.launch.attempt, rank.slot.rank), fault)


def host_act(verb: str, host: str, fault: str | None = None) -> Step:
    return Step("os", "backend", HostAct, HostAct(verb, host), fault)

"""What is said of a service that has ended, beyond what is said of any task."""

from callsheet._model.failures import FailureKind
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.ranks import Rank
from callsheet.testing._simulator.stage import Broken

_ORDINARY_ENDS = (0, -15)


def check_server(task: TaskActor, ranks: list[Rank], app: Application) -> None:
    """`ranks` are those of its last attempt."""
    if not ranks or ranks[0].launch.program is None or any(rank.troubled for rank in ranks):
        return
    if task.state is State.DONE:
        codes = [rank.exit_code for rank in ranks if rank.started and rank.exit_code not in _ORDINARY_ENDS]
        warning = next(
            (each for each in app.warnings.values() if f'"{task.name}" ' in each and "asked to stop" in each),
            None,
        )
        told = [f"code {code}" if code and code > 0 else f"signal {-(code or 0)}" for code in codes[:1]]
        if (warning is None) == bool(codes) or not all(f" {each} " in (warning or "") for each in told):
            raise Broken(
                "A server that does not stop cleanly is warned of",
                f"{task.name} ended with {codes}: {warning}",
            )
    elif (failure := task.failure) is not None:
        message, is_ready = failure.message, all(rank.ready for rank in ranks)
        is_early = "before it was ready" in message
        rank = ranks[failure.rank or 0]
        is_quoted = all(line in message for line in (rank.written + rank.complained).splitlines()[-1:])
        has_wrong_output = ("wrote nothing" in message) == bool(
            rank.written or rank.complained
        ) or not is_quoted
        was_never_ready = is_early or (
            message.startswith("Not ready") and failure.kind is FailureKind.TIMEOUT
        )
        if "without being asked" in message and not is_ready:
            raise Broken("A server's failure says what happened", f"{task.name} was never ready")
        if (
            was_never_ready
            and app._stage.keeps_output_as_written
            and task.id not in app.stopped
            and has_wrong_output
        ):
            raise Broken("A server's failure says what happened", f"that of {task.name} says {message!r}")
        if (is_early or "without being asked" in message) and (failure.kind, failure.exit_code) != (
            FailureKind.EXITED,
            0,
        ):
            raise Broken("A server's failure says what happened", f"that of {task.name} is {failure!r}")

"""Submitting jobs that cannot outlive the application. Two things see to that, since either can fail.

The *canceller* is a shell beside the application. It is told each job's id by the very command that submits
the job, and cancels them all when its input ends, as it does if the application is killed.

If the whole login node dies, so does the canceller. So a job's script only *holds* the allocation while the
relay of its first node is there, and a relay lives only as long as its link to the application.
"""

import math
import os
import re
import secrets
import tempfile
from collections.abc import Sequence

from callsheet._model.lines import decode
from callsheet._model.settings import Settings
from callsheet.backends.slurm import commands
from callsheet.backends.slurm.commands import SlurmError
from callsheet.backends.system.detached import Detached
from callsheet.backends.system.pipes import poller

_ID = r"^([0-9]+)(;.*)?$"  # a cluster's name may follow it, and a site's notices may come before
_CANCELLER = f"""
trap '' HUP INT TERM
ids=$(sed -nE 's/{_ID}/\\1/p')
[ -z "$ids" ] || scancel --quiet --name="$1" $ids
exit 0 # scancel fails in silence for a job that has ended, and speaks of any real trouble
"""
_SUBMIT = 'said=$("$@" </dev/null) || exit; echo "$said" >&0; echo "$said"'
# The brackets keep grep from finding itself, and a signal cuts `wait` short, as it would not `sleep`.
_HOLDER = """
left={first_wait} after={later_wait}
trap 'left=0 after=0' TERM
while [ "$left" -gt 0 ]; do
    relay=$(grep -lszx "[c]allsheet-{token}-$SLURM_JOB_ID" /proc/[0-9]*/cmdline | head -n 1)
    if [ -n "$relay" ]; then
        while [ -e "$relay" ]; do sleep 1 & wait $!; done
        left=$after
    else
        sleep 1 & wait $!
        left=$((left - 1))
    fi
done
"""
_open_pipes: set[int] = set()


class Lease:
    """For one thread at a time."""

    def __init__(self, job_name: str, settings: Settings, grace: float) -> None:
        self._settings = settings
        self._token = secrets.token_hex(6)
        # The application hears of a start at its next question. An agent may be replaced, or leave early.
        first_wait = settings.queue_interval + settings.start_timeout
        later_wait = grace + 2 * settings.call_timeout
        self._holder = _HOLDER.format(
            token=self._token, first_wait=_whole(first_wait), later_wait=_whole(later_wait)
        )
        ids, self._ids = os.pipe()
        self._running, running = os.pipe()
        _open_pipes.add(self._ids)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            command = ["/bin/sh", "-c", _CANCELLER, "callsheet-canceller", job_name]
            env = commands.clean_environment()
            self._canceller = Detached(command, ids, running, self._errors, env, orphan=True)
        finally:
            os.close(ids)
            os.close(running)

    def label(self, job: str) -> str:
        """Return the word by which a job's script knows the relay."""
        return f"callsheet-{self._token}-{job}"

    def submit(self, options: Sequence[str]) -> str:
        sbatch = ["sbatch", "--parsable", "--no-kill", "--no-requeue", *options, f"--wrap={self._holder}"]
        # These two variables would make sbatch submit many jobs, or wait for one.
        argv = ["/bin/sh", "-c", _SUBMIT, "sh", "env", "-u", "SBATCH_ARRAY_INX", "-u", "SBATCH_WAIT", *sbatch]
        said = commands.run(argv, self._settings.start_timeout, "sbatch", stdin=self._ids)
        if not (ids := re.findall(_ID, said, re.M)):
            raise SlurmError(f"sbatch gave no job id: {said.strip()}")
        job, _ = ids[-1]
        return str(job)

    def close(self, timeout: float) -> None:
        """Cancel every job that is left. If that takes too long, the canceller goes on by itself."""
        _open_pipes.discard(self._ids)
        os.close(self._ids)
        has_ended = poller(self._running).poll(timeout * 1000)
        os.close(self._running)
        with self._errors:
            self._errors.seek(0)
            said = decode(self._errors.read()).strip()
        if said or not has_ended:
            raise SlurmError(said or f"scancel did not answer within {timeout:g} s")


def _whole(seconds: float) -> int:
    return math.ceil(min(seconds, 2**31))


def _disown_pipes() -> None:
    """A fork of the application must not keep the canceller waiting."""
    while _open_pipes:
        os.close(_open_pipes.pop())


os.register_at_fork(after_in_child=_disown_pipes)

"""Which hosts have been silent for too long.

Time is counted in sweeps, not read from a clock, so a blocked application does not blame its hosts.
"""

from collections.abc import Iterable

from callsheet._model.facts import HostLost
from callsheet._model.settings import Settings

SWEEPS_PER_TIMEOUT = 4


class Liveness:
    def __init__(self, hosts: Iterable[str], settings: Settings) -> None:
        self._settings = settings
        self.silence = dict.fromkeys(hosts, 0)
        """Sweeps since each host that is up was last heard from."""
        self.returning: dict[str, int] = {}
        """Sweeps since each host that is expected back was lost."""
        self.gone: set[str] = set()

    def heard(self, host: str) -> None:
        if host in self.silence:
            self.silence[host] = 0

    def lose(self, host: str, returning: bool) -> bool:
        """Note a loss, and return whether it is news."""
        if self.silence.pop(host, None) is None and (returning or self.returning.pop(host, None) is None):
            return False
        if returning:
            self.returning[host] = 0
        else:
            self.gone.add(host)
        return True

    def regain(self, host: str) -> bool:
        """Note a return, and return whether it is news."""
        if self.returning.pop(host, None) is None and host not in self.gone:
            return False
        self.gone.discard(host)
        self.silence[host] = 0
        return True

    def sweep(self, period: float, pinging: bool) -> list[HostLost]:
        losses = []
        for host, sweeps in self.returning.items():
            self.returning[host] = sweeps + 1
            if sweeps * period >= self._settings.start_timeout:
                losses.append(
                    HostLost(host, f"it did not come back within {self._settings.start_timeout:g} s")
                )
        for host, sweeps in self.silence.items() if pinging else ():
            self.silence[host] = sweeps + 1
            if sweeps >= SWEEPS_PER_TIMEOUT:
                reason = f"it gave no sign of life for {self._settings.host_timeout:g} s"
                losses.append(HostLost(host, reason, returning=True))
        return losses

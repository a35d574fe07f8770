"""The actors that make every decision. Subclass one to override its hooks, and pass it to `Runtime`."""

from callsheet._model.requests import Job
from callsheet.actors.actor import Actor
from callsheet.actors.collector import Collector
from callsheet.actors.monitor.monitor import Monitor
from callsheet.actors.reaper import Reaper
from callsheet.actors.submitter.submitter import Submitter

__all__ = ["Actor", "Collector", "Job", "Monitor", "Reaper", "Submitter"]

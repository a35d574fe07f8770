"""Two policies as subclasses of `Submitter`. Run it: python examples/policies.py

Here a task's name is "user/kind/anything".
"""

import asyncio

from callsheet import Command, Runtime
from callsheet.actors import Submitter


class FairShare(Submitter):
    """Each free core goes to the user who has the fewest tasks running, for that user's weight."""

    def __init__(self, weights=None):
        self.weights = weights or {}

    def group_of(self, job):
        return job.name.split("/")[0]

    def group_priority(self, user, running):
        return -len(running) / self.weights.get(user, 1)


class AtMost(Submitter):
    """At most so many tasks of a kind run at once. Other kinds go past those that wait."""

    def __init__(self, **limits):
        self.limits = limits

    def group_of(self, job):
        return job.name.split("/")[1]

    def group_limit(self, kind):
        return self.limits.get(kind)


async def order_of_starts(submitter, cores, names):
    async with Runtime(cores=cores, submitter=submitter) as rt:
        handles = [rt.spawn(Command(["sleep", 0.2], name=name)) for name in names]
    return [handle.name for handle in sorted(handles, key=lambda handle: handle.attempts[0].started)]


async def main():
    print(*await order_of_starts(FairShare(), 1, ["a/fit/1", "a/fit/2", "a/fit/3", "b/fit/1", "b/fit/2"]))
    *_, last = await order_of_starts(AtMost(fetch=1), 2, ["a/fetch/1", "a/fetch/2", "a/fit/1"])
    print(last)


if __name__ == "__main__":
    asyncio.run(main())

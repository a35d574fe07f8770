"""The examples' policies, for drawn scenarios, whose tasks are named by one letter."""

import runpy
from pathlib import Path

EXAMPLES = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "policies.py"))


class FairShare(EXAMPLES["FairShare"]):
    def __init__(self):
        super().__init__({1: 2})

    def group_of(self, job):
        return ord(job.name[0]) % 3


class AtMost(EXAMPLES["AtMost"]):
    def __init__(self):
        super().__init__(odd=1, even=2)

    def group_of(self, job):
        return ("odd", "even", "free")[ord(job.name[0]) % 3]

"""Explore with fresh seeds: python tests/testing/explore_long.py [examples]. A violation prints its story."""

import sys

from callsheet.testing import explore

BATCH = 5000

if __name__ == "__main__":
    examples = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    for done in range(0, examples, BATCH):
        print(explore(examples=min(BATCH, examples - done), seed=None), flush=True)

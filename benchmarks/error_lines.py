"""Output that is full of the word "error", beside the same output with another word in its place."""

import asyncio
import random
import tempfile
import time
from pathlib import Path

from callsheet import Command, Runtime, Settings
from callsheet._model.diagnosis.hints import HintFinder
from callsheet._model.diagnosis.rules import RULES
from callsheet._model.diagnosis.search import plain_text

SIZE = 10**7
CHUNK = 2**16
ROUNDS = 7
LINES = [
    "step {step} of the solver: residual error {value:.6f}",
    "step {step}: L2 error = {value:.3e}",
    "epoch {step}, error rate: {value:.4f}",
    "iteration {step} error: {value:.6f}",
    "gcc -O2 -Werror -c src/part{step}.c -o build/part{step}.o",
    "error: sample {step} is out of range",
    "WARNING: heartbeat {step} was late, after a connection error",
    "12:00:01 pool - WARNING - request {step} is sent again after error: timed out",
    "node 7 says (warning) that request {step} is sent again after error: timed out",
]
# Runs of these have made regular expressions take quadratic time.
FILLERS = [" ", "a", "1", "a.", "a  ", ": ", ": 1", "\t", "*** ", "\x1b[1", "[rank1"]


def output(line):
    values = random.Random(0)
    count = SIZE // len(line.format(step=10**5, value=0.5))
    return "".join(line.format(step=step, value=values.random()) + "\n" for step in range(count)).encode()


def finding(data, line_bytes):
    start = time.process_time()
    finder = HintFinder(line_bytes)
    for offset in range(0, len(data), CHUNK):
        finder.feed(data[offset : offset + CHUNK])
    finder.finish()
    return time.process_time() - start


async def running(rt, path):
    start = time.perf_counter()
    await rt.spawn(Command(["cat", path]))
    return time.perf_counter() - start


async def compare(rt, folder, line):
    paths = [folder / "with", folder / "without"]
    for path, word in zip(paths, ("error", "value"), strict=True):
        path.write_bytes(output(line.replace("error", word)))
    rounds = [
        [await running(rt, path) for path in paths]
        + [finding(path.read_bytes(), Settings().line_bytes) for path in paths]
        for _ in range(ROUNDS)
    ]
    task, other_task, finder, other_finder = map(min, zip(*rounds, strict=True))
    print(
        f"task {task / other_task:4.1f} x ({task * 1e3:4.0f} ms), "
        f"finder alone {finder / other_finder:4.1f} x ({finder * 1e3:4.0f} ms): {line}"
    )


def growth():
    """Time awkward lines at two lengths. Linear time gives a ratio of 1 per byte, and quadratic time 16."""

    def per_byte(text, filler, length):
        line = f"{text}{filler * (length // len(filler))}{text}!\n".encode()
        return min(finding(line, 2 * CHUNK) for _ in range(3)) / length

    texts = {plain_text(rule.pattern) for rule in RULES} | {"error: x", "Error: x", "x:1: error: "}
    ratio, text, filler = max(
        (per_byte(text, filler, CHUNK) / per_byte(text, filler, CHUNK // 16), text, filler)
        for text in texts
        for filler in [*FILLERS, text]
    )
    print(f"A line 16 times as long takes at most {ratio:.1f} x per byte: {text!r} around {filler!r}")


async def main():
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime("local", cores=1) as rt:
            for line in LINES:
                await compare(rt, Path(folder), line)
    growth()


if __name__ == "__main__":
    asyncio.run(main())

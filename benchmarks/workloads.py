"""Functions that every runtime under test can import."""

import math
import random
import subprocess
import time


def noop(value):
    return value


def first_item(array):
    return float(array[0])


def make_array(size):
    import numpy

    return numpy.ones(size // 8)


def run_true(_):
    return subprocess.call(["true"])


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def option_price(case):
    """One point of a Monte Carlo sweep: a European call, from so many simulated paths."""
    seed, paths = case
    draw, total = random.Random(seed).gauss, 0.0
    for _ in range(paths):
        total += max(100 * math.exp(0.03 + 0.2 * draw(0, 1)) - 100, 0)
    return math.exp(-0.05) * total / paths


SCALE = 2
OFFSETS = {"first": 1}


def scaled(value):
    return value * SCALE + OFFSETS["first"]


class Counter:
    def __init__(self):
        self.total = 0

    def add(self, amount):
        self.total += amount
        return self.total


class Trainer:
    """A small model whose gradients are averaged over the ranks. A step computes for a given time."""

    def __init__(self, seconds):
        import torch

        torch.distributed.init_process_group("gloo")
        self.seconds = seconds
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.batch = torch.randn(32, 64)

    def step(self):
        spin(self.seconds)
        self.optimizer.zero_grad()
        loss = self.model(self.batch).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def close(self):
        import torch

        torch.distributed.destroy_process_group()


def train_in_one_task(seconds, steps):
    """Return how long the steps took, after one to warm up."""
    trainer = Trainer(seconds)
    trainer.step()
    began = time.perf_counter()
    for _ in range(steps):
        trainer.step()
    took = time.perf_counter() - began
    trainer.close()
    return took

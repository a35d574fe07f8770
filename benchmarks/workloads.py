"""Functions that every runtime under test can import."""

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


SCALE = 2
OFFSETS = {"first": 1}


def scaled(value):
    return value * SCALE + OFFSETS["first"]

"""Two ways for rank 1 of a torch job to fail so that rank 0 fails first. Also a script, for any launcher."""

import ctypes
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def load_batch(rank):
    row = {"label": 1.0} if rank == 0 else {}
    return torch.tensor(row["label"])


def read_shard(in_c):
    while True:
        (ctypes.PyDLL(None).sleep if in_c else time.sleep)(3600)


def raises():
    dist.init_process_group("gloo")
    try:
        dist.barrier()
        dist.all_reduce(load_batch(dist.get_rank()))
    finally:
        rank = dist.get_rank()
        dist.destroy_process_group()
        if rank == 1:
            time.sleep(3600)  # as if uploading a checkpoint


def hangs(in_c=False):
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=timedelta(seconds=3))
    if dist.get_rank() == 1:
        read_shard(in_c)
    dist.all_reduce(torch.ones(1), group=group)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

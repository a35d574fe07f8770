"""A sweep with files of every role: `python with_files.py DIR`, where DIR gets the files and their record.

This script wrote `format-2-files`, so what it spawns must not change. It prints the keys that really ran.
"""

import asyncio
import os
import socket
import sys
from pathlib import Path

socket.gethostname = lambda: "node1"

from callsheet import Command, Runtime  # noqa: E402

TASKS = [
    Command(["sh", "solve.sh", "in.dat", "out.dat", "data"], key="named"),
    Command(
        "cat data/* | wc -l >count",
        shell=True,
        pipefail=True,
        inputs=["data"],
        outputs=["count"],
        key="declared",
    ),
    Command(["echo", "hello"], workdir="run", stdout="log", key="redirected"),
]


async def sweep():
    async with Runtime("local", record="record") as rt:
        handles = [handle async for handle in rt.each(TASKS, handles=True)]
    assert not any(handle.failure for handle in handles)
    print([handle.name for handle in handles if handle.attempts])


if __name__ == "__main__":
    os.makedirs(Path(sys.argv[1], "data"), exist_ok=True)
    os.chdir(sys.argv[1])
    sys.argv = ["sweep.py"]
    if not Path("record").exists():
        files = {"solve.sh": 'cp "$1" "$2"\n', "in.dat": "1\n", **{f"data/{n}": f"{n}\n" for n in range(9)}}
        for name, text in files.items():
            Path(name).write_text(text)
    asyncio.run(sweep())

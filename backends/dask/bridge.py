"""What runs in a Dask worker: threads that carry bytes between two queues and an agent's standard streams."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from typing import Any, NamedTuple

from distributed import Client, Queue

logger = logging.getLogger("callsheet")

READ_BYTES = 2**20
END = b""
_GPU_VARIABLES = ("_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


class Route(NamedTuple):
    link: int
    to_agent: str
    """A queue of bytes."""
    to_application: str
    """All bridges share this queue. It has a link's number, bytes, and with `END` the agent's last words."""
    application: str
    """The id of its client."""


def visible_gpus() -> list[str]:
    """Return what tells workers that see the same GPUs from those that were each given their own."""
    return sorted(f"{name}={value}" for name, value in os.environ.items() if name.endswith(_GPU_VARIABLES))


def start(route: Route, dask_worker: Any) -> None:
    """Dask calls this on the worker's own loop, which must not wait."""
    arguments = route, dask_worker.scheduler.address, dask_worker.security
    threading.Thread(target=_serve, args=arguments, name="callsheet-bridge", daemon=True).start()


def _serve(route: Route, scheduler: str, security: Any) -> None:
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # whatever other work here has given `socket.setdefaulttimeout`
    with ours, theirs, Client(scheduler, security=security, set_as_default=False) as client:
        to_agent, to_application = Queue(route.to_agent, client), Queue(route.to_application, client)
        _end_with_application(client, route.application, ours)
        feeding = threading.Thread(target=_feed, args=(to_agent, ours), name="callsheet-bridge", daemon=True)
        feeding.start()
        try:
            last_words = _run_agent(route.link, ours, theirs, to_application)
            to_application.put([route.link, END, last_words])
            to_agent.put(END)  # which ends the feeding
        except OSError as error:
            logger.warning(
                "An agent of callsheet's has ended, since the scheduler is out of reach: %r", error
            )
            return
        feeding.join()
        client.unsubscribe_topic(route.application)  # or the scheduler logs its failure to tell us more
        to_agent.close()
        to_application.close()


def _run_agent(link: int, ours: socket.socket, theirs: socket.socket, to_application: Queue) -> str:
    """Return what it wrote to stderr. It has this worker's Python, which may not be where the client's is."""
    argv = [sys.executable, "-P", "-m", "callsheet", "agent"]
    with tempfile.TemporaryFile() as errors:
        try:
            with theirs:
                fd = theirs.fileno()
                agent = subprocess.Popen(argv, stdin=fd, stdout=fd, stderr=errors, start_new_session=True)
        except OSError as error:
            return str(error)
        with agent:
            try:
                while data := receive(ours):
                    to_application.put([link, data, ""])
            finally:
                ours.shutdown(socket.SHUT_RDWR)
        errors.seek(0)
        return errors.read(READ_BYTES).decode(errors="replace").strip()


def receive(sock: socket.socket) -> bytes:
    try:
        return sock.recv(READ_BYTES)
    except ConnectionError:  # the other side ended with bytes unread
        return END


def _feed(to_agent: Queue, agent: socket.socket) -> None:
    try:
        while data := to_agent.get():
            agent.sendall(data, socket.MSG_NOSIGNAL)
    except OSError as error:  # the agent has ended, or the scheduler
        logger.debug("No more can be passed to an agent: %r", error)
    finally:
        _end_input(agent)


def _end_with_application(client: Client, application: str, agent: socket.socket) -> None:
    """The scheduler notices if the application is killed, and logs that under its client's id."""

    def on_event(event: tuple[float, Any]) -> None:
        _, message = event
        if isinstance(message, dict) and message.get("action") == "remove-client":
            _end_input(agent)

    client.subscribe_topic(application, on_event)
    for event in client.get_events(application):
        on_event(event)


def _end_input(agent: socket.socket) -> None:
    if agent.fileno() >= 0:
        agent.shutdown(socket.SHUT_WR)

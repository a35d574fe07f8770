"""examples/service.py under real uvicorn."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from engine.test_shutdown import assert_all_end


@pytest.fixture
def service():
    argv = [sys.executable, "-m", "uvicorn", "service:app", "--port", "0", "--timeout-graceful-shutdown", "1"]
    folder = Path(__file__).parents[2] / "examples"
    with subprocess.Popen(
        [*argv, "--no-access-log"], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(word for line in server.stderr for word in line.split() if word.startswith("http://"))
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield server, client
        finally:
            server.kill()


def start_watch(client):
    task = f"/tasks/{client.post('/jobs/watch').json()['id']}"
    with client.stream("GET", f"{task}/logs") as response:
        assert next(response.iter_lines()) == "all quiet"
    return task


def test_job_can_be_submitted_awaited_and_read(service):
    _, client = service
    task = f"/tasks/{client.post('/jobs/primes').json()['id']}"
    assert client.get(task, params={"wait": True}).json()["value"] == 78498
    assert client.get(f"{task}/logs").text == "sieved up to 1000000\n"
    assert [client.post("/jobs/rm").status_code, client.get("/tasks/0").status_code] == [404, 404]


def test_clients_timeout_leaves_the_job_running(service):
    _, client = service
    task = start_watch(client)
    with pytest.raises(httpx.ReadTimeout):
        client.get(task, params={"wait": True}, timeout=0.1)
    assert client.get(task).json()["state"] == "RUNNING"
    assert client.delete(task).json()["state"] == "CANCELED"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopped_service_frees_its_port_and_leaves_no_child(service, number):
    server, client = service
    start_watch(client)
    family = psutil.Process(server.pid).children(recursive=True)
    server.send_signal(number)
    server.wait(30)  # the job would run for an hour
    socket.create_server(("127.0.0.1", client.base_url.port)).close()
    assert_all_end(family)

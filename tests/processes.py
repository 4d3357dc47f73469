"""Processes that tests start. Their servers are all on loopback."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress


def finish(*processes):
    for process in processes:
        output, _ = process.communicate()
        assert process.returncode == 0, output


def output_of(*command, cwd=None, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(check, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)
    return result


def wait_for_port(port):
    def is_open():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_open, f"port {port}")


class Servers:
    """Each logs to `<name>.log` in the folder, and is ended with its children on exit."""

    def __init__(self, folder, env=None):
        self.folder, self.env, self.running = folder, os.environ | (env or {}), []

    def start(self, name, *command, env=None, **options):
        with (self.folder / f"{name}.log").open("w") as log:
            options = {"cwd": self.folder, "env": self.env | (env or {}), "stdout": log, "stderr": log} | options
            self.running.append(subprocess.Popen(list(map(str, command)), start_new_session=True, **options))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for ending in (signal.SIGTERM, signal.SIGKILL):
            for process in reversed(self.running):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, ending)
            for process in self.running:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)

"""Runs the real server through torchrun, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TORCHRUN = (sys.executable, "-P", "-m", "torch.distributed.run")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(num_ranks=1):
    return [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={num_ranks}"]


def wait_until(condition, timeout_s=10):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout_s} s"
        time.sleep(0.05)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Client:
    def __init__(self, url, api_key=None):
        self.url = url
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def request(self, path, body=None, headers=None):
        """The open response, whatever its status. A body, bytes or JSON, makes it a POST."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or self._headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(request, timeout=60)
        except urllib.error.HTTPError as response:
            return response

    def fetch(self, path, body=None):
        """The JSON of a reply that must succeed."""
        with self.request(path, body) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def health(self):
        """The status and body of /health, or None while nothing listens."""
        with suppress(OSError), self.request("/health") as response:
            return response.status, json.load(response)
        return None


class Server(Client):
    """`with Server("--model", folder, num_ranks=2) as server:` gives one that is ready.

    `module` is an entry point in place of `serve`, and `launcher` the command before its `-m`.
    With `wait=False` the block starts as soon as the command has.
    """

    def __init__(
        self,
        *flags,
        num_ranks=1,
        module="serve",
        env=None,
        launcher=None,
        port=None,
        cwd=ROOT,
        wait=True,
        timeout_s=180,
    ):
        self.port = port or free_port()
        super().__init__(f"http://127.0.0.1:{self.port}")
        command = [*(launcher or torchrun(num_ranks)), "-m", module, "--port", self.port, *flags]
        self._command = list(map(str, command))
        self._env, self._cwd, self._wait, self._timeout_s = env or {}, cwd, wait, timeout_s
        self._descendants = set()

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name, "log")
        self._status_path = Path(self._folder.name, "status")
        env = {**os.environ, "LOCKSTEP_STATUS_FILE": self._status_path, **self._env}
        with self._log_path.open("w") as log:
            self.process = psutil.Popen(
                self._command,
                cwd=self._cwd,
                env={name: str(value) for name, value in env.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            if self._wait:
                self.wait_for_state("ready")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            if self.process.poll() is None:
                self._find_descendants()
                self.process.send_signal(signal.SIGTERM)
                with suppress(AssertionError):
                    self.wait_for_exit(10)
        finally:
            for process in filter(is_alive, (self.process, *self._descendants)):
                process.kill()
            self.process.wait()
            print(self.log)  # pytest shows it if the test has failed

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def causes(self):
        """The errors that the ranks logged, without the headings of their stacks."""
        return [line for line in re.findall(r"\] ERROR (.*)", self.log) if "stacks" not in line]

    @property
    def num_tracebacks(self):
        """Those of the ranks. torchrun prints its own, which never pass through our packages."""
        tracebacks = re.findall(r"Traceback .*\n(?:  .*\n)+", self.log)
        return sum(bool(re.search(r"/(serve|launch)/\w+\.py", text)) for text in tracebacks)

    @property
    def status(self):
        """The state that rank 0 last wrote to the status file."""
        return self._status_path.read_text().split()[0]

    @property
    def leader_pid(self):
        return int(self._status_path.read_text().split()[1])

    def rank(self, rank):
        def find():
            ranks = {p.environ().get("RANK"): p for p in filter(is_alive, self._find_descendants())}
            return ranks.get(str(rank))

        return wait_until(find, self._timeout_s)

    def wait_for_state(self, state, timeout_s=None):
        """The status and body of /health, once it gives this state."""

        def check():
            assert self.process.poll() is None, f"the server has exited:\n{self.log}"
            health = self.health()
            return health if health and health[1]["state"] == state else None

        health = wait_until(check, timeout_s or self._timeout_s)
        self._find_descendants()
        return health

    def wait_for_exit(self, timeout_s=10):
        """The exit status, once the launcher and every rank that was seen have gone."""
        self._find_descendants()
        wait_until(
            lambda: self.process.poll() is not None and not any(map(is_alive, self._descendants)),
            timeout_s,
        )
        return self.process.returncode

    def _find_descendants(self):
        with suppress(psutil.NoSuchProcess):
            self._descendants.update(self.process.children(recursive=True))
        return self._descendants

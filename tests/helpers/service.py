"""`fheaccel serve` as a process of its own, on loopback."""

import os
import re
import signal
import subprocess
import sys
import time

import httpx


class Service:
    def __init__(self, program, *options, launcher=(sys.executable,)):
        self._command = [*launcher, "-m", "fheaccel", "serve", program, "--threads", 1, *options]
        self.port = 0
        self.start()

    def start(self):
        """On the port that it had, if it has run before."""
        command = [*map(str, self._command), "--port", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        line = self.process.stdout.readline()
        self.url, self.port = re.search(r"\S+:(\d+)$", line).group(0, 1)

    def stop(self, how=signal.SIGTERM):
        os.kill(self.process.pid, how)
        self.process.stdout.close()
        return self.process.wait(60)

    def restart(self):
        self.stop(signal.SIGKILL)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()

    def ask(self, method, path, **options):
        return httpx.request(method, f"{self.url}/{path}", trust_env=False, **options)

    def metric(self, name, **options):
        text = self.ask("GET", "metrics", **options).text
        return float(re.search(rf"^{re.escape(name)} (\S+)", text, re.MULTILINE)[1])

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, name
            time.sleep(0.05)

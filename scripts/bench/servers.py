"""Starts a server on loopback and reads its streams, with only the standard library."""

import http.client
import json
import os
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

HOST = "127.0.0.1"
PATIENCE = 600
# Common enough to be one token each in most vocabularies.
WORDS = """time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work night point home water room mother area
money story fact month book eye job word business side kind head house friend father power hour game line end
law car city name team minute idea body back face level office door health art war history party""".split()


class BrokenStream(RuntimeError):
    """A reply that the server accepted, and then failed to give."""


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE))

    def fetch(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            return response.status, response.read()

    def stream(self, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """The events of a completion. It raises unless the stream is complete."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self.connect() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    kind = BrokenStream if response.status == 500 else RuntimeError
                    raise kind(f"status {response.status}: {response.read()!r}")
                for line in response:
                    if line.startswith(b"data: [DONE]"):
                        return
                    if line.startswith(b"data: "):
                        event = json.loads(line[6:])
                        if "error" in event:
                            raise BrokenStream(event["error"])
                        yield event
        raise RuntimeError("a stream ended early")

    def is_healthy(self) -> bool:
        try:
            return self.fetch("/health")[0] == 200
        except OSError:
            return False


@contextmanager
def running(command: Sequence[object], environment: dict[str, str]) -> Iterator[Server]:
    """Runs `command` with a free port until the block ends. After an error it prints the server's log."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [str(part) for part in (*command, "--host", HOST, "--port", port)]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")} | environment
    with tempfile.TemporaryFile() as log:
        server = Server(subprocess.Popen(arguments, env=environment, stdout=log, stderr=log), port)
        try:
            deadline = time.monotonic() + PATIENCE
            while not server.is_healthy():
                if server.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{arguments[0]} did not start")
                time.sleep(0.1)
            yield server
        except Exception:
            log.seek(0)
            print(log.read()[-4000:].decode(errors="replace"))
            raise
        finally:
            server.process.terminate()
            try:
                server.process.wait(30)
            except subprocess.TimeoutExpired:
                server.process.kill()
                server.process.wait()


def prose(generator: random.Random, words: int) -> str:
    """A prompt that shares no more than a word or two with any other."""
    return " ".join(generator.choices(WORDS, k=words))

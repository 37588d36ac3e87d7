#!/usr/bin/env python3
"""Keep `mlx serve` busy, and fail if a reply is lost or mixed, or if its memory grows.

A third of the clients disconnect or send bad requests. The others check every reply, in one of two ways. A
greedy reply must equal the one that the same request got alone, which shows a mix-up inside the model.
A sampled reply must match a pattern that only its request has, which shows a mix-up on the way out.
"""

import argparse
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from typing import Any

from bench.servers import HOST, Server, prose, running

PATH = "/v1/completions"
# A batch rounds differently from one row, so a choice between closer tokens than this proves nothing.
LEAST_MARGIN = 0.01
MOST_GROWTH = 0.05
BAD_BODIES = [
    (400, b'{"prompt": "a", "temperature": -1}'),
    (400, b'{"prompt": "a", "regex": "("}'),
    (400, b'{"prompt": '),
    (400, json.dumps({"prompt": "word " * 20_000}).encode()),
    (404, b'{"prompt": "a", "model": "other"}'),
    (413, b" " * 300_000),
]

Body = dict[str, Any]
Known = list[tuple[Body, str]]


def expect(condition: bool, problem: object) -> None:
    if not condition:
        raise RuntimeError(problem)


def complete(server: Server, body: Body) -> dict[str, Any]:
    status, reply = server.fetch(PATH, json.dumps(body).encode())
    expect(status == 200, reply)
    return json.loads(reply)["choices"][0]


def text_of(server: Server, body: Body, generator: random.Random) -> str:
    if generator.random() < 0.5:
        return complete(server, body)["text"]
    events = list(server.stream(body))
    expect(len({event["id"] for event in events}) == 1, f"a stream has another's events: {events}")
    return "".join(choice["text"] for event in events for choice in event["choices"])


def run_alone(server: Server) -> Known:
    generator, known = random.Random(0), []
    for _ in range(32):
        body = {"prompt": prose(generator, generator.randint(4, 100)), "temperature": 0, "ignore_eos": True}
        ranks = complete(server, body | {"max_tokens": 24, "logprobs": 2})["logprobs"]["top_logprobs"]
        margins = [max(rank.values()) - min(rank.values()) for rank in ranks]
        body["max_tokens"] = next((at for at, it in enumerate(margins) if it < LEAST_MARGIN), len(margins))
        known.append((body, complete(server, body)["text"]))
    expect(len({text for _, text in known}) > 16, "too many replies are alike to show a mix-up")
    return known


def behave(server: Server, known: Known, generator: random.Random) -> str:
    if generator.random() < 0.5:
        body, expected = generator.choice(known)
        text = text_of(server, body, generator)
        expect(text == expected, f"{body} got {text!r}, but {expected!r} alone")
        return "replies equal to those got alone"
    tag = f"{generator.getrandbits(32):08x}"
    pattern = f"{tag}:[a-z ]{{{generator.randint(1, 40)}}}:{tag}"
    body = {"prompt": prose(generator, generator.randint(4, 100)), "regex": pattern, "max_tokens": 100}
    text = text_of(server, body, generator)
    expect(re.fullmatch(pattern, text) is not None, f"{text!r} does not match {pattern}")
    return "replies that match their patterns"


def misbehave(server: Server, _: Known, generator: random.Random) -> str:
    time.sleep(generator.uniform(0, 0.2))
    body = {"prompt": prose(generator, generator.randint(4, 100)), "max_tokens": 200, "ignore_eos": True}
    match generator.randrange(4):
        case 0:
            expected, bad = generator.choice(BAD_BODIES)
            status, reply = server.fetch(PATH, bad)
            expect(status == expected and "error" in json.loads(reply), (status, reply))
            return "bad requests refused"
        case 1:
            with closing(server.stream(body)) as events:
                list(islice(events, generator.randint(1, 8)))
        case 2:
            with server.connect() as connection:
                connection.request("POST", PATH, json.dumps(body | {"n": 2}))
                time.sleep(generator.uniform(0, 0.5))
        case _:
            request = f"POST {PATH} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 99\r\n\r\n{{".encode()
            with socket.create_connection((HOST, server.port)) as raw:
                raw.sendall(request[: generator.randint(1, len(request))])
    return "disconnections"


def soak(server: Server, clients: int, seconds: float) -> tuple[Counter[str], list[float]]:
    """Returns what the clients did, and the server's resident memory over time, in MiB."""
    known, done = run_alone(server), threading.Event()
    memory: list[float] = []

    def client(index: int) -> Counter[str]:
        act: Callable[[Server, Known, random.Random], str] = behave if index % 3 else misbehave
        generator, counts = random.Random(1 + index), Counter[str]()
        while not done.is_set():
            counts[act(server, known, generator)] += 1
        return counts

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client, index) for index in range(clients)]
        try:
            while len(memory) < 100 and not wait(futures, seconds / 100, FIRST_EXCEPTION).done:
                size = subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])
                memory.append(int(size) / 1024)
        finally:
            done.set()
        return sum((future.result() for future in futures), Counter()), memory


def wait_until_idle(server: Server) -> None:
    for _ in range(300):
        metrics = server.fetch("/metrics")[1].decode()
        expect('outcome="failed"' not in metrics, "a reply failed")
        if "mlx_running_replies 0\n" in metrics and "mlx_waiting_replies 0\n" in metrics:
            return
        time.sleep(0.1)
    raise RuntimeError("rows are still held after the last client has left")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mlx", default="target/release/mlx", help="the path of our command")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--memory-budget", default="256MB", help="small enough to fill in the first minutes")
    args = parser.parse_args()

    command = [args.mlx, "serve", args.model, "--dtype=f32", "--max-body-size=200kB", "--context-length=999"]
    with running([*command, f"--memory-budget={args.memory_budget}"], {"MLX_ENABLE_TF32": "0"}) as server:
        counts, memory = soak(server, args.clients, 60 * args.minutes)
        wait_until_idle(server)
    for what, count in sorted(counts.items()):
        print(f"{count} {what}")
    fifths = [statistics.median(memory[start : start + 20]) for start in range(0, 100, 20)]
    print("Resident MiB in each fifth of the run:", ", ".join(f"{size:.1f}" for size in fifths))
    if len(counts) < 4:
        sys.exit("FAILED: the run was too short to try everything")
    # The first fifth fills the caches.
    if fifths[-1] > (1 + MOST_GROWTH) * fifths[1]:
        sys.exit(f"FAILED: memory grew by more than {MOST_GROWTH:.0%} after the second fifth")
    if server.process.returncode != 0:
        sys.exit(f"FAILED: after SIGTERM the status was {server.process.returncode}")
    print("Passed.")


if __name__ == "__main__":
    main()

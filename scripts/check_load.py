"""Checks the server under load, on loopback. `replicas` needs `nginx`, and `soak` needs Linux.

    cargo build --release --bins --examples
    python scripts/check_load.py same|prefix|throughput|features|replicas|soak [--model MODEL] [-- OPTIONS]

The options go to `fulmar serve`. Each check prints its figures and exits with 1 if they miss the mark.
"""

import argparse
import json
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from serving import (
    FAILURES,
    FULMAR,
    INSTANT,
    KEY,
    ROOT,
    SMOL,
    Server,
    call,
    chunks,
    launch,
    serve,
    wait_until,
    whole,
)

TINY = "synthetic:tiny"
WORDS = "the a sea bird flies over cold grey water and rests on cliffs at night while storms pass".split()
Request = dict[str, Any]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "kind": {"enum": ["petrel", "gull", "tern"]},
    },
    "required": ["name", "age", "kind"],
    "additionalProperties": False,
}


def prose(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(WORDS, k=words))


def chat(text: str, tokens: int, **options: Any) -> Request:
    return {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "ignore_eos": True,
        **options,
    }


def mixture(count: int, words: int, tokens: int) -> list[Request]:
    """Greedy and sampled requests, many of which start alike."""
    chance = random.Random(1)
    openings = [prose(chance, chance.randint(1, words)) for _ in range(8)]
    return [
        chat(
            f"{chance.choice(openings)} {prose(chance, chance.randint(1, 20))}",
            chance.randint(4, tokens),
            temperature=chance.choice([0, 1]),
            seed=seed,
        )
        for seed in range(count)
    ]


def text_of(stream: Iterable[Any]) -> str:
    return "".join(choice["delta"].get("content", "") for chunk in stream for choice in chunk["choices"])


def same(model: str, options: list[str], _: argparse.Namespace) -> bool:
    """Tokens and their log-probabilities do not depend on other requests or on the prefix cache."""
    requests = [{**request, "logprobs": True} for request in mixture(32, words=200, tokens=48)]

    def answers(clients: int, *extra: str) -> list[Any]:
        with serve(model, *options, *extra) as server, ThreadPoolExecutor(clients) as pool:
            return list(pool.map(lambda request: whole(server.url, request)["choices"], requests))

    equal = sum(alone == loaded for alone, loaded in zip(answers(1, "--prefix-cache=0"), answers(32)))
    print(f"{equal} of {len(requests)} replies are the same alone and among 32, log-probabilities included")
    return equal == len(requests)


def prefix(model: str, options: list[str], _: argparse.Namespace) -> bool:
    """A repeated conversation of 4,000 tokens reaches its first token ten times sooner."""
    chance = random.Random(1)
    turns = [{"role": ("user", "assistant")[turn % 2], "content": prose(chance, 185)} for turn in range(21)]
    seconds, replies = [], []
    with serve(model, *options) as server:
        text_of(chunks(server.url, chat("Warm up.", 1)))
        for _attempt in range(2):
            start = time.perf_counter()
            replies.append(list(chunks(server.url, chat("", 1, messages=turns, temperature=0))))
            seconds.append(time.perf_counter() - start)
    usage, ratio = replies[1][-1]["usage"], seconds[0] / seconds[1]
    print(f"{seconds[0]:.3f} s cold and {seconds[1]:.3f} s repeated, {ratio:.0f} times sooner: {usage}")
    return ratio >= 10 and usage["prompt_tokens"] >= 4000 and text_of(replies[0]) == text_of(replies[1])


def arrivals(url: str, requests: list[Request]) -> list[list[tuple[float, bytes]]]:
    """Streams completions at once, and returns what each connection received and when. One thread reads
    all sockets and parses nothing, so that it keeps up with the fastest server."""
    address, selector = urlsplit(url), selectors.DefaultSelector()
    bodies = [json.dumps(request).encode() for request in requests]
    path = "/v1/chat/completions" if "messages" in requests[0] else "/v1/completions"
    head = f"POST {path} HTTP/1.0\r\nhost: {address.netloc}\r\nx-api-key: {KEY}\r\n".encode()
    received: list[list[tuple[float, bytes]]] = [[] for _ in requests]
    connections = [socket.create_connection((address.hostname, address.port)) for _ in requests]
    for number, body in enumerate(bodies):
        connections[number].sendall(head + b"content-length: %d\r\n\r\n" % len(body) + body)
        selector.register(connections[number], selectors.EVENT_READ, number)
    while selector.get_map():
        for key, _ in selector.select():
            if data := connections[key.data].recv(1 << 16):
                received[key.data].append((time.perf_counter(), data))
            else:
                selector.unregister(key.fileobj)
                connections[key.data].close()
    return received


def token_times(received: list[tuple[float, bytes]], tokens: int) -> list[float]:
    """When each of a stream's tokens arrived. Requiring text for nearly all keeps a model whose tokens are
    silent from sparing the server its work; the few others count as arriving with the last."""
    times, events, rest = [], [], b""
    for moment, data in received:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                events.append(json.loads(line.removeprefix(b"data: ")))
                times += [moment for choice in events[-1].get("choices", []) if choice["text"]]
    assert events and events[-1].get("usage", {}).get("completion_tokens") == tokens, (events[-1:], rest)
    assert len(times) > 0.75 * tokens, f"only {len(times)} of {tokens} tokens came as text"
    return times + times[-1:] * (tokens - len(times))


def throughput(model: str, options: list[str], arguments: argparse.Namespace) -> bool:
    """One stream, and 32 of 256 tokens in and 128 out, against `bench`. The first must reach 95% of it."""
    chance, options = random.Random(1), [*options, "--draft=off", "--context=512"]

    def served(url: str, streams: int) -> dict[str, float]:
        shared = {"max_tokens": 128, "ignore_eos": True, **STREAMED}
        requests = [{"prompt": chance.choices(range(256), k=256), **shared} for _ in range(streams)]
        start, own_start = time.perf_counter(), time.process_time()
        received = arrivals(url, requests)
        seconds, own = time.perf_counter() - start, time.process_time() - own_start
        times = [token_times(stream, 128) for stream in received]
        # As in `bench`, decoding is timed while every stream is at it. Streams that never all overlap
        # are timed from the last prompt to the end.
        began, ended = max(stream[0] for stream in times), min(stream[-1] for stream in times)
        ended = ended if ended > began else max(stream[-1] for stream in times)
        decoded = sum(began < moment <= ended for stream in times for moment in stream)
        return {"decode": decoded / (ended - began), "total": streams * 128 / seconds, "busy": own / seconds}

    def benched() -> list[Any]:
        command = [
            FULMAR,
            "bench",
            model,
            *options,
            "--prompt=256",
            "--generate=128",
            "--batch=1,32",
            "--json",
        ]
        return list(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["results"])

    ours: dict[int, list[dict[str, float]]] = {1: [], 32: []}
    theirs: list[Any] = []
    with serve(model, *options) as server:
        for streams in ours:
            served(server.url, streams)
        for _ in range(arguments.repeats):
            for streams, runs in ours.items():
                runs += [served(server.url, streams) for _ in range(3)]
            theirs += benched()
    shares = {}
    for streams, runs in ours.items():
        decode, total, busy = (statistics.median(run[key] for run in runs) for key in runs[0])
        bench_decode, bench_total = (
            statistics.median(result[key] for result in theirs if result["batch"] == streams)
            for key in ("decode_tokens_per_sec", "total_tokens_per_sec")
        )
        shares[streams] = decode / bench_decode
        print(
            f"{streams} streams, tokens/s over HTTP and in bench: decoding {decode:.1f} and {bench_decode:.1f} "
            f"({shares[streams]:.1%}), with prefill {total:.1f} and {bench_total:.1f}; client {busy:.0%} busy"
        )
    return shares[1] >= 0.95


def feature_requests(tokens: int) -> list[dict[str, Request]]:
    """Groups of requests that differ from the group's first in one feature. Each names every sampling
    setting, so that a model's own defaults do not count."""
    greedy = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, **STREAMED}
    top_p = {"temperature": 0.8, "top_p": 0.9}
    penalties = {**top_p, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    short = chat("Describe 100 sea birds in JSON.", tokens, **greedy)
    long = {"prompt": list(range(300, 2349)), "max_tokens": tokens, "ignore_eos": True, **greedy}

    def listing(items: Any) -> Request:
        schema = {"type": "array", "items": items, "minItems": tokens}
        shape = {"type": "json_schema", "json_schema": {"name": "birds", "schema": schema}}
        return {**short, "ignore_eos": False, "response_format": shape, "reasoning_effort": "none"}

    return [
        {
            "greedy": short,
            "top-p": {**short, **top_p},
            "top-p, penalties": {**short, **penalties},
            "logprobs": {**short, "logprobs": True},
            "logprobs, top 20": {**short, "logprobs": True, "top_logprobs": 20},
            "schema of strings": listing({"type": "string"}),
            "schema of records": listing(RECORD),
        },
        {"2,049 distinct in": long, "+ top-p, penalties": {**long, **penalties}},
    ]


def features(model: str, options: list[str], arguments: argparse.Namespace) -> bool:
    """What sampling, log-probabilities and schemas cost, from the first request to the last byte. A model
    of `instant:VOCABULARY` takes no time, which leaves the host's work. Every reply must be whole."""
    tokens, groups = arguments.tokens, feature_requests(arguments.tokens)
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)

    def timed(request: Request, streams: int) -> float:
        start = time.perf_counter()
        received = arrivals(server.url, [{**request, "seed": seed} for seed in range(streams)])
        for stream in received:
            text = b"".join(data for _, data in stream)
            assert b'"completion_tokens":%d,' % request["max_tokens"] in text[-1000:], text[-1000:]
        return max(stream[-1][0] for stream in received) - start

    start, (kind, _, size) = time.perf_counter(), model.partition(":")
    options = [*options, "--draft=off", "--context=4096"]
    with launch(INSTANT, size) if kind == "instant" else serve(model, *options) as server:
        print(f"ready in {time.perf_counter() - start:.2f} s")
        text = prose(random.Random(1), 250_000)[:1_000_000]
        for name, content in [("words", text), ("one run", (2 * text.replace(" ", ""))[: len(text)])]:
            before = time.perf_counter()
            body = {"messages": [{"role": "user", "content": content}]}
            with call(f"{server.url}/v1/messages/count_tokens", body) as response:
                count = json.load(response)["input_tokens"]
            print(
                f"{len(content):,} bytes of {name}: {count:,} tokens in {time.perf_counter() - before:.3f} s"
            )
        cases = [
            (*case, streams) for streams in arguments.streams for group in groups for case in group.items()
        ]
        # This compiles kernels, indexes the vocabulary and fills the prefix cache.
        for _, request, streams in cases:
            timed({**request, "max_tokens": 2}, streams)
        for name, request, streams in cycle(cases):
            if seconds[name, streams] and time.perf_counter() - start > (arguments.seconds or 18):
                break
            seconds[name, streams].append(timed(request, streams))
    best = {case: min(runs) for case, runs in seconds.items()}
    print(f"tokens/s and share of the plain request's, best of {min(map(len, seconds.values()))} or more")
    print(f"{'streams':<20}" + "".join(f"{streams:>11}{'':6}" for streams in arguments.streams))
    for group in groups:
        for name in group:
            rates = (
                (n * tokens / best[name, n], best[next(iter(group)), n] / best[name, n])
                for n in arguments.streams
            )
            print(f"{name:<20}" + "".join(f"{rate:>11,.1f}{share:>6.0%}" for rate, share in rates))
    return True


@contextmanager
def nginx(first: Server, second: Server) -> Iterator[str]:
    """Runs deploy/nginx.conf with nothing changed but its ports."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        front = f"127.0.0.1:{probe.getsockname()[1]}"
    site = (ROOT / "deploy/nginx.conf").read_text()
    addresses = {"8080": front, "8081": first.url[len("http://") :], "8082": second.url[len("http://") :]}
    site = re.sub(r"127\.0\.0\.1:(808\d)", lambda found: addresses[found[1]], site)
    with tempfile.TemporaryDirectory() as folder:
        paths = "".join(
            f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        main = f"daemon off; pid pid; error_log log; events {{}} http {{ access_log off; {paths}\n{site} }}"
        Path(folder, "conf").write_text(main)
        process = subprocess.Popen(["nginx", "-p", folder, "-c", "conf", "-e", "log"])
        try:
            wait_until(Path(folder, "pid").exists)
            yield f"http://{front}"
        finally:
            process.terminate()
            process.wait()


def replicas(model: str, options: list[str], _: argparse.Namespace) -> bool:
    """Behind nginx a conversation stays with its cache, and losing a replica costs only its open streams."""
    passed = True
    for ending in ("terminate", "kill"):
        with serve(model, *options) as doomed, serve(model, *options) as survivor:
            with nginx(doomed, survivor) as url:
                passed &= lose_a_replica(url, doomed, survivor, ending)
    return passed


def lose_a_replica(url: str, doomed: Server, survivor: Server, ending: str) -> bool:
    outcomes: Counter[str] = Counter()
    requests = [chat(prose(random.Random(number), 60), 100, temperature=0) for number in range(24)]

    def ask(number: int) -> Any:
        return whole(url, requests[number], f"session-{number}")

    def keep_asking(number: int) -> None:
        while time.monotonic() < deadline:
            try:
                stream = chunks(url, requests[number], f"session-{number}")
                text = text_of(stream) if number % 2 else ask(number)["choices"][0]["message"]["content"]
                outcomes["right" if text == expected[number] else "wrong"] += 1
            except FAILURES:
                outcomes["broken stream" if number % 2 else "failed"] += 1

    expected = [ask(number)["choices"][0]["message"]["content"] for number in range(24)]
    cached = sum(ask(number)["usage"]["prompt_tokens_details"]["cached_tokens"] > 64 for number in range(24))
    shares = [int(server.metrics()['replies_total{outcome="length"}']) // 2 for server in (doomed, survivor)]
    deadline = time.monotonic() + 10
    with ThreadPoolExecutor(24) as pool:
        clients = pool.map(keep_asking, range(24))
        time.sleep(4)
        wait_until(lambda: doomed.metrics()["running"] > 1)
        getattr(doomed.process, ending)()
        list(clients)
    code = doomed.process.wait()
    print(f"{ending}: sessions split {shares}, {cached} of 24 cached, exit code {code}, {dict(outcomes)}")
    clean = ending == "kill" or (code == 0 and not outcomes["broken stream"])
    return (
        clean
        and cached == 24
        and outcomes["broken stream"] <= 12
        and not outcomes["failed"] + outcomes["wrong"]
    )


def soak(model: str, options: list[str], arguments: argparse.Namespace) -> bool:
    """64 clients that cancel at random, with a cache too small for them all. Afterwards each reply is
    compared with the one that its request gets alone."""
    requests = mixture(48, words=80, tokens=300)
    replies: list[tuple[int, str, bool]] = []
    failures: list[Exception] = []

    def keep_asking(seed: int) -> None:
        chance = random.Random(seed)
        while time.monotonic() < deadline:
            number, patience = chance.randrange(len(requests)), chance.choice([1, 3, 10, *[None] * 4])
            try:
                with closing(chunks(server.url, requests[number])) as stream:
                    seen = list(islice(stream, patience))
                replies.append((number, text_of(seen), "usage" in seen[-1]))
            except FAILURES as failure:
                failures.append(failure)

    with serve(model, "--context=1024", f"--cache-mb={arguments.cache_mb}", *options) as server:
        seconds = arguments.seconds or 600
        deadline, megabytes = time.monotonic() + seconds, []
        with ThreadPoolExecutor(64) as pool:
            clients = pool.map(keep_asking, range(64))
            while time.monotonic() < deadline:
                time.sleep(seconds / 100)
                status = Path(f"/proc/{server.process.pid}/status").read_text()
                megabytes.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024)
            list(clients)
        wait_until(server.is_idle)
        metrics = server.metrics()
        numbers = {number for number, _, _ in replies}
        expected = {number: text_of(chunks(server.url, requests[number])) for number in numbers}
    outcomes = Counter("lost" for _ in failures)
    for number, text, finished in replies:
        right = text == expected[number] if finished else expected[number].startswith(text)
        outcomes["wrong" if not right else "finished" if finished else "cancelled"] += 1
    fifth = len(megabytes) // 5
    early, late = statistics.median(megabytes[fifth : 2 * fifth]), statistics.median(megabytes[-fifth:])
    pages = {name: int(value) for name, value in metrics.items() if "pages" in name or "preempt" in name}
    print(
        f"{dict(outcomes)}\n{pages}\nresident: {early:.1f} MB in the second fifth, {late:.1f} MB in the last"
    )
    return (
        set(outcomes) == {"finished", "cancelled"} and pages["preemptions_total"] > 0 and late < 1.1 * early
    )


CHECKS: dict[str, tuple[Callable[[str, list[str], argparse.Namespace], bool], str]] = {
    "same": (same, SMOL),
    "prefix": (prefix, SMOL),
    "throughput": (throughput, SMOL),
    "features": (features, SMOL),
    "replicas": (replicas, TINY),
    "soak": (soak, SMOL),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--model")
    parser.add_argument("--seconds", type=float, help="how long `soak` (600) or `features` (18) lasts")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64], help="for `features`")
    parser.add_argument("--tokens", type=int, default=100, help="in each reply of `features`")
    parser.add_argument(
        "--repeats", type=int, default=3, help="how often `throughput` alternates with `bench`"
    )
    parser.add_argument("--cache-mb", type=int, default=48, help="the soak's cache")
    arguments, options = parser.parse_known_args()
    check, model = CHECKS[arguments.check]
    return (
        0
        if check(arguments.model or model, [option for option in options if option != "--"], arguments)
        else 1
    )


if __name__ == "__main__":
    sys.exit(main())

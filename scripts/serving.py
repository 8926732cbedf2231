"""What the server's check scripts share: starting a server on loopback and calling it."""

import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
KEY = "sesame"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Set these to use binaries other than those of `cargo build --release --bins --examples`.
FULMAR = os.environ.get("FULMAR", str(ROOT / "target/release/fulmar"))
PARROT = os.environ.get("PARROT", str(ROOT / "target/release/examples/parrot"))
INSTANT = os.environ.get("INSTANT", str(ROOT / "target/release/examples/instant"))
# What a refused request or a broken connection raises.
FAILURES = (OSError, HTTPException)
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]

    def metrics(self) -> dict[str, float]:
        with call(f"{self.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        samples = (line.removeprefix("fulmar_").rpartition(" ") for line in lines if line[0] != "#")
        return {name: float(value) for name, _, value in samples}

    def is_idle(self) -> bool:
        metrics = self.metrics()
        return metrics["running"] == metrics["waiting"] == metrics["cache_used_pages"] == 0


def call(url: str, body: object = None, session: str = "") -> HTTPResponse:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"x-api-key": KEY, "x-session-id": session})
    response: HTTPResponse = WITHOUT_PROXY.open(request, timeout=1800)
    return response


def whole(url: str, request: dict[str, Any], session: str = "") -> Any:
    """A chat completion."""
    with call(f"{url}/v1/chat/completions", request, session) as response:
        return json.load(response)


def chunks(url: str, request: dict[str, Any], session: str = "") -> Generator[Any, None, None]:
    """A streamed chat completion. Raises unless it ends properly. The last chunk holds the usage."""
    body = {**request, "stream": True, "stream_options": {"include_usage": True}}
    with call(f"{url}/v1/chat/completions", body, session) as response:
        for line in response:
            if line == b"data: [DONE]\n":
                return
            if line.startswith(b"data: ") and line.endswith(b"\n"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise HTTPException(chunk["error"])
                yield chunk
    raise HTTPException("the stream ended early")


def wait_until(condition: Callable[[], object], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


@contextmanager
def launch(*command: str) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env={**os.environ, "FULMAR_API_KEY": KEY})

        def addresses() -> list[str]:
            text = Path(log.name).read_text()
            assert process.poll() is None, text
            return re.findall(r" at (http://\S+)\n", text)

        try:
            wait_until(addresses, seconds=600)
            yield Server(addresses()[0], process)
        finally:
            process.kill()
            process.wait()


@contextmanager
def serve(model: str, *options: str) -> Iterator[Server]:
    with launch(FULMAR, "serve", model, "--port", "0", *options) as server:
        yield server

#!/usr/bin/env python3
"""Times whole processes that load or quantise GGUF files, by turns with llama.cpp's, as a Markdown table.

    python scripts/time_files.py load --llama-cpp DIR MODEL.gguf ...
    python scripts/time_files.py quantise --llama-cpp DIR BF16.gguf ...

Loading ends with the first token, or with a longer reply. Quantising ends when the new file is on disk.
A first round, which brings the file into the system's cache, does not count.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from matrix import run

Side = Callable[[], object]


def load(options: argparse.Namespace, model: Path, tokens: str, _: Path) -> tuple[Side, Side]:
    ours = ["run", model, "Hi", "--raw", "--max-tokens", tokens, "--ignore-eos", "--draft", "off"]
    sizes = ["-p", 1, "-n", 0] if tokens == "1" else ["-p", 0, "-n", tokens]
    theirs = ["-m", model, *sizes, "-r", 1, "--no-warmup", "-ngl", 0, "-t", options.threads]
    return (
        partial(run, options.fulmar, *ours, "--device", "cpu", "--threads", options.threads),
        partial(run, options.llama_cpp / "llama-bench", *theirs),
    )


def quantise(options: argparse.Namespace, model: Path, name: str, out: Path) -> tuple[Side, Side]:
    def theirs() -> None:
        run(options.llama_cpp / "llama-quantize", model, out, name, options.threads)
        with out.open("rb") as file:
            os.fsync(file.fileno())

    return partial(run, options.fulmar, "convert", model, out, "--quantize", name), theirs


def cell(options: argparse.Namespace, model: Path, column: str, out: Path) -> str:
    ours: list[float] = []
    theirs: list[float] = []
    work = load if options.work == "load" else quantise
    sides = list(zip((ours, theirs), work(options, model, column, out), strict=True))
    for _ in range(1 + options.rounds):
        for seconds, side in sides:
            start = time.perf_counter()
            side()
            seconds.append(time.perf_counter() - start)
            out.unlink(missing_ok=True)
        sides.reverse()
    return f"{statistics.median(ours[1:]):.2f} ({statistics.median(theirs[1:]):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["load", "quantise"])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--fulmar", default="target/release/fulmar")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", required=True, help="built natively")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="`fulmar convert` uses all")
    parser.add_argument("--tokens", default="1,32", help="the replies to load for")
    parser.add_argument("--formats", default="Q8_0,Q4_K_M,Q4_0", help="what to quantise to")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    columns = (options.tokens if options.work == "load" else options.formats).split(",")
    print(f"| Seconds (llama.cpp's) | {' | '.join(columns)} |")
    print("|---" * (1 + len(columns)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            cells = [cell(options, model, column, Path(folder, "out.gguf")) for column in columns]
            print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

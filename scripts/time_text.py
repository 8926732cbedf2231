"""Times tokenising beside Hugging Face's tokenizers and llama.cpp, and the masks of JSON schemas.

Needs `llama-cpp-python` and what check_text.py needs. Exits with 1 if the counts of tokens differ.

    python scripts/time_text.py LLAMA_CPP_SOURCE
"""

import argparse
import json
import random
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llama_cpp import Llama
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from check_load import RECORD, prose
from check_text import ROOT, Fulmar, read_vocabulary

QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def texts() -> dict[str, str]:
    """This project's own docs and code."""
    paths = sorted(ROOT.glob("docs/*.md")) + sorted(ROOT.glob("crates/*/src/**/*.rs"))
    whole = "".join(path.read_text() for path in paths)
    whole = re.sub(r"[^\n -~]|[<\[]", "", whole)
    return {
        "1 kB": whole[:1000],
        "1 MB": whole[:1_000_000],
        "1 MB run": (2 * re.sub("[^a-z]", "", whole))[:1_000_000],
    }


def hugging_face(vocabulary: dict[str, Any]) -> Any:
    """Qwen's tokenizer, as its tokenizer.json describes it."""
    merges = [tuple(merge.split(" ")) for merge in vocabulary["merges"]]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(vocabulary["tokens"])}, merges))
    split = pre_tokenizers.Split(Regex(QWEN2), "isolated")
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, bytewise])
    return tokenizer


def timed(encode: Callable[[str], Any], text: str) -> tuple[int, float]:
    start = time.perf_counter()
    return len(encode(text)), time.perf_counter() - start


def time_encoding(fulmar: Fulmar, path: Path, vocabulary: dict[str, Any]) -> bool:
    llama = Llama(str(path), vocab_only=True, verbose=False)

    # Fulmar and Hugging Face's library remember the words that they have seen, so each run loads afresh.
    def ours(text: str) -> Any:
        fulmar.load(gguf=vocabulary)
        return fulmar.ask(time_encode=text)

    encoders: dict[str, Callable[[str], Any]] = {
        "Fulmar": ours,
        "llama.cpp": lambda text: timed(lambda text: llama.tokenize(text.encode(), add_bos=False), text),
    }
    if vocabulary.get("pre") == "qwen2":
        encoders["tokenizers"] = lambda text: timed(hugging_face(vocabulary).encode, text)
    agree = True
    for name, text in texts().items():
        counts, seconds = zip(*(zip(*(encode(text) for encode in encoders.values())) for _ in range(3)))
        medians = (
            f"{peer} {statistics.median(runs) * 1000:.3f}" for peer, runs in zip(encoders, zip(*seconds))
        )
        print(f"  {name}, {counts[0]} tokens, ms: {', '.join(medians)}", flush=True)
        agree &= len(set(counts[0])) == 1
    return agree


def time_masks(fulmar: Fulmar) -> None:
    chance = random.Random(1)
    birds = [{"name": prose(chance, 4), "age": chance.randrange(150), "kind": "gull"} for _ in range(50)]
    for name, schema, value in [
        ("any object", {"type": "object"}, {"birds": birds}),
        ("strings", {"type": "array", "items": {"type": "string"}}, [prose(chance, 100) for _ in range(10)]),
        ("records", {"type": "array", "items": RECORD}, birds),
    ]:
        answer = fulmar.ask(time_masks={"schema": schema, "text": json.dumps(value)})
        if isinstance(answer, ValueError):
            raise answer
        index, compiling, tokens = answer
        print(
            f"  {name}: index {index * 1000:.0f} ms, compile {compiling * 1000:.1f} ms; µs a token: median "
            f"{statistics.median(tokens) * 1e6:.0f}, mean {statistics.mean(tokens) * 1e6:.0f}, most {max(tokens) * 1e6:.0f}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a llama.cpp source tree, for its vocabularies")
    parser.add_argument("--vocabularies", nargs="+", default=["qwen2", "gemma-4", "llama-spm"])
    parser.add_argument("--inspect", type=Path, help="the built `inspect` example")
    options = parser.parse_args()
    fulmar, agree = Fulmar(options.inspect), True
    for name in options.vocabularies:
        path = options.llama_cpp / "models" / f"ggml-vocab-{name}.gguf"
        vocabulary = read_vocabulary(path)
        print(f"{name}, {len(vocabulary['tokens']):,} tokens, {fulmar.load(gguf=vocabulary)}")
        agree &= time_encoding(fulmar, path, vocabulary)
        if not vocabulary.get("scores") or vocabulary.get("merges"):
            time_masks(fulmar)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())

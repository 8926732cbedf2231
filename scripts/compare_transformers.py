"""Compares `fulmar run` on a real model with transformers in f32.

Prompt ids must be equal. Greedy tokens must be equal up to the first near-tie: a position where
transformers itself gives Fulmar's token a logit within --tie of its best. Exits with 1 otherwise.
--logprobs also measures how far the five best log-probabilities at each position are from transformers'.

    cargo build --release
    python scripts/compare_transformers.py --device cpu --device vulkan

Needs torch and transformers, and downloads the model.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from serving import launch, whole

PROMPTS = [
    "Hi",
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Explain in two sentences why the sky is blue.",
    "Übersetze ins Englische: Der Eissturmvogel fliegt übers Meer. 🐦",
    "Summarise this: " + "Fulmars are seabirds of the northern oceans that nest on cliffs. " * 12,
]


def run(options: argparse.Namespace, device: str, prompt: str) -> Any:
    command = [options.fulmar, "run", options.model, "-", "--json", "--device", device]
    command += ["--temperature", "0", "--repetition-penalty", "1", "--max-tokens", str(options.tokens)]
    return json.loads(
        subprocess.run(command, input=prompt.encode(), stdout=subprocess.PIPE, check=True).stdout
    )


def follow(model: Any, prompt: list[int], reply: list[int]) -> Any:
    """One pass over the reply gives transformers' logits at each position."""
    with torch.inference_mode():
        return model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]


def judge(logits: Any, reply: list[int], tie: float) -> tuple[bool, str]:
    gaps = (logits.max(dim=1).values - logits[range(len(reply)), reply]).tolist()
    for position, gap in enumerate(gaps):
        if gap > 0:
            return gap <= tie, f"{position} of {len(reply)} tokens equal, then a logit gap of {gap:.3f}"
    return True, f"all {len(reply)} tokens equal"


def logprob_errors(options: argparse.Namespace, device: str, logits: dict[str, Any]) -> str:
    """The server gives each prompt the same reply as `run` did, with its log-probabilities."""
    request = {"temperature": 0, "repetition_penalty": 1, "max_tokens": options.tokens}
    request |= {"logprobs": True, "top_logprobs": 5}
    errors = []
    with launch(str(options.fulmar), "serve", options.model, "--port", "0", "--device", device) as server:
        for prompt, expected in logits.items():
            (choice,) = whole(server.url, {**request, "messages": [{"role": "user", "content": prompt}]})[
                "choices"
            ]
            best = [
                [top["logprob"] for top in token["top_logprobs"]] for token in choice["logprobs"]["content"]
            ]
            errors.append(torch.tensor(best) - expected[: len(best)].log_softmax(dim=1).topk(5).values)
    sizes = torch.cat(errors).abs()
    return f"log-probabilities differ by {sizes.mean():.4f} on average, {sizes.median():.4f} in the median"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--fulmar", default=Path(__file__).resolve().parent.parent / "target/release/fulmar")
    parser.add_argument("--device", action="append", help="may be repeated; the default is cpu")
    parser.add_argument("--tokens", type=int, default=64, help="the longest reply")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="use only the first few")
    parser.add_argument("--tie", type=float, default=0.1, help="the largest logit gap of a near-tie")
    parser.add_argument("--logprobs", action="store_true", help="also measure their error")
    options = parser.parse_args()

    # AutoTokenizer may replace the pre-tokenizer that tokenizer.json names with its own class's.
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    failures = 0
    for device in options.device or ["cpu"]:
        logits = {}
        for prompt in PROMPTS[: options.prompts]:
            chat = [{"role": "user", "content": prompt}]
            expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            result = run(options, device, prompt)
            if result["prompt_token_ids"] == expected:
                logits[prompt] = follow(model, expected, result["token_ids"])
                passed, verdict = judge(logits[prompt], result["token_ids"], options.tie)
            else:
                passed, verdict = False, f"prompt ids {result['prompt_token_ids']} are not {expected}"
            failures += not passed
            print(
                f"{'ok' if passed else 'FAILED':6} {result['device']}  {prompt[:30]!r:34} {verdict}",
                flush=True,
            )
        if options.logprobs and logits:
            print(logprob_errors(options, device, logits), flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

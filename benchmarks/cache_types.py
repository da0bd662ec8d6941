"""What each type of the KV cache costs in accuracy, against Transformers in float32.

The figures are over every position of a text: the mean KL divergence over the whole vocabulary, the
mean error in the logprob of the token that comes next, and the perplexity.
"""

import argparse
from pathlib import Path

import torch
from accuracy import playhead_logits, transformers_logits
from transformers import AutoTokenizer

from playhead import Settings

# --kv-cache-dtype, and --dtype. With float32, the cache is all that is rounded.
CASES = [
    *((cache, "float32") for cache in ("float32", "float16", "bfloat16", "fp8_e4m3")),
    *((cache, "auto") for cache in ("float16", "bfloat16", "fp8_e4m3")),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pieces", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024, help="in a piece")
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig")[: 16 * args.tokens * args.pieces]
    ids = AutoTokenizer.from_pretrained(args.model)(text).input_ids
    starts = range(0, len(ids) - args.tokens + 1, args.tokens)[: args.pieces]
    pieces = [ids[start : start + args.tokens] for start in starts]
    targets = torch.tensor([token for piece in pieces for token in piece[1:]])[:, None]
    expected = transformers_logits(args.model, torch.float32, pieces).log_softmax(-1)

    def report(name: str, logits: torch.Tensor) -> None:
        found = logits.log_softmax(-1)
        perplexity = found.gather(1, targets).mean().neg().exp()
        gaps = found.neg_().add_(expected)
        error = gaps.gather(1, targets).abs().mean()
        divergence = gaps.mul_(expected.exp()).sum(-1).mean()
        print(f"{name:<44}{divergence:10.6f}{error:15.4f}{perplexity:12.3f}", flush=True)

    print(f"{f'{len(targets):,} positions':<44}{'Mean KL':>10}{'Logprob error':>15}  Perplexity")
    report("Transformers in bfloat16", transformers_logits(args.model, torch.bfloat16, pieces))
    for cache, dtype in CASES:
        settings = Settings(
            backend="cpu", max_total_tokens=2 * args.tokens, kv_cache_dtype=cache, dtype=dtype
        )
        logits = playhead_logits(args.model, settings, pieces)
        report(f"--kv-cache-dtype {cache} --dtype {dtype}", logits)


if __name__ == "__main__":
    main()

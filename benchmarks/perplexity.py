"""Perplexity on a text file, as stored and at each precision that Playhead quantises to.

The text is cut into pieces of 512 tokens and the second half of each is scored, as
`llama-perplexity` does, so the two can be compared.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

from playhead import Engine, SamplingParams, Settings

PIECE = 512


def perplexity(model: str, quantization: str, text: str, pieces: int) -> float:
    with Engine(model, Settings(quantization=quantization, max_total_tokens=4096)) as engine:
        ids = engine.core.served_model.tokenizer.encode(text, add_special_tokens=True)
        prompts = [ids[i : i + PIECE] for i in range(0, len(ids) - PIECE + 1, PIECE)][:pieces]
        replies = engine.generate_many(prompts, SamplingParams(max_tokens=0, score_prompt=True))
    scored = (token for reply in replies for token in reply.choices[0].prompt_scores[PIECE // 2 :])
    return math.exp(-fmean(token.logprob for token in scored))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--pieces", type=int, default=24)
    args = parser.parse_args()
    text, stored = args.text.read_text("utf-8-sig"), None
    for quantization in ("auto", "int8", "int4"):
        found = perplexity(args.model, quantization, text, args.pieces)
        stored = stored or found
        print(f"{quantization:<5}{found:8.3f}{found / stored - 1:+8.1%}", flush=True)


if __name__ == "__main__":
    main()

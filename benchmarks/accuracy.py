"""How far each arithmetic is from Transformers in float32, beside Transformers in bfloat16.

Both figures are means over the positions of a text: the KL divergence over the whole vocabulary,
and the error in the logprob of the token that comes next.
"""

import argparse
import gc
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, AutoTokenizer

from playhead import Engine, SamplingParams, Settings
from playhead.backends.contract import Recording

PIECE = 256


def pretrained(kind: Any, model: str, **options: object) -> Any:
    """Transformers dequantises a GGUF file as it loads it."""
    if model.endswith(".gguf"):
        model, options = str(Path(model).parent), options | {"gguf_file": Path(model).name}
    return kind.from_pretrained(model, **options)


class Cast(torch.nn.Module):
    """Gives a weight another type each time that it is used, so that no wide copy is kept."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.dtype)


@torch.no_grad()
def transformers_logits(model: str, dtype: torch.dtype, pieces: list[list[int]]) -> torch.Tensor:
    stored = torch.float32 if model.endswith(".gguf") else "auto"
    loaded = pretrained(AutoModelForCausalLM, model, dtype=stored).eval()
    for module in [*loaded.modules()]:
        for name, _ in [*module.named_parameters(recurse=False)]:
            register_parametrization(module, name, Cast(dtype), unsafe=True)
    return torch.cat([loaded(torch.tensor([ids])).logits[0, :-1].float() for ids in pieces])


def playhead_logits(model: str, settings: Settings, pieces: list[list[int]]) -> torch.Tensor:
    """Copies the logits out of the arena after each replay of the head: no API returns them all."""
    rows = []
    gc.collect()  # The last model's weights.
    with Engine(model, settings) as engine:
        program, layout = engine.core.model.runner.program, engine.core.model.plan.layout
        place = layout.arena.places[layout.graph.head[-1].inputs[0]]
        logits = program.arena[place.offset : place.end].reshape(place.rows, place.width)

        def play(recording: Recording, eager: bool) -> None:
            recording.replay()
            if recording is program.head:
                rows.append(torch.tensor(logits[: program.buffers.counts[2], : layout.graph.vocab]))

        with mock.patch("playhead.runtime.runner.play", play):
            for ids in pieces:
                engine.generate(ids, SamplingParams(max_tokens=0, score_prompt=True))
    return torch.cat(rows)


def report(name: str, logits: torch.Tensor, expected: torch.Tensor, targets: torch.Tensor) -> None:
    gaps = expected - logits.log_softmax(-1)
    divergence = (expected.exp() * gaps).sum(-1).mean()
    error = gaps.gather(1, targets[:, None]).abs().mean()
    print(f"{name:<48}{divergence:10.6f}{error:15.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pieces", type=int, default=4, help=f"of {PIECE} tokens")
    parser.add_argument("--cpu-kernels", nargs="+", default=[None])
    parser.add_argument("--dtype", nargs="+", default=["auto", "float32"])
    parser.add_argument("--quantization", nargs="+", default=["auto"])
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig")[: 16 * PIECE * args.pieces]
    ids = pretrained(AutoTokenizer, args.model)(text).input_ids
    pieces = [ids[i : i + PIECE] for i in range(0, len(ids) - PIECE + 1, PIECE)][: args.pieces]
    targets = torch.tensor([token for piece in pieces for token in piece[1:]])

    expected = transformers_logits(args.model, torch.float32, pieces).log_softmax(-1)
    print(f"{f'{len(targets):,} positions':<48}{'Mean KL':>10}{'Logprob error':>15}")
    narrow = transformers_logits(args.model, torch.bfloat16, pieces)
    report("Transformers in bfloat16", narrow, expected, targets)
    for quantization in args.quantization:
        for dtype in args.dtype:
            for kernels in args.cpu_kernels:
                given = {"quantization": quantization, "dtype": dtype, "cpu_kernels": kernels}
                settings = Settings(backend="cpu", max_total_tokens=2 * PIECE, **given)
                name = f"weights {quantization}, --dtype {dtype}" + f", {kernels}" * bool(kernels)
                report(name, playhead_logits(args.model, settings, pieces), expected, targets)


if __name__ == "__main__":
    main()

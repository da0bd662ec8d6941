"""SmolVLM on trained weights: its error, what an image costs, and what it costs another stream.

python benchmarks/images.py
"""

import argparse
import resource
import threading
import time
from itertools import pairwise
from statistics import median
from typing import Any

from PIL import Image as Pillow
from PIL import ImageDraw

from playhead import Completion, Engine, Image, SamplingParams, Settings
from playhead.progress import format_bytes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What word is written in the image?"
GREEDY = SamplingParams(max_tokens=12, temperature=0, top_logprobs=5)


def sign(word: str) -> Pillow.Image:
    picture = Pillow.new("RGB", (1200, 900), "white")
    ImageDraw.Draw(picture).text((600, 450), word, "red", anchor="mm", font_size=260)
    return picture


def turn(image: object) -> list[Any]:
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": content}]


def ask(engine: Engine, word: str, label: str) -> Completion:
    started = time.monotonic()
    reply = engine.chat(turn(Image(sign(word))), GREEDY)
    counts = f"{reply.cached_tokens} of {len(reply.prompt_ids)} tokens cached"
    print(f"{label}: {time.monotonic() - started:.2f} s, {counts}, {reply.text!r}")
    return reply


def print_gaps(engine: Engine, label: str, until: threading.Event) -> None:
    """Streams text, and prints the time between its tokens."""
    times = []
    with engine.stream(
        "Once upon a time", SamplingParams(max_tokens=4000, ignore_eos=True)
    ) as stream:
        for _ in stream:
            times.append(time.monotonic())
            if until.is_set() and len(times) > 40:
                break
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    print(f"A stream {label}: {median(gaps):.0f} ms between tokens, and at most {max(gaps):.0f}")


def print_error(reply: Completion, word: str, size: dict[str, int]) -> None:
    import torch
    import transformers

    library: Any = transformers
    processor = library.AutoProcessor.from_pretrained(MODEL, size=size)
    model = library.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    text = processor.apply_chat_template(turn(None), add_generation_prompt=True)
    inputs = processor(images=[[sign(word)]], text=[text], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == reply.prompt_ids
    tokens = reply.choices[0].tokens
    ids = torch.tensor([[*reply.prompt_ids, *(token.id for token in tokens[:-1])]])
    started = time.monotonic()
    with torch.inference_mode():
        logits = model(ids, pixel_values=inputs["pixel_values"], logits_to_keep=len(tokens)).logits
    print(f"Transformers in float32, for the prompt alone: {time.monotonic() - started:.2f} s")
    rows = zip(logits[0].log_softmax(-1).tolist(), tokens, strict=True)
    error = max(abs(row[id] - logprob) for row, token in rows for id, logprob in token.top)
    print(f"Largest error of the top 5 logprobs: {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edge", type=int, default=1024, help="the model's own is 2048")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    size = {"longest_edge": args.edge}
    changes: Any = {"size": size}
    settings = Settings(dtype=args.dtype, mm_processor_kwargs=changes, max_total_tokens=8192)
    with Engine(MODEL, settings) as engine:
        done = threading.Event()
        done.set()
        print_gaps(engine, "alone", done)
        done.clear()
        beside = threading.Thread(target=print_gaps, args=(engine, "beside it", done))
        beside.start()
        ask(engine, "OPEN", "The first image, which loads the tower, beside a stream")
        done.set()
        beside.join()
        reply = ask(engine, "STOP", "A new image")
        ask(engine, "STOP", "The same again")
        planned = engine.core.model.plan.memory.vision_tower
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
    print(f"The tower's process took {format_bytes(peak)}, of {format_bytes(planned)} planned")
    print_error(reply, "STOP", size)


if __name__ == "__main__":
    main()

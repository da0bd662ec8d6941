"""Texts a second for an embedding model, beside sentence-transformers, ONNX Runtime and llama.cpp.

The texts have mixed lengths, as a retrieval application's do. Each engine is timed from strings to
vectors, on every core. Peers that pad get the texts sorted by length, at their best batch size.
"""

import argparse
import base64
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from llama_cpp import LlamaCpp
from tokenizers import Tokenizer

from playhead import Engine, Settings
from playhead.checkpoint.tensors import Array
from playhead.runtime.plan.host import read_host

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES = (4, 16, 32)
CORES = read_host().cores
Embed = Callable[[list[str]], Array]
Variants = Iterator[tuple[str, Embed]]


def mixed_texts(count: int) -> list[str]:
    """Returns runs of the licence's words, of 3 to 160 each, and most of them short."""
    words, chance = (Path(__file__).parents[1] / "LICENSE").read_text().split(), random.Random(0)
    lengths = [max(3, min(160, round(chance.lognormvariate(3.4, 0.9)))) for _ in range(count)]
    starts = [chance.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start:][:n]) for start, n in zip(starts, lengths, strict=True)]


def playhead(**settings: Any) -> Variants:
    with Engine(MODEL, Settings(**settings)) as engine:
        yield "", engine.embed


def sentence_transformers() -> Variants:
    import_module("torch").set_num_threads(CORES)
    model = import_module("sentence_transformers").SentenceTransformer(MODEL, device="cpu")
    for size in BATCH_SIZES:
        yield f"batches of {size}", partial(model.encode, batch_size=size)


def onnx_runtime(folder: Path) -> Variants:
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = runtime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = _tokenizer(folder)

    def embed(size: int, texts: list[str]) -> Array:
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([*map(len, encoded)]), dict[int, Array]()
        for rows in np.split(order, range(size, len(texts), size)):
            ids = np.zeros((len(rows), len(encoded[rows[-1]])), np.int64)
            for place, row in enumerate(rows):
                ids[place, : len(encoded[row])] = encoded[row]
            mask = (ids > 0).astype(np.int64)
            given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums = mask[:, None].astype(np.float32) @ session.run(None, given)[0]
            vectors |= dict(zip(rows, sums[:, 0], strict=True))
        return np.array([vectors[row] for row in range(len(texts))])

    for size in BATCH_SIZES:
        yield f"batches of {size}", partial(embed, size)


def playhead_server() -> Variants:
    with _served([sys.executable, "-m", "playhead", "serve", MODEL]) as embed:
        yield "", embed


def llama_cpp(tree: Path, folder: Path, work: Path) -> Variants:
    work.mkdir(parents=True, exist_ok=True)
    for kind, slots, tokens in [("F16", 1, 512), ("F16", 8, 512), ("Q8_0", 4, 512)]:
        weights = LlamaCpp(tree, folder, work).weights(kind)
        flags = ["-t", CORES, "-np", slots, "-c", 512 * slots, "-b", tokens, "-ub", tokens]
        with _served(
            [tree / "build/bin/llama-server", "-m", weights, "--embeddings", *flags]
        ) as embed:
            yield f"{kind}, {slots} slots", embed


@contextmanager
def _served(command: list[object]) -> Iterator[Embed]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):

        def embed(texts: list[str]) -> Array:
            reply = client.post(
                "/v1/embeddings", json={"input": texts, "encoding_format": "base64"}
            )
            rows = sorted(reply.raise_for_status().json()["data"], key=lambda row: row["index"])
            return np.array([np.frombuffer(base64.b64decode(r["embedding"]), "<f4") for r in rows])

        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield embed
        finally:
            process.terminate()


def _tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def fastest(variants: Variants, texts: list[str], rounds: int) -> tuple[float, str, Array]:
    """Returns the least seconds of any variant's rounds, its name, and its normalised vectors."""
    timed = []
    for name, embed in variants:
        embed(texts[:32])
        for _ in range(rounds):
            started = time.perf_counter()
            vectors = embed(texts)
            timed.append((time.perf_counter() - started, name, vectors))
    seconds, name, vectors = min(timed, key=lambda each: each[0])
    return seconds, name, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--llama-cpp", type=Path, help="its source, with binaries in build/bin")
    parser.add_argument("--work", type=Path, default=Path("build/embeddings"), help="for its files")
    args = parser.parse_args()
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    texts = mixed_texts(args.texts)
    lengths = [len(each) for each in _tokenizer(folder).encode_batch(texts)]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all")

    engines = {
        "sentence-transformers": sentence_transformers(),
        "ONNX Runtime": onnx_runtime(folder),
        "Playhead": playhead(),
        "Playhead, --dtype float32": playhead(dtype="float32"),
        "Playhead, --quantization int8": playhead(quantization="int8"),
        "Playhead over HTTP": playhead_server(),
    }
    if args.llama_cpp:
        engines["llama.cpp over HTTP"] = llama_cpp(args.llama_cpp, folder, args.work)
    print(f"| On {CORES} cores | Texts/s | Against the first | Largest difference | Best with |")
    print("|---" * 5 + "|")
    first = None
    for label, variants in engines.items():
        seconds, name, vectors = fastest(variants, texts, args.rounds)
        first = first or (seconds, vectors)
        speed, error = (
            f"{len(texts) / seconds:.0f} | {first[0] / seconds:.2f}x",
            abs(vectors - first[1]).max(),
        )
        print(f"| {label} | {speed} | {error:.5f} | {name} |", flush=True)


if __name__ == "__main__":
    main()

"""Remakes converted/vocabularies.json: small vocabularies, and llama.cpp's ids for some texts.

python -m tests.checkpoint.gguf.tokenise LLAMA_CPP_TREE
"""

import json
import random
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from playhead.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.support.engines import wait_until
from tests.support.gguf import CONVERTED, with_vocabulary

_PIECES = [
    *(" ", " ", " ", "  ", "       ", "\n", "\n\n", "\r\n", "\t", "the", "Hello", "HTTPServer"),
    *("camelCase", "'s", "'LL", "1", "23", "45678", "\u0663", "é", "e\u0301", "aÉ", "Привет"),
    *("世界", "こん", "한국", "नमस्ते", "😀", "\u00a0", ".", "...", "!?", "(", "/", "_", "$", "。"),
    *("<s>", "</s>", "<tool>"),
]
_SPECIAL = {"<unk>": 2, "<s>": 3, "</s>": 3, "<tool>": 4}


def _texts(count, seed, pieces=_PIECES):
    chance = random.Random(seed)
    return ["".join(chance.choices(pieces, k=12)) for _ in range(count)]


def _trained(steps, size, pieces, **options):
    """BPE that has learnt from uncut texts, so that each cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = steps
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator(_texts(24, 0, pieces), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


def _vocabularies():
    plain = [piece for piece in _PIECES if piece not in _SPECIAL]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = _trained(to_bytes, 600, plain, initial_alphabet=to_bytes.alphabet())
    tokens.append("Server")  # No merge leads to it.
    kinds = [1] * len(tokens) + list(_SPECIAL.values())
    ids = {"bos_token_id": len(tokens) + 1, "eos_token_id": len(tokens) + 2}
    bpe = {"tokens": [*tokens, *_SPECIAL], "token_type": kinds, "merges": merges, **ids}

    known = [piece for piece in plain if piece not in ("😀", "\t")]  # These fall back to bytes.
    tokens, merges = _trained(pre_tokenizers.Metaspace("▁", "never", False), 260, known)
    scores = [-1e9 if not token.strip("▁") else -float(i) for i, token in enumerate(tokens)]
    pieces = {
        "tokens": [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *tokens],
        "token_type": [*_SPECIAL.values(), *[6] * 256, *[1] * len(tokens)],
        "scores": [0.0] * (len(_SPECIAL) + 256) + scores,
        "merges": merges,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return {"bpe": bpe, "pieces": pieces}


def _llama_cpp_ids(tree, path, texts):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [f"{tree}/build/bin/llama-server", "-m", path, "-t", "1", "-c", "256", "--no-warmup"]
    address = ["--host", "127.0.0.1", "--port", str(port), "--log-disable"]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)

    def is_up():
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    with subprocess.Popen([*command, *address]) as server, client:
        try:
            wait_until(is_up)
            bodies = ({"content": text, "add_special": True} for text in texts)
            return [client.post("/tokenize", json=body).json()["tokens"] for body in bodies]
        finally:
            server.terminate()


def main(tree):
    vocabularies, texts = _vocabularies(), _texts(24, 1)
    names = {each: name for name, each in reversed(PRE_TOKENIZERS.items())}.values()
    cases = [("bpe", {"model": "gpt2", "pre": name}) for name in names]
    cases += [("pieces", {"model": "llama", "add_space_prefix": each}) for each in (None, False)]
    cases += [("pieces", {"model": "gemma4"})]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for vocabulary, keys in cases:
            path = with_vocabulary(Path(folder, "model.gguf"), vocabularies[vocabulary] | keys)
            results.append([vocabulary, keys, _llama_cpp_ids(tree, path, texts)])
    content = {"vocabularies": vocabularies, "texts": texts, "cases": results}
    (CONVERTED / "vocabularies.json").write_text(json.dumps(content, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])

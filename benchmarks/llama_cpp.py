"""A natively built llama.cpp, with the same model and adapters in its own format."""

import json
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from playhead.cli.bench.workloads import Workload
from playhead.runtime.plan.host import read_host

_ORDINARY_TOKEN, _CONTROL_TOKEN, _ADDED_TOKEN = 1, 3, 4  # As GGUF numbers them.


@dataclass(frozen=True)
class LlamaCpp:
    tree: Path  # Its source, with binaries in build/bin.
    model: Path
    work: Path
    convert_flags: tuple[str, ...] = ()  # For the model.

    def weights(self, kind: str) -> Path:
        path = self.work / f"model-{kind}.gguf"
        if path.exists():
            return path
        if kind in ("F16", "BF16"):
            self._convert("convert_hf_to_gguf.py", self.model, path, kind, *self.convert_flags)
        else:
            _run(self.tree / "build/bin/llama-quantize", self.weights("F16"), path, kind)
        return path

    def server(self, kind: str, adapters: list[Path], workloads: list[Workload]) -> list[str]:
        longest = max(w.prefix_tokens + w.input_tokens + w.output_tokens for w in workloads)
        slots = max(workload.clients for workload in workloads)
        command = [self.tree / "build/bin/llama-server", "-m", self.weights(kind)]
        flags = ["-t", read_host().cores, "-np", slots, "-c", slots * (longest + 511)]
        if adapters:
            flags += ["--lora", ",".join(map(self._adapter, adapters)), "--lora-init-without-apply"]
        return [*map(str, command), *map(str, flags)]

    def write_tokenizer(self, vocabulary: str) -> None:
        """Gives the model a byte-level tokenizer from llama.cpp's tests, which its converter knows.

        The words are split by the class that goes with the model's type, or else as GPT-2's are.
        """
        sys.path.append(str(self.tree / "gguf-py"))
        path = self.tree / f"models/ggml-vocab-{vocabulary}.gguf"
        fields = import_module("gguf").GGUFReader(path).fields
        tokens, kinds, merges, end = (
            fields[f"tokenizer.ggml.{name}"].contents()
            for name in ("tokens", "token_type", "merges", "eos_token_id")
        )
        vocab = {token: id for id, token in enumerate(tokens) if kinds[id] == _ORDINARY_TOKEN}
        tokenizer = Tokenizer(models.BPE(vocab, [tuple(pair.split(" ")) for pair in merges]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        for token, kind in zip(tokens, kinds, strict=True):
            if kind in (_CONTROL_TOKEN, _ADDED_TOKEN):
                special = kind == _CONTROL_TOKEN
                tokenizer.add_tokens([AddedToken(token, special=special, normalized=False)])
        tokenizer.save(str(self.model / "tokenizer.json"))
        (self.model / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokens[end]}))

    def _adapter(self, folder: Path) -> str:
        path = folder.with_suffix(".gguf")
        if not path.exists():
            self._convert("convert_lora_to_gguf.py", folder, path, "F16", "--base", self.model)
        return str(path)

    def _convert(self, script: str, source: Path, target: Path, kind: str, *flags: object) -> None:
        outputs = ["--outtype", kind.lower(), "--outfile", target]
        _run(sys.executable, self.tree / script, source, *outputs, *flags)


def _run(*command: object) -> None:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)

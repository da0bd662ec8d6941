"""A natively built llama.cpp, with the same model and adapters in its own format."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from playhead.cli.bench.workloads import Workload
from playhead.runtime.plan.host import read_host


@dataclass(frozen=True)
class LlamaCpp:
    tree: Path  # Its source, with binaries in build/bin.
    model: Path
    work: Path

    def weights(self, kind: str) -> Path:
        path = self.work / f"model-{kind}.gguf"
        if path.exists():
            return path
        if kind == "F16":
            self._convert("convert_hf_to_gguf.py", self.model, path)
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

    def _adapter(self, folder: Path) -> str:
        path = folder.with_suffix(".gguf")
        if not path.exists():
            self._convert("convert_lora_to_gguf.py", folder, path, "--base", self.model)
        return str(path)

    def _convert(self, script: str, source: Path, target: Path, *flags: object) -> None:
        _run(
            sys.executable,
            self.tree / script,
            source,
            "--outtype",
            "f16",
            "--outfile",
            target,
            *flags,
        )


def _run(*command: object) -> None:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)

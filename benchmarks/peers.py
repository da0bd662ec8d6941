"""Playhead against llama.cpp, and OpenVINO GenAI if asked, on the same cores in one run."""

import argparse
import json
import subprocess
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import median

from launch import MODEL, VOCAB, launch, playhead
from llama_cpp import LlamaCpp
from random_adapters import lora_flags, write_adapters
from rich.console import Console

from playhead.checkpoint.locate import open_folder
from playhead.cli.bench.chart import as_svg
from playhead.cli.bench.measure import Result, compare
from playhead.cli.bench.report import as_table
from playhead.cli.bench.workloads import WORKLOADS, Workload, make_calls
from playhead.progress import progress_bar

# Playhead's name for each precision, its flag, and llama.cpp's name.
PRECISIONS = {"bf16": ("auto", "F16"), "int4": ("int4", "Q4_0")}
GGUF_TYPES = ("Q4_K_M", "Q8_0")  # With these precisions, both servers read the same file.
COMPARED = ["single", "prefill", "batch", "tenants"]
# Its figure is the time between tokens.
LONG = Workload("long", clients=1, requests=1, input_tokens=4096, output_tokens=64)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source tree, built in build/")
    parser.add_argument("--openvino", metavar="PYTHON", help="one that has openvino-genai")
    parser.add_argument("--openvino-float32", action="store_true", help="also run it in float32")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workload", nargs="+", choices=[*WORKLOADS, "long"], default=COMPARED)
    parser.add_argument(
        "--precision", nargs="+", choices=[*PRECISIONS, *GGUF_TYPES], default=PRECISIONS
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--work", type=Path, default="build/peers", help="keeps converted files")
    parser.add_argument("--chart", type=Path)
    return parser.parse_args()


def run_openvino(
    python: str, arguments: list[str], name: str, workloads: list[Workload], runs: int
) -> list[Result]:
    results = []
    for workload in workloads:
        calls = [[*map(asdict, make_calls(workload, VOCAB, str(run)))] for run in range(runs)]
        command = [python, str(Path(__file__).with_name("openvino_peer.py")), *arguments]
        done = subprocess.run(
            command, input=json.dumps(calls), stdout=subprocess.PIPE, text=True, check=True
        )
        each = workload.input_tokens if workload.counts_prompts else workload.output_tokens
        rates = [each * workload.requests / s for s in json.loads(done.stdout.splitlines()[-1])]
        counts = "prompt" if workload.counts_prompts else "output"
        results.append(Result(workload.name, name, counts, median(rates), rates, {}, {}, 0))
    return results


def main() -> None:
    args = parse_arguments()
    workloads = [(WORKLOADS | {"long": LONG})[name] for name in args.workload]
    folder = open_folder(args.model)
    for file in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        folder.find(file)
    work = args.work.resolve() / Path(args.model).name
    work.mkdir(parents=True, exist_ok=True)
    llama = LlamaCpp(args.llama_cpp, folder.path, work)
    adapters = write_adapters(args.model, work, max(workload.adapters for workload in workloads))

    everything: list[Result] = []
    for precision in args.precision:
        flag, kind = PRECISIONS.get(precision, ("gguf", precision))
        model = str(llama.weights(kind)) if precision in GGUF_TYPES else args.model
        flags = ["--quantization", flag, *(lora_flags(adapters) if adapters else [])]
        commands = {
            f"Playhead {precision}": playhead(model, *flags),
            f"llama.cpp {kind}": llama.server(kind, adapters, workloads),
        }
        requests = len(commands) * args.runs * sum(workload.requests for workload in workloads)
        with ExitStack() as servers, progress_bar(precision, requests) as advance:
            targets = [servers.enter_context(launch(*named)).target for named in commands.items()]
            results = compare(targets, workloads, args.runs, VOCAB, advance)
        if args.openvino:
            plain = [w for w in workloads if w.name in ("single", "prefill", "batch")]
            hints = [[], ["f32"]] if precision == "bf16" and args.openvino_float32 else [[]]
            for hint in hints:
                arguments, name = (
                    [str(llama.weights(kind)), *hint],
                    " ".join(["OpenVINO", kind, *hint]),
                )
                results[:0] = run_openvino(args.openvino, arguments, name, plain, args.runs)
        Console(width=110).print(as_table(results))
        everything += [result for result in results if not result.server.startswith("OpenVINO")]
    if args.chart:
        args.chart.write_text(as_svg(everything, f"{Path(args.model).name}, over HTTP"))


if __name__ == "__main__":
    main()

"""Times OpenVINO GenAI in process, since it has no server. `peers.py` runs this.

It reads a JSON list of runs, each a list of calls, and prints the seconds that each run took.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def seconds(pipeline: Any, calls: list[dict[str, Any]]) -> float:
    prompts = [openvino.Tensor(np.array([call["prompt"]], np.int64)) for call in calls]
    lengths = [call["output_tokens"] for call in calls]
    configs = [genai.GenerationConfig(max_new_tokens=n, ignore_eos=True) for n in lengths]
    started = time.perf_counter()
    results = pipeline.generate(prompts, configs)
    if [len(result.m_generation_ids[0]) for result in results] != lengths:
        sys.exit("OpenVINO did not write the tokens that it was asked for")
    return time.perf_counter() - started


def main() -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512
    # Left alone, it computes in bfloat16 on a CPU that has instructions for that.
    precision = {"INFERENCE_PRECISION_HINT": sys.argv[2]} if sys.argv[2:] else {}
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", precision)
    seconds(pipeline, [{"prompt": [1000] * 16, "output_tokens": 4}])
    print(json.dumps([seconds(pipeline, calls) for calls in json.load(sys.stdin)]))


if __name__ == "__main__":
    main()

"""The published launch lines of the newer families, planned with their models' released sizes."""

import json
import re
import shlex
from pathlib import Path

import pytest

from playhead.cli.main import main
from tests.models import test_published_sizes as sizes
from tests.support.releases import DEEPSEEK_V4_FLASH, DEEPSEEK_V32, GLM_5_2, GLM_5_3_FLASH

LINES = [
    line
    for line in Path(__file__).with_name("launch_lines.txt").read_text().splitlines()
    if line and not line.startswith("#")
]
MOST_EXPERTS = 32  # A plan's time grows with their number, and nothing else here depends on it.

GLM_4_7 = sizes.GLM_AIR | {"num_hidden_layers": 92, "hidden_size": 5120, "use_qk_norm": True}
GLM_4_7 |= {"intermediate_size": 12288, "moe_intermediate_size": 1536, "n_routed_experts": 160}
GPT_OSS = sizes.GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}
GPT_OSS_120B = GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128}
GPT_OSS_120B |= {"layer_types": ["sliding_attention", "full_attention"] * 18}
MINISTRAL = sizes.DEVSTRAL | {"intermediate_size": 16384}
E4B = {"num_kv_shared_layers": 18, "hidden_size_per_layer_input": 256}
PUBLISHED = {name: config for name, (config, _) in sizes.PUBLISHED.items()}

# The first part of a model's name that is found here gives its config.
CONFIGS = {
    "Glimmer-30B-assistant": {"architectures": ["MuseGlimmerAssistantModel"], "block_size": 16},
    "GLM-5.3-Flash": GLM_5_3_FLASH,
    "GLM-5": GLM_5_2,
    "GLM-4.7": GLM_4_7,
    "DeepSeek-V3.2": DEEPSEEK_V32,
    "DeepSeek-V4-Flash": DEEPSEEK_V4_FLASH,
    "gpt-oss-20b": GPT_OSS,
    "gpt-oss-120b": GPT_OSS_120B,
    "gemma-4-E4B": sizes.gemma4(42, 2560, 10240, 8, 2, **E4B),
    "MiniMax-M2": sizes.MINIMAX,
    "Ministral-3": sizes.wrapped("Mistral3", "mistral3", MINISTRAL),
    "Muse-Glimmer": PUBLISHED["Muse-Glimmer-30B"],
    **PUBLISHED,
}
BY_CHANNEL = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
FORMATS = {
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*attn*"]},
    "Nemotron.*FP8": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
    "GLM-5-FP8": DEEPSEEK_V32["quantization_config"],
    "GLM-4.*FP8": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": BY_CHANNEL}},
        "ignore": ["lm_head"],
    },
}


def with_few_experts(config):
    counts = {"n_routed_experts", "num_local_experts", "num_experts"} & config.keys()
    config = config | {name: min(config[name], MOST_EXPERTS) for name in counts}
    if "text_config" in config:
        config["text_config"] = with_few_experts(config["text_config"])
    return config


def put_files(word):
    """Makes the file or the model's folder that a word of a line names, if it names one."""
    if word.endswith(".jinja"):
        Path(word).parent.mkdir(parents=True)
        Path(word).write_text("{{ messages[0].content }}")
    elif config := next((each for name, each in CONFIGS.items() if name in word), None):
        for pattern, format in FORMATS.items():
            if re.search(pattern, word):
                config = config | {"quantization_config": format}
        Path(word).mkdir(parents=True, exist_ok=True)
        Path(word, "config.json").write_text(json.dumps(with_few_experts(config)))


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_line_plans_unchanged_or_is_refused_with_the_way_out(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    command, _, refusal = line.partition(" => ")
    words = shlex.split(command)
    for word in words:
        put_files(word)
    status = main(["plan", *words, "--device", "cuda", "--device-memory", "288GB", "--json"])
    printed = capsys.readouterr()
    assert status == bool(refusal), printed.err
    if refusal:
        assert refusal in printed.err.splitlines()[-1]
    else:
        assert json.loads(printed.out)["cache_tokens"] > 0

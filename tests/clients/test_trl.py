"""TRL's client for vLLM, in the way that its trainers use it with a LoRA adapter."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.adapters import adapted_reference, save_adapter
from tests.support.servers import serving


def test_trls_client_samples_from_its_adapter(request, tiny, tmp_path):
    python = Path(request.config.getoption("clients")).absolute() / "bin/python"
    adapter = save_adapter(tmp_path, tiny)
    with serving(tiny, logprobs_mode="processed_logprobs", kv_cache_dtype="float32") as server:
        command = [python, Path(__file__).with_name("trl_session.py"), server.url, adapter]
        env = os.environ | {"HF_HUB_OFFLINE": "1", "NO_PROXY": "*"}
        found = json.loads(subprocess.check_output(command, env=env))

    config, sampled = found["config"], found["sampled"]
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert config["lora_config"]["max_loras"] >= 2
    assert (found["world_size"], len(found["chat"]["completion_ids"])) == (1, 2)
    reference = adapted_reference(tiny, adapter)
    for i, (ids, rows) in enumerate(
        zip(sampled["completion_ids"], sampled["logprobs"], strict=True)
    ):
        with torch.no_grad():
            logits = reference(torch.tensor([sampled["prompt_ids"][i // 2] + ids])).logits[0, 2:-1]
        expected = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
        assert [row[0] for row in rows] == pytest.approx(expected, abs=0.01)
    scored, drawn = found["scored"]["actual_logprobs"][0], sampled["logprobs"][0]
    assert [row[0] for row in scored] == pytest.approx([row[0] for row in drawn], abs=1e-4)
    assert "/update_weights_from_disk" in found["refusal"]

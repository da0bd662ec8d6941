"""`playhead adapter check`: its warnings, and the effect that it shows."""

import json
import re

import pytest
import torch

from playhead import SamplingParams
from playhead.checkpoint.folder import Folder
from playhead.cli.adapter_effect import REPLY_TOKENS, other_base
from playhead.cli.main import main
from playhead.frontend.text.template import Chat
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import edit_json
from tests.support.reference import load_reference


def test_the_effect_is_the_one_that_peft_has(tiny, engine, tmp_path, capsys, caplog):
    adapter = save_adapter(tmp_path, tiny)
    assert main(["adapter", "check", str(tiny), str(adapter), "--prompt", "Hello"]) == 0
    assert not caplog.records
    shown = re.search(r"by (\S+) on average and (\S+) at .* (\d+) of", capsys.readouterr().out)

    greedy = SamplingParams(max_tokens=REPLY_TOKENS, temperature=0)
    base = engine.generate(Chat([{"role": "user", "content": "Hello"}]), greedy)
    reply = base.choices[0].token_ids
    ids = torch.tensor([[*base.prompt_ids, *reply]])
    before, after = (
        model(ids).logits[0, -len(reply) - 1 : -1].log_softmax(-1).detach()
        for model in (load_reference(tiny), adapted_reference(tiny, adapter))
    )
    change = (after - before)[range(len(reply)), reply].abs()
    displaced = (after.argmax(-1) != before.argmax(-1)).sum()
    expected = [float(each) for each in (change.mean(), change.max(), displaced)]
    assert [*map(float, shown.groups())] == pytest.approx(expected, abs=0.01)
    assert displaced


def test_an_untrained_adapter_of_another_model_gets_both_warnings(tiny, tmp_path, capsys, caplog):
    adapter = save_adapter(tmp_path, tiny, strength=0)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="team/other")
    assert main(["adapter", "check", str(tiny), str(adapter), "--no-run"]) == 0
    assert "another base model, 'team/other'" in caplog.text
    assert "all zeros" in caplog.text
    assert "Logprobs" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("named", "served", "is_same"),
    [
        ("Qwen/Qwen2.5-14B-Instruct", "./Qwen2_5-14B-Instruct-AWQ", True),
        ("unsloth/meta-llama-3.1-8b-unsloth-bnb-4bit", "meta-llama/Llama-3.1-8B", True),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/b968826d/", "Qwen3-8B-Q4_K_M.gguf", True),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-GGUF:Q8_0", True),
        (None, "Qwen/Qwen3-8B", True),
        ("Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B", False),
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", False),
        ("meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B", False),
    ],
)
def test_a_copy_of_the_base_model_is_not_another(tmp_path, named, served, is_same):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": named}))
    assert other_base(Folder("a", tmp_path), [served]) == (None if is_same else named)

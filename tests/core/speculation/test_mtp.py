"""The drafts themselves, in which a fault would show in no reply."""

import numpy as np
import pytest
import torch

from playhead import ModelError, SamplingParams
from tests.support.checkpoints import MLA, random_ids, random_model, save_checkpoint, save_tokenizer
from tests.support.engines import gated, metric, open_engine
from tests.support.mtp import Mtp, add_mtp, draft_logprobs, save_with_mtp
from tests.support.speculation import always_draft, speculating

PROMPT = random_ids(37)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    return folder, *save_with_mtp(folder)


def watch_drafts(engine, method="NEXTN"):
    """By the number of tokens that the request for PROMPT had, the rows that were drafted."""
    seen, drafter = {}, engine.core.loop.speculator.drafter
    runner, name = (
        (engine.core.model.runner, "draft") if method == "NEXTN" else (drafter._runner, "run")
    )
    run = getattr(runner, name)

    def watched(step):
        rows = run(step)()
        tokens = {r.seat: r.request.tokens for r in engine.core.loop.scheduler.running.values()}
        for span, row in zip([span for span in step if span.rows], rows, strict=True):
            if tokens[span.seat][:5] == PROMPT[:5]:
                seen.setdefault(len(tokens[span.seat]), []).append(row)
        return lambda: rows

    setattr(runner, name, watched)
    return seen


def params(count):
    few = dict.fromkeys(range(40, 43), 8.0)  # So that some drafts are right.
    return SamplingParams(max_tokens=count, seed=1, ignore_eos=True, top_logprobs=5, logit_bias=few)


def assert_drafts_match(engine, model, mtp, prompt, count):
    """Compares two drafts a step with plain PyTorch's, cold and then from the prefix cache."""
    seen = watch_drafts(engine)
    for cached in (False, True):
        seen.clear()
        reply = engine.generate(prompt, params(count))
        tokens = prompt + reply.choices[0].token_ids
        assert bool(reply.cached_tokens) == cached
        assert max(map(len, seen.values())) == 2
        for length, rows in seen.items():
            expected = draft_logprobs(model, mtp, tokens[:length], [row.id for row in rows])
            for row, logprobs in zip(rows, expected, strict=True):
                ids, found = zip(*row.top, strict=True)
                np.testing.assert_allclose(found, logprobs[list(ids)], atol=0.002, rtol=0)


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_draft_logits_match_plain_pytorch_cold_and_cached(saved, monkeypatch, backend):
    always_draft(monkeypatch)
    folder, model, mtp = saved
    prompt, count = (PROMPT[:17], 5) if backend == "triton" else (PROMPT, 30)
    settings = speculating(
        "NEXTN", speculative_num_steps=2, backend=backend, chunked_prefill_size=12
    )
    with open_engine(folder, kv_cache_dtype="float32", **settings) as engine:
        assert_drafts_match(engine, model, mtp, prompt, count)


@pytest.mark.parametrize("method", ["NEXTN", "STANDALONE"])
def test_draft_logits_have_the_same_bits_cold_cached_and_preempted(
    saved, tiny, monkeypatch, method
):
    always_draft(monkeypatch)
    runs = []
    with open_engine(saved[0], max_total_tokens=160, **speculating(method, tiny)) as engine:
        seen = watch_drafts(engine, method)
        for state in ("cold", "cached", "preempted"):
            with gated(engine):
                older = state == "preempted" and engine.stream(random_ids(20, 1), params(110))
                stream = engine.stream(PROMPT, params(90))
            assert bool(list(stream)[-1].cached_tokens) == (state != "cold")
            assert bool(metric(engine, "preemptions_total")) == bool(older)
            runs.append(dict(seen))
            seen.clear()
    cold, cached, preempted = runs
    shared = cold.keys() & preempted.keys()
    assert cold == cached
    assert len(shared) > 15
    assert max(shared) > 115
    assert all(preempted[length] == cold[length] for length in shared)


def test_a_briefly_trained_mtp_layer_has_its_drafts_accepted(tmp_path, monkeypatch):
    """Each token is a function of the two before it, so the layer needs both of its inputs."""
    always_draft(monkeypatch)
    torch.manual_seed(0)
    model = random_model("DeepseekV3", **MLA | {"first_k_dense_replace": 0, "num_hidden_layers": 1})
    mtp = Mtp(model)
    ids = [torch.arange(49) // 7, torch.arange(49) % 7]
    for _ in range(22):
        ids.append((ids[-1] + 3 * ids[-2] + 1) % 7)
    ids = torch.stack(ids, 1) + 10
    optimiser = torch.optim.Adam([*model.parameters(), *mtp.parameters()], 0.01)
    for _ in range(90):
        some = ids[torch.randperm(49)[:16]]
        hidden = model.model(some[:, :-1])[0]
        states = torch.cat([hidden[:, 1:], mtp(model, some[:, 1:-1], hidden[:, :-1])])
        loss = torch.nn.functional.cross_entropy(model.lm_head(states).mT, some[:, 2:].repeat(2, 1))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    add_mtp(tmp_path, model, mtp)
    with open_engine(tmp_path, **speculating("NEXTN", speculative_num_steps=1)) as engine:
        engine.generate_many(ids[:, :3].tolist(), SamplingParams(max_tokens=20, temperature=0))
    assert (
        metric(engine, "spec_accepted_tokens_total")
        > 0.8 * metric(engine, "spec_draft_tokens_total")
        > 100
    )


def test_a_checkpoint_saved_without_its_mtp_layer_is_refused_by_the_tensor(tmp_path):
    with pytest.raises(ModelError, match=r"model\.layers\.2\..* is missing"):
        open_engine(save_checkpoint(tmp_path, "DeepseekV3", **MLA), **speculating("NEXTN"))

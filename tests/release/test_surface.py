"""Programs that follow a release's docs keep working: additions pass, and a removal fails."""

import pytest

from playhead import Engine, SamplingParams, Settings
from playhead.models import ARCHITECTURES
from tests.release.surface import GOLDEN, MODEL, http_facts, knows_flag, plan_facts, python_facts


def pinned(*kinds):
    facts = (GOLDEN / "surface.txt").read_text().splitlines()
    chosen = {fact for fact in facts if fact.split()[0] in kinds}
    assert chosen
    return chosen


@pytest.mark.parametrize(
    ("kinds", "facts"),
    [(["python"], python_facts), (["plan"], plan_facts), (["GET", "POST", "metric"], http_facts)],
    ids=["python", "plan", "routes and metrics"],
)
def test_nothing_that_a_release_has_shown_is_gone(kinds, facts):
    assert sorted(pinned(*kinds) - {*facts()}) == []


def test_every_flag_that_a_release_has_shown_is_known():
    flags = [fact.removeprefix("flag ").rsplit(" ", 1) for fact in pinned("flag")]
    assert sorted(each for each in flags if not knows_flag(*each)) == []
    assert not knows_flag("serve", "--no-such-thing")


def test_the_model_file_that_the_docs_showed_still_works(monkeypatch):
    from playhead.checkpoint.config import Config
    from playhead.graph.ops import Value
    from playhead.models.dense import DenseDecoder, Variant
    from playhead.models.model import Model

    class Scaled(DenseDecoder):
        def embed(self) -> Value:
            return self.g.scale(super().embed(), self.config.number("embedding_multiplier", 3))

    def build(config: Config) -> Model:
        config.expect("attention_bias", False)
        return Scaled(config, Variant()).build()

    def logprob():
        with Engine(MODEL, Settings(max_total_tokens=64)) as engine:
            scored = engine.generate([5, 6], SamplingParams(max_tokens=0, score_prompt=True))
        return scored.choices[0].prompt_scores[0].logprob

    plain = logprob()
    monkeypatch.setitem(ARCHITECTURES, "LlamaForCausalLM", build)
    assert abs(logprob() - plain) > 0.01

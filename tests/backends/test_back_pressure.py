"""The host never runs more than a few steps ahead of a device."""

from playhead import SamplingParams
from playhead.backends.device.runtime import Runtime
from tests.support.checkpoints import random_ids
from tests.support.engines import open_engine


def test_the_chunks_of_a_long_prompt_are_not_all_queued_at_once(tiny, monkeypatch):
    """A step is known to have ended only when a mark that follows it has been waited for."""
    ahead, ended = [], [0]

    def mark(runtime):
        started = len(ahead)
        return lambda: ended.append(started)

    monkeypatch.setattr(Runtime, "mark", mark)
    with open_engine(tiny, backend="torch", chunked_prefill_size=8) as engine:
        run = engine.core.model.runner.run

        def counted(step, masking):
            ahead.append(len(ahead) + 1 - max(ended))
            return run(step, masking)

        engine.core.model.runner.run = counted
        engine.generate(random_ids(48), SamplingParams(max_tokens=1))
    assert ahead == [1, 2, 2, 2, 2, 2]

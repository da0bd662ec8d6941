"""The front end and the core need only plain messages, so they can be in different processes."""

import asyncio
import gc
from dataclasses import replace

import pytest

from playhead import Chat, RequestError, SamplingParams
from playhead.server.frontends.texts import pack_adapter
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, bits, open_engine, wait_until
from tests.support.front_end import FrontEndProcess, front_end_process

PROMPTS = [random_ids(40), "naïve café 世界", Chat([{"role": "user", "content": "the fox"}])]
SAMPLED = SamplingParams(max_tokens=24, seed=1, n=2, top_logprobs=3)
CASES = [
    (SamplingParams(max_tokens=24, temperature=0), None),
    (replace(SAMPLED, score_prompt=True, min_tokens=8, repetition_penalty=1.3), None),
    (replace(SAMPLED, max_tokens=200, stop=["e", "th"]), None),
    (replace(SAMPLED, regex="[a-f]{3,9}[0-9]"), None),
    (SAMPLED, "tuned"),
    (replace(SAMPLED, json_schema={"enum": ["left", "right", 12]}), "tuned"),
]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("lora"), tiny, seed) for seed in (1, 2)]


def all_bits(completions):
    return [(each.prompt_ids, each.system_fingerprint, bits(each)) for each in completions]


async def publish(channel, core, name):
    entry = core.registry.get(name)
    packed = entry and pack_adapter(entry, core.served_model)
    await channel.ask(FrontEndProcess.assign, name, packed)


def test_two_processes_give_the_bits_of_one(tiny, adapters, pytestconfig):
    async def run_apart(core):
        async with front_end_process(core, pytestconfig.rootpath) as channel:
            await publish(channel, core, "tuned")
            replies = []
            for params, adapter in CASES:
                await channel.ask(FrontEndProcess.prepare, PROMPTS, params, adapter)
                replies.append(all_bits(await channel.ask(FrontEndProcess.finish)))
            with pytest.raises(RequestError, match="regex: cannot be compiled"):
                await channel.ask(FrontEndProcess.prepare, PROMPTS, SamplingParams(regex="("))
            return replies, await channel.ask(FrontEndProcess.modules)

    with open_engine(tiny) as engine:
        engine.load_adapter("tuned", adapters[0])
        found, modules = asyncio.run(run_apart(engine.core))
        expected = [
            all_bits(engine.generate_many(PROMPTS, params, adapter=adapter))
            for params, adapter in CASES
        ]
    assert found == expected
    assert "playhead.frontend.job" in modules
    of_the_core = ("playhead.core", "playhead.engine", "playhead.runtime", "llguidance", "torch")
    assert [name for name in modules if name.startswith(of_the_core)] == []


def test_a_handle_keeps_an_unloaded_adapter_until_its_job_has_ended(tiny, adapters, pytestconfig):
    params = replace(SAMPLED, regex="[a-z ]{12}")

    async def run_apart(engine):
        core = engine.core
        async with front_end_process(core, pytestconfig.rootpath) as channel:
            await publish(channel, core, "tuned")
            await channel.ask(FrontEndProcess.prepare, PROMPTS, params, "tuned")
            engine.load_adapter("tuned", adapters[1], load_inplace=True)
            engine.unload_adapter("tuned")
            await publish(channel, core, "tuned")
            found = await channel.ask(FrontEndProcess.finish)

            async with asyncio.timeout(30):
                while len(core.loop.handles):
                    gc.collect()  # This process has run a job with the adapter too.
                    await channel.ask(FrontEndProcess.collect_garbage)
            return found

    with open_engine(tiny) as engine:
        engine.load_adapter("tuned", adapters[0])
        expected = engine.generate_many(PROMPTS, params, adapter="tuned")
        assert all_bits(asyncio.run(run_apart(engine))) == all_bits(expected)
        assert_nothing_held(engine)
        wait_until(lambda: not engine.core.model.runner.slots.resident)

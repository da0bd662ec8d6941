"""Every request field that is accepted has its effect, on each route that takes it."""

import asyncio

from playhead.server.completions import CompletionRequest
from playhead.server.guard import Call
from playhead.server.reply import start_reply
from playhead.server.service import Service
from playhead.server.wire import for_tenant
from tests.support.checkpoints import random_ids
from tests.support.servers import serving

MESSAGES = [{"role": "user", "content": "the quick brown fox"}]


def complete(server, call=None, default_seed=None, **fields):
    async def run():
        request = CompletionRequest.model_validate(fields)
        service = Service(server.engine, ["tiny"])
        reply = await start_reply(service, request, call or Call(), default_seed=default_seed)
        return await reply.whole()

    return asyncio.run(run())


def test_no_salt_reaches_another_tenants_cache(server):
    def cached(tenant, **fields):
        reply = complete(server, Call(tenant=tenant), prompt=random_ids(40, 71), **fields)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached("a"), cached("a")) == (0, 32)
    theirs = for_tenant(CompletionRequest(prompt="x").params(), "a").cache_salt
    for tenant in ("", "b"):
        for fields in ({}, {"cache_salt": "a"}, {"cache_salt": theirs}, {"extra_key": theirs}):
            assert cached(tenant, **fields) == 0


def test_a_default_seed_gives_way_to_the_requests_own(server):
    def text(**fields):
        return complete(server, prompt="a", ignore_eos=True, **fields)["choices"][0]["text"]

    assert text(default_seed=1) == text(default_seed=2, seed=1) != text(default_seed=2)


def test_max_logprobs_binds_every_route(tiny):
    with serving(tiny, max_logprobs=2) as server:
        for path, field, body in [
            ("/v1/completions", "logprobs", {"prompt": "a"}),
            ("/v1/chat/completions", "top_logprobs", {"messages": MESSAGES, "logprobs": True}),
            ("/generate", "top_logprobs_num", {"text": "a", "return_logprob": True}),
        ]:
            assert server.post(path, **body, **{field: 2}).status_code == 200
            error = server.post(path, **body, **{field: 3}).json()["error"]
            assert error["param"] == field
            assert "--max-logprobs" in error["message"]

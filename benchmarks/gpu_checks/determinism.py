"""Checks that a request gets the same bits alone, in a crowd, in chunks and after a cache hit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from unittest.mock import patch

from gpu_checks.loads import intercepted
from gpu_checks.results import Findings, Result
from gpu_checks.traffic import Replies, Request
from playhead import Completion, Engine
from playhead.core.scheduler.running import Running
from playhead.step import ScoredToken


def check_same_bits(
    engine: Engine, requests: Sequence[Request], crowd: Replies, last_chunks: Sequence[int]
) -> Iterator[Result]:
    """Each error is a count of the tokens whose id, logprob or top logprobs differ."""
    findings = {name: Findings() for name in ("in a crowd", "in chunks", "after a cache hit")}
    step = engine.core.model.plan.layout.capacity.tokens

    def compare(name: str, where: str, ours: Sequence[object], theirs: Sequence[object]) -> None:
        findings[name].add(where, sum(a != b for a, b in zip(ours, theirs, strict=True)), limit=0)

    for adapter, replies in crowd.items():
        own = [request for request in requests if request.adapter == adapter]
        for request, reply in zip(own, replies, strict=True):
            where = f"{len(request.prompt)} tokens, {adapter or 'base'}"
            engine.core.loop.flush_cache()
            alone = engine.generate(request.prompt, request.params, adapter=adapter)
            compare("in a crowd", where, _scores(reply), _scores(alone))
            if request is not own[-1] or len(request.prompt) <= max(last_chunks):
                continue
            unscored = replace(request.params, score_prompt=False)
            hit = engine.generate(request.prompt, unscored, adapter=adapter)
            assert hit.cached_tokens, "the prefix cache was not hit"
            compare("after a cache hit", where, hit.choices[0].tokens, alone.choices[0].tokens)
            for last in (each for each in last_chunks if each < step):
                cut = _scores(_in_chunks(engine, request, last))
                compare("in chunks", f"{where}, the last {last} apart", cut, _scores(alone))
    for name, found in findings.items():
        yield found.result(f"tokens that differ {name}")


def _in_chunks(engine: Engine, request: Request, last: int) -> Completion:
    """Has the scheduler end a span `last` tokens before the prompt's end."""
    cut, next_tokens = len(request.prompt) - last, Running.next_tokens
    program, starts = engine.core.model.runner.program, set[int]()

    def up_to_the_cut(running: Running, room: int) -> int:
        start = running.scheduled
        return next_tokens(running, min(room, cut - start) if start < cut else room)

    def body() -> None:
        starts.add(int(program.buffers.token_positions[0]))
        program.body.replay()

    engine.core.loop.flush_cache()
    with (
        patch.object(Running, "next_tokens", up_to_the_cut),
        intercepted(engine, body, program.head.replay),
    ):
        reply = engine.generate(request.prompt, request.params, adapter=request.adapter)
    assert cut in starts, "the prompt was not cut where it was meant to be"
    return reply


def _scores(reply: Completion) -> tuple[ScoredToken, ...]:
    return reply.choices[0].prompt_scores + reply.choices[0].tokens

"""A prefill engine and a decode engine: the reply, what is sent, and what goes wrong."""

import errno
import os
import socket
import threading
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from playhead import SamplingParams, Settings, SettingsError
from playhead.core.cache import transfer
from playhead.core.disaggregation import decode, links, prefill
from playhead.core.disaggregation.order import NO_PEERS, NO_PORT
from playhead.core.scheduler.seating import PATIENCE
from tests.support.adapters import save_adapter
from tests.support.checkpoints import HYBRID, random_ids, save_checkpoint
from tests.support.disaggregation import PREFILL, SECRET, address_in, decoding_for
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine, wait_until
from tests.support.families import save_family
from tests.support.updates import save_trained
from tests.support.vision import chat, picture, save_vision, tower_in_process

PROMPT = random_ids(105)
PARAMS = SamplingParams(max_tokens=30, seed=1, top_logprobs=2, ignore_eos=True)
slow = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def secret():
    with patch.dict(os.environ, SECRET):
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("split")
    window = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    return {
        "dense": tiny,
        "window": save_checkpoint(root / "window", "Ministral", **window),
        "hybrid": save_checkpoint(root / "hybrid", "Qwen3_5", **HYBRID),
        "sparse": save_family(root / "sparse", "deepseek_v32"),
    }


@contextmanager
def pair(model, decode=None, first=None, **shared):
    """Yields both engines, and checks afterwards that neither holds anything."""
    with (
        open_engine(model, **PREFILL | shared | (first or {})) as one,
        open_engine(model, **decoding_for(one) | shared | (decode or {})) as other,
    ):
        yield one, other
        for engine in (one, other):
            if not engine.core.loop.admission.closed:
                wait_until(lambda e=engine: not counted(e, "open_transfers"))
                assert_nothing_held(engine)


def counted(engine, name, **labels):
    return metric(engine, f"disaggregation_{name}", **labels)


def ended(engine, outcome):
    return counted(engine, "transfers_total", outcome=outcome)


def alone(model, prompt=PROMPT, params=PARAMS, **settings):
    with open_engine(model, **settings) as engine:
        return bits(engine.generate(prompt, params))


def tokens_of(stream):
    return tuple(token for output in stream for token in output.tokens)


@pytest.fixture
def small_parcels(monkeypatch):
    monkeypatch.setattr(transfer, "_BATCH_BYTES", 1)


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid", "sparse"])
def test_a_conversation_has_the_bits_of_one_engine_and_no_block_is_sent_twice(models, kind):
    with open_engine(models[kind]) as one:
        first = one.generate(PROMPT, PARAMS)
        turn = [*PROMPT, *first.choices[0].token_ids, *random_ids(50, 3)]
        second = one.generate(turn, PARAMS)
    with pair(models[kind], first={"chunked_prefill_size": 24}) as (prefiller, decoder):
        assert decoder.generate(PROMPT, PARAMS) == first  # With its cached_tokens of 0.
        assert metric(decoder, "step_tokens_total") == 105 - 96 + 29
        assert counted(decoder, "received_tokens_total") == 96
        sent = counted(prefiller, "sent_bytes_total")
        assert sent == counted(decoder, "received_bytes_total") > 0

        assert bits(decoder.generate(PROMPT, PARAMS)) == bits(first)
        assert counted(prefiller, "sent_bytes_total") == sent
        assert decoder.generate(turn, PARAMS) == second
        assert counted(decoder, "received_tokens_total") == 96 + 176 - 128
        assert counted(prefiller, "sent_bytes_total") < 2 * sent


@pytest.mark.parametrize("settings", [{}, {"disable_radix_cache": True}], ids=str)
def test_labels_are_scored_after_a_prompt_that_the_prefill_engine_has_computed(models, settings):
    labels = ["123", "124", "56"]
    with open_engine(models["hybrid"]) as one:
        expected = one.choose(PROMPT, labels)
    with pair(models["hybrid"], **settings) as (_, decoder):
        assert decoder.choose(PROMPT, labels) == expected
        assert metric(decoder, "step_tokens_total") == 105 - 96 + 3


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
@pytest.mark.usefixtures("small_parcels")
def test_a_crowd_in_small_pools_with_a_slow_link_gets_the_solo_replies(models, kind, monkeypatch):
    monkeypatch.setattr(prefill, "_MOST_UNSENT", 0)  # So blocks wait in the pool, and are held.
    prompts = [[*PROMPT[: 16 * (i % 3)], *random_ids(20 + 7 * i, i)] for i in range(12)]
    params = replace(PARAMS, n=2)
    with open_engine(models[kind]) as one:
        expected = [*map(bits, one.generate_many(prompts, params))]
    limits = {"max_total_tokens": 400, "max_running_requests": 5, "chunked_prefill_size": 40}
    with pair(models[kind], **limits) as (_, decoder):
        assert [*map(bits, decoder.generate_many(prompts, params))] == expected
        assert ended(decoder, "done") >= 10


def test_salts_hold_on_both_sides_and_a_hit_on_either_counts_as_cached(tiny):
    with pair(tiny) as (prefiller, decoder):

        def cached(salt):
            return decoder.generate(PROMPT, replace(PARAMS, cache_salt=salt)).cached_tokens

        assert (cached("a"), cached("b"), cached(None)) == (0, 0, 0)
        decoder.core.loop.flush_cache()
        assert (cached("a"), cached("c")) == (96, 0)
        assert metric(prefiller, "cached_tokens_total") == 96
        assert counted(decoder, "received_tokens_total") == 5 * 96


def test_with_the_prefix_cache_off_blocks_still_move_and_nothing_is_reused(models):
    with pair(models["hybrid"], disable_radix_cache=True) as (prefiller, decoder):
        replies = [decoder.generate(PROMPT, PARAMS) for _ in range(2)]
        assert counted(decoder, "received_tokens_total") == 2 * 96
        assert metric(prefiller, "cached_tokens_total") == 0
    assert replies[0] == replies[1]
    assert bits(replies[0]) == alone(models["hybrid"])


def test_the_decode_sides_tiers_come_first(models, tmp_path):
    model, tiers = models["hybrid"], {"hicache_dir": tmp_path}
    with pair(model, decode=tiers) as (_, decoder):
        decoder.generate(PROMPT[:50], replace(PARAMS, max_tokens=1))
    with pair(model, decode=tiers) as (_, decoder):
        reply = decoder.generate(PROMPT, PARAMS)
        assert (reply.cached_tokens, counted(decoder, "received_tokens_total")) == (48, 48)
    assert bits(reply) == alone(model)


def test_an_adapter_goes_by_its_weights_and_one_that_the_prefill_side_lacks_runs_here(
    tiny, tmp_path, caplog
):
    adapter = save_adapter(tmp_path / "x", tiny)
    with pair(tiny) as (prefiller, decoder):
        decoder.load_adapter("x", adapter)
        prefiller.load_adapter("x", save_adapter(tmp_path / "y", tiny, 1))
        here = decoder.generate(PROMPT, PARAMS, adapter="x")
        assert (ended(decoder, "failed"), ended(decoder, "done")) == (1, 0)
        assert "it lacks the request's adapter" in caplog.text
        prefiller.load_adapter("another name", adapter)
        decoder.core.loop.flush_cache()
        assert decoder.generate(PROMPT, PARAMS, adapter="x") == here
        assert ended(decoder, "done") == 1
    assert bits(here) != alone(tiny)


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ({"kv_cache_dtype": "bfloat16"}, "start both sides alike"),
        ({"context_length": 100}, "too small for the prompt"),
    ],
)
def test_a_prefill_side_that_cannot_help_says_why_once(tiny, caplog, first, cause):
    with pair(tiny, first=first) as (prefiller, decoder):
        assert bits(decoder.generate(PROMPT, PARAMS)) == alone(tiny)
        decoder.generate(PROMPT[::-1], PARAMS)
        assert (ended(decoder, "failed"), metric(prefiller, "step_tokens_total")) == (2, 0)
    assert caplog.text.count(cause) == 1


def test_sides_with_different_secrets_exchange_nothing(tiny, monkeypatch, caplog):
    with open_engine(tiny, **PREFILL) as prefiller:
        monkeypatch.setenv("PLAYHEAD_NODE_SECRET", "another secret altogether")
        with open_engine(tiny, **decoding_for(prefiller)) as decoder:
            assert bits(decoder.generate(PROMPT, PARAMS)) == alone(tiny)
        assert metric(prefiller, "prompt_tokens_total") == 0
    assert "it has another PLAYHEAD_NODE_SECRET" in caplog.text


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize("fate", ["stops", "falls silent", "damages a block"])
@pytest.mark.usefixtures("small_parcels")
def test_a_transfer_that_breaks_midway_is_finished_here(models, kind, fate, monkeypatch):
    expected = alone(models[kind])[0].tokens
    with pair(models[kind], first={"chunked_prefill_size": 32}) as (prefiller, decoder):
        with gated(prefiller) as gate:
            if fate == "falls silent":
                monkeypatch.setattr(links, "SILENCE_SECONDS", 1.5)
            stream = decoder.stream(PROMPT, PARAMS)
            gate.allow(1)
            wait_until(lambda: counted(decoder, "received_bytes_total"))
            if fate == "stops":
                prefiller.core.loop.halt("it was told to")
            elif fate == "falls silent":
                monkeypatch.setattr(links, "_send_parcel", lambda channel, parcel: None)
            else:
                monkeypatch.setattr(links, "header_of", lambda piece: bytes(links.HEADER_BYTES))
                gate.open()
            assert tokens_of(stream) == expected
        assert ended(decoder, "failed") == 1
        assert (metric(decoder, "step_tokens_total") < 105 + 29) == (kind == "dense")


@pytest.mark.parametrize("who", ["the client", "the decode side"])
@pytest.mark.usefixtures("small_parcels")
def test_the_prefill_side_stops_and_frees_all_when_its_caller_goes(models, who):
    with pair(models["hybrid"], first={"chunked_prefill_size": 32}) as (prefiller, decoder):
        with gated(prefiller) as gate:
            stream = decoder.stream(PROMPT, PARAMS)
            gate.allow(1)
            wait_until(lambda: counted(decoder, "received_bytes_total"))
            stream.close() if who == "the client" else decoder.close()
            wait_until(hung_up)
        wait_until(lambda: ended(prefiller, "cancelled"))
        assert metric(prefiller, "step_tokens_total") == 64
        assert metric(prefiller, "requests_total", finish_reason="cancelled") == 1


def hung_up():
    return not any(thread.name == "playhead-export" for thread in threading.enumerate())


def test_streams_go_on_and_stay_healthy_while_a_prompt_is_computed_elsewhere(tiny):
    with pair(tiny) as (prefiller, decoder), gated(prefiller) as gate:
        waiting = decoder.stream(PROMPT, PARAMS)
        assert gate.waiting.wait(30)
        assert bits(decoder.generate([5, 6], PARAMS)) == alone(tiny, [5, 6])
        admission = decoder.core.loop.admission
        admission._progress_at -= 1000
        wait_until(lambda: not admission.fault)
        gate.open()
        assert tokens_of(waiting) == alone(tiny)[0].tokens


def test_blocks_move_only_while_both_sides_have_the_same_weights(tiny, tmp_path, caplog):
    trained = save_trained(tiny, tmp_path / "trained")
    with pair(tiny) as (prefiller, decoder):
        prefiller.update_weights_from_disk(trained)
        assert bits(decoder.generate(PROMPT, PARAMS)) == alone(tiny)
        assert (ended(decoder, "failed"), "it has other weights" in caplog.text) == (1, True)
        decoder.update_weights_from_disk(trained)
        tokens = decoder.generate(PROMPT, PARAMS).choices[0].tokens
        assert (tokens, ended(decoder, "done")) == (alone(trained)[0].tokens, 1)


def test_no_request_waits_for_a_prefill_side_that_is_paused(tiny):
    with pair(tiny, first={"chunked_prefill_size": 32}) as (prefiller, decoder):
        loop = prefiller.core.loop
        with gated(prefiller) as gate:
            stream = decoder.stream(PROMPT, PARAMS)
            assert gate.waiting.wait(30)
            loop.call(partial(loop.gate.pause, "in_place", Future()))
        assert tokens_of(stream) == alone(tiny)[0].tokens
        decoder.generate(PROMPT[::-1], PARAMS)
        assert (ended(decoder, "failed"), metric(prefiller, "step_tokens_total")) == (2, 32)


def test_labels_use_the_prefill_side_and_a_scored_prompt_stays_here(models):
    scored = SamplingParams(max_tokens=0, score_prompt=True)
    with open_engine(models["hybrid"]) as one:
        expected = one.choose(PROMPT, ["12", "134"]), one.generate(PROMPT[::-1], scored)
    with pair(models["hybrid"]) as (_, decoder):
        assert decoder.choose(PROMPT, ["12", "134"]) == expected[0]
        assert counted(decoder, "received_tokens_total") == 96
        assert decoder.generate(PROMPT[::-1], scored) == expected[1]
        assert counted(decoder, "received_tokens_total") == 96


def test_the_next_peer_takes_the_order_of_one_that_is_down(tiny):
    with ExitStack() as stack:
        down = stack.enter_context(socket.socket())
        down.bind(("127.0.0.1", 0))  # It does not listen, and no other program can.
        prefiller = stack.enter_context(open_engine(tiny, **PREFILL))
        settings = decoding_for(prefiller)
        settings["disaggregation_peers"].append(f"127.0.0.1:{down.getsockname()[1]}")
        decoder = stack.enter_context(open_engine(tiny, **settings))
        for seed in range(8):
            decoder.generate(random_ids(20, seed), replace(PARAMS, max_tokens=1))
        assert ended(decoder, "done") == 8


def problems(engine):
    listed = engine.core.loop.status().split_problems
    assert counted(engine, "problems") == len(listed)
    return listed


def test_a_role_that_cannot_split_shows_why_and_counts_each_prompt(tiny):
    with open_engine(tiny, disaggregation_mode="decode") as decoder:
        assert bits(decoder.generate(PROMPT, PARAMS)) == alone(tiny)
        assert (problems(decoder), ended(decoder, "failed")) == ([NO_PEERS], 1)
        assert_nothing_held(decoder)
    with open_engine(tiny, disaggregation_mode="prefill") as prefiller:
        assert problems(prefiller) == [NO_PORT]


def test_a_peer_out_of_reach_is_rested_and_then_tried_by_one_order(tiny):
    calls, answers = [], threading.Event()

    def unreachable(address, seconds):
        calls.append(address)
        assert answers.wait(30)
        raise OSError(errno.EHOSTUNREACH, "No route to host")

    def ask(seed):
        decoder.generate(random_ids(20, seed), replace(PARAMS, max_tokens=1))

    def end_rest():
        resting = decoder.core.role._resting_until
        [peer] = resting
        resting[peer] -= decode._REST_SECONDS

    with pair(tiny) as (prefiller, decoder), patch.object(decode, "_REST_SECONDS", 1000):
        assert problems(prefiller) == problems(decoder) == []
        with patch.object(socket, "create_connection", unreachable):
            answers.set()
            ask(0), ask(1)
            assert len(calls) == 1
            assert "No route to host" in problems(decoder)[0]
            answers.clear(), end_rest()
            trying = decoder.stream(PROMPT, PARAMS)
            wait_until(lambda: len(calls) == 2)
            ask(2)
            answers.set()
            tokens_of(trying)
            assert (len(calls), ended(decoder, "failed")) == (2, 4)
        end_rest(), ask(3), ask(4)
        assert (problems(decoder), ended(decoder, "done")) == ([], 2)


@pytest.mark.parametrize(
    ("limits", "others", "orders"),
    [
        ({"max_running_requests": 4}, {"tenant": "greedy"}, 4),
        ({"max_total_tokens": 640, "max_running_requests": 16}, {"tenant": "greedy"}, 4),
        ({"max_running_requests": 4}, {}, 2),
    ],
    ids=["a tenant's places", "a tenant's blocks", "a job's places"],
)
def test_many_orders_leave_room_for_another_callers(tiny, limits, others, orders):
    def make_request(message, job):
        if [*message.prompt[:5]] in (PROMPT[:5], [5, 6]):
            return make(message, job)
        return make(replace(message, **others), job if others else -1)

    with pair(tiny, decode=limits) as (prefiller, decoder), gated(prefiller) as gate:
        tracker = decoder.core.loop.tracker
        make, tracker._make_request = tracker._make_request, make_request
        streams = [decoder.stream(random_ids(100, seed), PARAMS) for seed in range(1, 9)]
        decoder.generate([5, 6], PARAMS)  # It orders nothing, and follows the others.
        assert counted(decoder, "open_transfers") == orders
        stream = decoder.stream(PROMPT, PARAMS)
        wait_until(lambda: counted(decoder, "open_transfers") == orders + 1)
        gate.open()
        assert tokens_of(stream) == alone(tiny)[0].tokens
        assert all(map(tokens_of, streams))


def test_a_request_that_was_starved_of_pages_holds_up_no_other_while_it_awaits_its_order(tiny):
    small = {"max_total_tokens": 192}
    with pair(tiny, decode=small) as (prefiller, decoder), gated(prefiller) as far:
        seating = decoder.core.loop.scheduler._seating
        with gated(decoder) as near:
            first = decoder.stream(
                random_ids(100, 1), SamplingParams(max_tokens=2, score_prompt=True)
            )
            assert near.waiting.wait(30)
            starved = decoder.stream(PROMPT, PARAMS)
        tokens_of(first)
        assert far.waiting.wait(30)
        for _ in range(PATIENCE + 1):
            assert not seating._starved
            decoder.generate([5, 6], replace(PARAMS, max_tokens=1))
        far.open()
        assert tokens_of(starved) == alone(tiny)[0].tokens


def test_a_port_in_use_or_a_missing_secret_is_refused_before_the_model_is_read(tiny, monkeypatch):
    with open_engine(tiny, **PREFILL) as prefiller:
        taken = {"disaggregation_bootstrap_port": int(address_in(prefiller.summary).split(":")[1])}
        with pytest.raises(SettingsError, match="bootstrap-port: cannot listen"):
            open_engine("no such model", **PREFILL | taken)
    open_engine(tiny, **PREFILL | taken).close()
    monkeypatch.delenv("PLAYHEAD_NODE_SECRET")
    for settings in (PREFILL, decoding_for(prefiller)):
        with pytest.raises(SettingsError, match="needs the same secret in PLAYHEAD_NODE_SECRET"):
            open_engine("no such model", **settings)


def test_peers_are_hosts_with_ports():
    def read(*peers, mode="decode"):
        return Settings(disaggregation_mode=mode, disaggregation_peers=peers).prefill_addresses

    assert read("a.b", "[::1]:9", "10.0.0.1:80") == [("a.b", 8998), ("::1", 9), ("10.0.0.1", 80)]
    for wrong in ("http://a:1", "a:0", "a:65536", "a:", "", "a b", "a..b"):
        with pytest.raises(SettingsError, match="must be HOST:PORT"):
            read(wrong)
    with pytest.raises(SettingsError, match="needs --disaggregation-mode decode"):
        read("a", mode="prefill")


@slow
@pytest.mark.parametrize("ranks", [{"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_blocks_move_between_engines_of_several_ranks(models, ranks):
    with pair(models["hybrid"], **ranks, threads=1) as (_, decoder):
        split = decoder.generate(PROMPT, PARAMS)
        assert counted(decoder, "received_tokens_total") == 96
        here = decoder.generate(PROMPT, replace(PARAMS, cache_salt="s", score_prompt=True))
    assert split.choices[0].tokens == here.choices[0].tokens


@slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_images_embeddings_go_with_the_order(tmp_path, family):
    model, prompt = save_vision(tmp_path, family), chat(picture(1), "What is this? " * 12)
    with tower_in_process():
        expected = alone(model, prompt)
        with pair(model) as (_, decoder):
            assert bits(decoder.generate(prompt, PARAMS)) == expected
            assert ended(decoder, "done") == 1

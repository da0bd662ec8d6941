import json
import random
from collections import Counter

import httpx
import pytest

from playhead.server.replicas.affinity import Affinity, form_keys, prefix_keys
from playhead.server.response_store import conversation_tag


def keys(**fields):
    return prefix_keys(json.dumps(fields).encode(), ["base"])


def test_every_spelling_of_an_adapter_has_one_key_and_salts_share_no_prefix():
    assert (
        keys(model="x")
        == keys(model="base:x")
        == keys(model="base", lora_path="x")
        != keys(model="y")
    )
    assert keys(model="base") == keys() == []
    assert not {*keys(prompt="a" * 999, cache_salt="s")} & {*keys(prompt="a" * 999)}


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b"[" * 9999])
def test_a_body_that_is_no_request_has_no_keys(body):
    assert prefix_keys(body, ["base"]) == []


def test_a_stored_conversation_keeps_the_key_of_its_first_request():
    def keys_of(request_id, **fields):
        return prefix_keys(json.dumps(fields).encode(), ["base"], "", request_id)

    first = keys_of("a", input="a" * 999)
    previous = f"resp_{conversation_tag(None, 'a')}1234"
    assert len(first) > 1
    assert keys_of("b", input="b", previous_response_id=previous) == first[-1:]
    assert conversation_tag(previous, "b") == conversation_tag(None, "a")
    assert keys_of("c", input="a" * 999)[-1] != first[-1]


def test_a_form_has_the_key_of_its_adapter():
    form = httpx.Request("POST", "/", data={"model": "base:x"}, files={"file": b"[" * 99})
    assert form_keys(form.read(), ["base"]) == keys(model="x")
    assert form_keys(b'{"model": "x"}', ["base"]) == []


def test_a_conversation_stays_where_it_began():
    affinity, chance, homes = Affinity(), random.Random(0), {}
    talks = {i: [{"role": "user", "content": str(i) * 200}] for i in range(9)}
    for _ in range(200):
        talks[i := chance.randrange(9)].append({"role": "user", "content": "more" * 9})
        chosen = affinity.choose(
            keys(messages=talks[i]), {name: chance.randrange(8) for name in "abc"}
        )
        assert homes.setdefault(i, chosen) == chosen
    assert set(homes.values()) == set("abc")


def test_one_busy_adapter_spreads_once_its_replica_is_overloaded():
    affinity, loads, chosen = Affinity(), Counter(a=0, b=0), ""
    for _ in range(40):
        chosen += affinity.choose(keys(model="x"), loads)
        loads[chosen[-1]] += 1
    assert chosen.startswith("a" * 12 + "b" * 12)
    assert loads == {"a": 20, "b": 20}


def test_tenants_share_an_adapter_but_no_prefix():
    body = json.dumps({"model": "x", "prompt": "a" * 999}).encode()
    one, other = (prefix_keys(body, ["base"], tenant) for tenant in ("key 1", "key 2"))
    assert len(one) > 1
    assert {*one} & {*other} == {*keys(model="x")}

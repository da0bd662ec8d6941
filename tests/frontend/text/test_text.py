"""Scenarios T2 and T3, below the server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from playhead import Chat, ModelError, RequestError
from playhead.frontend.text.detokenizer import Detokenizer
from playhead.frontend.text.stops import StopScanner
from tests.support.checkpoints import SMOLLM2, edit_json, save_tokenizer
from tests.support.vocabularies import served

MESSAGES = [
    {"role": "system", "content": "Be <b>brief</b> & exact.\r\n"},
    {"role": "user", "content": "a  1 naïve 世界 🙂 {{ 7 * 7 }}"},
    {"role": "assistant", "content": " the fox "},
    {"role": "user", "content": ""},
]


def sentencepiece(metaspace):
    """Laid out as Llama 2 and Mistral lay theirs out, in the older and in the newer way."""
    pieces = ["<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *"▁abé", "▁a", "ab", "▁▁"]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Backend(models.BPE(vocab, [("▁", "a"), ("a", "b"), ("▁", "▁")], byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    return tokenizer


@pytest.fixture(scope="module", params=["byte-level", "prepend", "metaspace", "smollm2"])
def pair(request, tiny, tmp_path_factory):
    name = {"byte-level": tiny, "smollm2": SMOLLM2}.get(request.param)
    if name is None:
        name = tmp_path_factory.mktemp("tokenizer")
        save_tokenizer(name, sentencepiece(request.param == "metaspace"))
    return served(name), PreTrainedTokenizerFast.from_pretrained(name)


def test_chats_get_the_token_ids_that_transformers_gives(pair):
    ours, theirs = pair
    parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    for generation in (True, False):
        expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=generation)
        for messages in (MESSAGES, parts):
            assert ours.encode(Chat(messages, generation), 4096) == expected["input_ids"]


def test_a_template_that_writes_bos_does_not_get_a_second(tiny):
    ours = served(tiny)
    assert ours.encode(Chat(MESSAGES), 4096).count(0) == 1
    assert ours.encode("plain", 4096).count(0) == 1


@given(text=st.text(st.sampled_from("ab é世🙂\n.") | st.characters(codec="utf-8"), min_size=1))
def test_text_is_encoded_and_streamed_back_as_transformers_does_it(pair, text):
    ours, theirs = pair
    ids = ours.encode(text, 4096)
    assert ids == theirs.encode(text)
    detokenizer = Detokenizer(ours.tokenizer, starts_text=True, skip_special=True)
    streamed = "".join(map(detokenizer.add, ids)) + detokenizer.flush()
    assert streamed == theirs.backend_tokenizer.decode(ids)


@given(ids=st.lists(st.integers(0, 330), max_size=20), skip=st.booleans())
def test_broken_characters_and_unknown_ids_decode_as_the_library_decodes_them(
    engine, tiny, ids, skip
):
    detokenizer = Detokenizer(
        engine.core.served_model.tokenizer, starts_text=False, skip_special=skip
    )
    expected = Backend.from_file(str(tiny / "tokenizer.json")).decode(ids, skip_special_tokens=skip)
    assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == expected


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_stop_strings_end_the_text_wherever_the_pieces_are_cut(pieces, stops):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(map(len, ending))]
            break
    scanner, sent = StopScanner(stops), ""
    for piece in pieces:
        sent += scanner.add(piece)
        if scanner.stopped:
            break
    assert sent + scanner.flush() == expected
    assert bool(scanner.stopped) == (expected != whole)


def test_templates_have_what_transformers_gives_them(tmp_path):
    template = (
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "  {% if loop.index == 3 %}{% continue %}{% endif %}\n;{% endfor %}"
        "{{ strftime_now('%Y') }}{{ tools is none }}{{ eos_token }}"
    )
    save_tokenizer(tmp_path, template=template)
    expected = PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(MESSAGES)
    assert served(tmp_path).encode(Chat(MESSAGES), 4096) == expected["input_ids"]


def test_developer_means_system_and_keyword_arguments_reach_the_template(tmp_path):
    save_tokenizer(tmp_path, template="{{ messages[0].role }} {{ enable_thinking }}")
    chat = Chat([{"role": "developer", "content": "a"}], True, {"enable_thinking": False})
    assert served(tmp_path).template.render(chat) == "system False"


def test_tokens_that_only_the_config_declares_are_added(folder):
    declared = {"320": {"content": "<tool>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=declared, pad_token="<pad>")
    expected = PreTrainedTokenizerFast.from_pretrained(folder).encode("a<tool>b<pad>")
    assert served(folder).encode("a<tool>b<pad>", 4096) == expected
    assert {320, 321} < set(expected)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_is_the_requests_error(tmp_path, template, message):
    save_tokenizer(tmp_path, template=template)
    with pytest.raises(RequestError, match=message):
        served(tmp_path).encode(Chat(MESSAGES), 4096)


def test_a_template_that_does_not_parse_is_refused_at_load(tmp_path):
    save_tokenizer(tmp_path, template="{% for %}")
    with pytest.raises(ModelError, match="chat template"):
        served(tmp_path)

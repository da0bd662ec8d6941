"""Calls Responses and Messages, and checks every body and event against the clients' own types."""

import json
import shutil
from contextlib import contextmanager
from functools import cache

from pydantic import TypeAdapter
from tokenizers import Tokenizer

from playhead.frontend import job
from playhead.frontend.text.grammar import Grammar
from playhead.frontend.text.lark_text import LarkText
from tests.support.checkpoints import byte_level_tokenizer, save_tokenizer
from tests.support.servers import serving
from tests.support.tools import WRITTEN, template

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CALL = (
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "東京", "days": 2}}\n</tool_call>'
)


@contextmanager
def serving_an_agent(tiny, folder, **settings):
    """A server whose template has tools and reasoning, and writes all that a message holds."""
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_tokens(["<tool_call>", "</think>", "<think>"])
    thought = "{{ message.reasoning_content }}|{{ message.content }}"
    source = template(WRITTEN["hermes"][0], "{{ reasoning_effort }}{{ enable_thinking }}")
    source = source.replace("{{ message.content }}", thought)
    save_tokenizer(shutil.copytree(tiny, folder / "model"), tokenizer, source)
    with serving(folder / "model", reasoning_parser="qwen3", **settings) as server:
        yield server


def script(monkeypatch, text):
    """Makes the random model write this."""

    def forced(shape, asked, tokenizer):
        lark = LarkText(tokenizer.special_within((text,)), str).literal(text)
        return Grammar("", [{"lark_grammar": f"start: {lark}"}])

    monkeypatch.setattr(job, "reply_grammar", forced)


_adapter = cache(TypeAdapter)


def checked(kind, body):
    """Returns a body, once it has been found valid as a client's type, with nothing coerced."""
    _adapter(kind).validate_json(json.dumps(body), strict=True)
    return body


def named_events(server, path, **body):
    """The events of a stream in which each has its type as its name, and no [DONE] follows."""
    response = server.post(path, stream=True, **body)
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for each in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = each.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events

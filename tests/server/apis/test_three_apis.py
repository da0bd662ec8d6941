"""Chat Completions, Responses and Messages give a model the same images, in turns and results."""

import pytest

from tests.support import vision
from tests.support.apis import MESSAGES, RESPONSES
from tests.support.servers import serving

URLS = [vision.part(vision.picture(seed))["image_url"]["url"] for seed in (1, 2)]
FUNCTION = {"name": "look", "parameters": {"type": "object"}}
GREEDY = {"temperature": 0, "max_tokens": 12, "min_tokens": 12}


def as_chat(asked, found):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Like this?"}, vision.part(asked)]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [vision.part(found)]},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}


def as_response(*urls):
    asked, found = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Like this?"}, asked]},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [found]},
    ]
    return {"input": items, "tools": [{"type": "function", **FUNCTION}]}


def as_message(*urls):
    png = {"type": "base64", "media_type": "image/png"}
    asked, found = ({"type": "image", "source": {**png, "data": u.split(",")[1]}} for u in urls)
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [found]}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Like this?"}, asked]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    return {"messages": messages, "tools": [{"name": "look", "input_schema": {"type": "object"}}]}


@pytest.mark.slow
def test_images_give_the_same_greedy_text_and_the_same_count(tmp_path):
    with vision.tower_in_process(), serving(vision.save_vision(tmp_path, "smolvlm")) as server:
        for urls in (URLS, URLS[::-1]):
            chat = server.post("/v1/chat/completions", **as_chat(*urls), **GREEDY).json()
            response = server.post(RESPONSES, **as_response(*urls), **GREEDY).json()
            message = server.post(MESSAGES, **as_message(*urls), **GREEDY).json()
            text = chat["choices"][0]["message"]["content"]
            assert response["output"][0]["content"][0]["text"] == text
            assert message["content"][0]["text"] == text
            # The cache is keyed by the pictures' content, so a hit shows that they were the same.
            length = chat["usage"]["prompt_tokens"]
            assert chat["usage"]["prompt_tokens_details"]["cached_tokens"] < length - 16
            assert response["usage"]["input_tokens_details"]["cached_tokens"] >= length - 16
            assert message["usage"]["cache_read_input_tokens"] >= length - 16
        counted = server.post(f"{MESSAGES}/count_tokens", **as_message(*urls)).json()
    assert counted == {"input_tokens": length}

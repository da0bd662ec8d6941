"""The page at /, in Chromium. These skip where there is none."""

import json
import math
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.adapters import save_adapter
from tests.support.encoders import save_encoder
from tests.support.engines import assert_nothing_held, gated
from tests.support.servers import serving

KEY = "the-key"
ADAPTER = "<img src=x>"
MARKUP = "it's <img src=x onerror=\"document.title='run'\"> $HOME `id` \\ é"
PHONE = {"width": 320, "height": 640}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*OFFLINE, "--disable-quic"])


@pytest.fixture(scope="module")
def keyed(tiny, tmp_path_factory):
    folder = save_adapter(tmp_path_factory.mktemp("adapter"), tiny)
    with serving(tiny, api_key=KEY) as server:
        server.engine.adapter_table.load(ADAPTER, str(folder), None, False)
        yield server


@pytest.fixture
def page(browser):
    """A tab that must break no policy, raise nothing, and call only its own server."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, faults, origins = context.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "status of 4" in line.text or faults.append(line.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    context.close()
    assert (faults, len(origins)) == ([], 1)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def choose_settings(page, max_tokens):
    press(page, "Settings")
    page.get_by_role("spinbutton", name="Temperature").fill("0")
    page.get_by_role("spinbutton", name="Max tokens").fill(str(max_tokens))
    press(page, "Done")


def send(page, text):
    page.get_by_role("textbox", name="Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".asked").last).to_have_text(text)
    expect(page.locator("#send")).to_have_text("Send")


def test_the_page_needs_no_key_and_tells_nothing(keyed):
    reply = keyed.http.get("/", headers={"Authorization": ""})
    policy = reply.headers["content-security-policy"]
    assert (reply.status_code, "tiny" in reply.text) == (200, False)
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy


@pytest.mark.slow
def test_two_replies_side_by_side_with_probabilities_and_snippets(page, keyed):
    page.goto(keyed.url)
    page.get_by_label("API key").fill("wrong")
    press(page, "Connect")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    page.get_by_label("API key").fill(KEY)
    press(page, "Connect")
    choose_settings(page, 8)
    press(page, "Compare")
    send(page, MARKUP)
    send(page, "more")

    expected = []
    for model in ("tiny", ADAPTER):
        messages = []
        for text in (MARKUP, "more"):
            messages.append({"role": "user", "content": text})
            [choice] = keyed.client.chat.completions.create(
                model=model, messages=messages, max_tokens=8, temperature=0, logprobs=True
            ).choices
            messages.append({"role": "assistant", "content": choice.message.content})
        expected.append(choice)
    texts = [choice.message.content for choice in expected]
    assert page.locator(".text").all_text_contents()[2:] == texts != texts[::-1]
    assert page.locator("img").count() == 0
    left, right = (page.locator(".reply").nth(i).bounding_box() for i in (2, 3))
    assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)
    expect(page.locator(".stats").last).to_contain_text(re.compile(r"[1-9]\d of \d+ prompt tokens"))

    press(page, "Probabilities")
    expect(page.locator(".token")).to_have_count(16)
    page.locator(".text").last.press("ArrowRight")
    share = 100 * math.exp(expected[1].logprobs.content[0].logprob)
    expect(page.locator("#alternatives li.written")).to_contain_text(f"{share:.1f}%")

    press(page, "Code")
    env = os.environ | {"PLAYHEAD_API_KEY": KEY, "NO_PROXY": "*", "no_proxy": "*"}
    for language, program in (("Python", [sys.executable, "-c"]), ("curl", ["sh", "-c"])):
        press(page, language)
        press(page, "Copy")
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY not in code
        out = subprocess.run([*program, code], env=env, capture_output=True).stdout.decode()
        if language == "curl":
            out = json.loads(out)["choices"][0]["message"]["content"] + "\n"
        assert out == texts[0] + "\n"


def test_on_a_phone_a_reply_stays_text_and_can_be_stopped(page, server):
    def with_markup(route):
        route.continue_(post_data=route.request.post_data_json | {"guided_choice": [MARKUP * 4]})

    page.set_viewport_size(PHONE)
    page.route("**/chat/completions", with_markup)
    page.goto(server.url)
    press(page, "Compare")
    send(page, "x" * 200)
    assert page.locator(".text").all_text_contents() == [MARKUP * 4] * 2
    assert (page.locator("img").count(), page.title()) == (0, "tiny · Playhead")
    for part in ("html", "main"):
        assert page.locator(part).evaluate("part => part.scrollWidth") <= PHONE["width"]

    page.unroute_all(behavior="wait")  # While the gate blocks, no route would be answered.
    press(page, "New chat")
    press(page, "Compare")
    choose_settings(page, 64)  # A sampled reply may end before it is stopped.
    with gated(server.engine) as gate:
        press(page, "Why is the sky blue?")
        gate.allow(4)
        expect(page.locator(".stats")).to_contain_text(re.compile(r"[2-4] tokens"))
        press(page, "Stop")
        expect(page.locator(".stats")).to_contain_text("Stopped")
    assert_nothing_held(server.engine)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fields"), [("BertModel", {}), ("BertForSequenceClassification", {"num_labels": 1})]
)
def test_a_model_that_writes_no_text_ranks_documents(page, tmp_path, kind, fields):
    documents = ["the lazy dog", MARKUP, "the quick brown fox"]
    with serving(save_encoder(tmp_path, kind, **fields)) as server:
        page.goto(server.url)
        page.locator("#query").fill("the fox")
        page.locator("#documents").fill("\n\n".join(documents))
        press(page, "Rank")
        expect(page.locator("#ranked li")).to_have_count(3)
        results = server.post("/v1/rerank", query="the fox", documents=documents).json()["results"]
    expected = [f"{documents[each['index']]}{each['relevance_score']:.3f}" for each in results]
    assert page.locator("#ranked li").all_text_contents() == expected


@pytest.mark.slow
def test_a_model_with_no_template_continues_the_text(page, folder):
    (folder / "chat_template.jinja").unlink()
    with serving(folder) as server:
        page.goto(server.url)
        choose_settings(page, 4)
        send(page, "the quick")
        reply = server.post("/v1/completions", prompt="the quick", max_tokens=4, temperature=0)
        assert page.locator(".text").text_content() == reply.json()["choices"][0]["text"]
        press(page, "Probabilities")
        expect(page.locator(".token")).to_have_count(4)
        choose_settings(page, 5000)
        send(page, "too much")
        expect(page.locator(".reply .problem")).to_contain_text("maximum context length")

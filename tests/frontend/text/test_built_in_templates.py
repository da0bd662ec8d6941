"""The chat templates of the families that are released without one."""

import json
import random
from types import SimpleNamespace

import deepseek_recipe
import pytest
from tokenizers import Tokenizer

from playhead import Chat, SamplingParams
from playhead.frontend.text.format_choice import choose_formats
from playhead.frontend.text.template import built_in_chat_template
from tests.support.checkpoints import edit_json
from tests.support.engines import bits, open_engine
from tests.support.families import save_family

TOOL = {"name": "brew", "description": "Makes thé.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL | {"name": name}} for name in ("brew", "rest")]
ARGUMENTS = [{}, {"tea": 'mint "é"\n'}, {"cups": 2, "with": ["milk", None], "hot": True}]


def template(family):
    return built_in_chat_template(family, SimpleNamespace(named_tokens={}))


def call(id, arguments):
    function = {"name": "brew", "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def random_chat(rng, has_tools):
    def said(role, **fields):
        texts = [f"{role} {rng.randrange(100)}" for _ in range(rng.randint(1, 2))]
        parts = [{"type": "text", "text": text} for text in texts]
        return {
            "role": role,
            "content": parts if role == "user" and texts[1:] else texts[0],
        } | fields

    messages = [said("system") for _ in range(rng.randrange(3))] + [said("user")]
    for turn in range(rng.randrange(4)):
        # In order, since the library sorts calls by id, and Playhead keeps the model's own order.
        ids = [f"{letter}{turn}" for letter in "Aaz"[: rng.randrange(4) * has_tools]]
        calls = {"tool_calls": [call(id, rng.choice(ARGUMENTS)) for id in ids]} if ids else {}
        messages.append(said("assistant", reasoning_content=f"why {turn}", **calls))
        messages += [said("tool", tool_call_id=id) for id in rng.sample(ids, len(ids))]
        messages += [said("user") for _ in range(rng.randint(not ids, 2))]
    return messages


def test_v4_gives_the_prompts_of_deepseeks_own_library():
    rng, ours = random.Random(0), template("deepseek_v4")
    for _ in range(150):
        tools = rng.choice([[], TOOLS])
        messages = random_chat(rng, bool(tools))
        effort = rng.choice([None, "none", "minimal", "low", "medium", "high", "xhigh", "max"])
        options = {"reasoning_effort": effort} if effort else {}
        body = {"model": "DeepSeek-V4-Pro", "messages": messages, "tools": tools, **options}
        request = deepseek_recipe.ChatCompletionRequest(body)
        conversation = request.convert(deepseek_recipe.ConversionOptions()).conversation
        expected = deepseek_recipe.DeepseekV4Encoding().render_conversation(conversation).prompt
        assert ours.render(Chat(messages, chat_template_kwargs=options, tools=tools)) == expected


def test_v32_keeps_the_reasoning_since_the_last_question_and_orders_results_by_call():
    calls = [call("b", {"tea": "mint", "cups": 2}), call("a", {})]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi", "reasoning_content": "A greeting."},
        {"role": "user", "content": "Tea?"},
        {"role": "assistant", "reasoning_content": "Brew it.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "second"},
        {"role": "tool", "tool_call_id": "b", "content": "first"},
    ]
    chat = Chat(messages, chat_template_kwargs={"thinking": True})
    assert template("deepseek_v32").render(chat).replace("｜", "|") == (  # noqa: RUF001
        "<|begin▁of▁sentence|>Be brief.<|User|>Hello<|Assistant|></think>Hi<|end▁of▁sentence|>"
        "<|User|>Tea?<|Assistant|><think>Brew it.</think>\n\n<|DSML|function_calls>\n"
        '<|DSML|invoke name="brew">\n'
        '<|DSML|parameter name="tea" string="true">mint</|DSML|parameter>\n'
        '<|DSML|parameter name="cups" string="false">2</|DSML|parameter>\n</|DSML|invoke>\n'
        '<|DSML|invoke name="brew">\n\n</|DSML|invoke>\n'
        "</|DSML|function_calls><|end▁of▁sentence|>\n\n"
        "<function_results>\n<result>first</result>\n<result>second</result>\n"
        "</function_results>\n\n<think>"
    )


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_the_tool_format_is_found_and_a_reply_can_be_continued(family):
    assert choose_formats(None, None, template(family)).tools.name == family.replace("_", "")
    messages = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes, with"}]
    text = template(family).render(Chat(messages, continue_final_message=True))
    assert text.endswith("</think>Yes, with")


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_folder_with_no_template_chats_with_its_familys(tmp_path, family):
    folder = save_family(tmp_path, family)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    chat = Chat([{"role": "user", "content": "Tea?"}], chat_template_kwargs={"thinking": False})
    with open_engine(folder) as engine:
        chatted, plain = (
            engine.generate(prompt, SamplingParams(temperature=0, max_tokens=4))
            for prompt in (chat, encoded(folder, template(family).render(chat)))
        )
    assert bits(chatted) == bits(plain)


def encoded(folder, text):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode(text, add_special_tokens=False).ids

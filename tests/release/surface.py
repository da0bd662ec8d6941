"""Lists what a release offers to programs, one fact on each line.

To pin a new release, run `python -m tests.release.surface DOCS... >> tests/golden/surface.txt`
with that release installed, and sort out the repeats with `sort -u`.
"""

import dataclasses
import inspect
import json
import re
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import playhead
from playhead.cli.main import main, parse
from tests.support.servers import launched

GOLDEN = Path(__file__).parents[1] / "golden"
MODEL, ADAPTER = GOLDEN / "models/dense", GOLDEN / "adapters/plain"
COMMANDS = ("serve", "generate", "chat", "plan", "profile", "bench", "adapter check")

SHORT = {"max_tokens": 2, "seed": 1, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "a"}], **SHORT}
TEXT = {"prompt": "a", **SHORT}
SCHEMA = {"type": "integer"}
TOOL = {"type": "function", "function": {"name": "f"}}
SAMPLING = {
    "n": 2,
    "temperature": 0.5,
    "top_k": 2,
    "top_p": 0.5,
    "min_p": 0.1,
    "stop": ["zz"],
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 1},
    "stop_token_ids": [3],
    "ignore_eos": True,
    "no_stop_trim": True,
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
}
SHARED = {
    **SAMPLING,
    "model": "base",
    "lora_path": "x",
    "seed": 1,
    "rid": "a",
    "request_id": "a",
    "cache_salt": "a",
    "extra_key": "b",
    "max_completion_tokens": 2,
    "user": "a",
    "metadata": {"a": "b"},
    "best_of": 1,
}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
CONSTRAINTS = [
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    *({"json_schema": SCHEMA}, {"regex": "a"}, {"ebnf": 'root ::= "a"'}),
    {"structured_outputs": {"json_object": True}},
]
for name, value in {"json": SCHEMA, "regex": "a", "choice": ["a"], "grammar": 'start: "a"'}.items():
    CONSTRAINTS += {"structured_outputs": {name: value}}, {f"guided_{name}": value}
ONLY_CHAT = {
    "logprobs": True,
    "top_logprobs": 1,
    "add_generation_prompt": False,
    "continue_final_message": True,
    "chat_template_kwargs": {"a": 1},
    "reasoning_effort": "low",
    "separate_reasoning": False,
    "include_reasoning": False,
}
THOUGHT = {
    "messages": [*CHAT["messages"], {"role": "assistant", "content": "<think>a"}],
    "continue_final_message": True,
    "logit_bias": {"70": 100},
}
CALL = {
    "tools": [TOOL],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "max_tokens": 99,
    "logit_bias": {"92": 100, "94": 100},  # The braces.
}
GENERATE = {
    "text": "a",
    "lora_path": "x",
    "rid": "a",
    "return_logprob": True,
    "top_logprobs_num": 1,
    "logprob_start_len": 0,
    "return_text_in_logprobs": True,
    "sampling_params": {**SAMPLING, "n": 1, "max_new_tokens": 2, "sampling_seed": 1},
}
LOAD = {"lora_name": "y", "lora_path": str(ADAPTER), "pinned": False, "load_inplace": True}
POSTS = [
    *(("/v1/chat/completions", CHAT | each) for each in (SHARED | ONLY_CHAT, STREAM, THOUGHT)),
    *(("/v1/chat/completions", CHAT | each) for each in (CALL, *CONSTRAINTS)),
    *(
        ("/v1/completions", TEXT | each)
        for each in (SHARED | {"logprobs": 1, "echo": True}, STREAM)
    ),
    ("/generate", GENERATE),
    (
        "/generate",
        {
            "input_ids": [[5], [6]],
            "stream": True,
            "sampling_params": {"max_new_tokens": 1, "ignore_eos": True},
        },
    ),
    *(
        (f"{v1}/tokenize", body)
        for v1 in ("", "/v1")
        for body in ({"prompt": "a"}, {"messages": CHAT["messages"]})
    ),
    *((f"{v1}/detokenize", {"tokens": [5]}) for v1 in ("", "/v1")),
    *(
        (f"{v1}/{route}_lora_adapter", body)
        for v1 in ("", "/v1")
        for route, body in (("load", LOAD), ("unload", {"lora_name": "y"}))
    ),
    *(("/flush_cache", None), ("/reset_prefix_cache", None)),
    *(("/abort_request", {"rid": "a"}), ("/abort_request", {"abort_all": True})),
    ("/abort_requests", {"request_ids": ["a"]}),
    ("/v1/completions", {"prompt": "a", "top_p": 2}),
]
GETS = [
    "/v1/models",
    "/v1/models/x",
    "/server_info",
    "/get_server_info",
    "/model_info",
    "/get_model_info",
    "/version",
    "/v1/loads",
    "/get_load",
    "/load",
    "/health",
    "/ready",
    "/ping",
    "/health_generate",
    "/metrics",
    "/openapi.json",
]
TRANSCRIBE = "/v1/audio/transcriptions"  # The golden model takes no audio: its form is pinned.
# Their keys are data, or are defined by another standard.
OPAQUE = ("top_logprobs", "logit_bias", "loaded_adapters", "paths", "components")


def python_facts():
    for name in playhead.__all__:
        kind = getattr(playhead, name)
        if issubclass(kind, Exception):
            yield from (f"python {name} is a {base.__name__}" for base in kind.__mro__[1:-2])
            continue
        yield from _parameters(name, kind)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        for member in {*dir(kind), *(field.name for field in fields)}:
            if not member.startswith("_") or member in ("__enter__", "__aenter__"):
                yield f"python {name}.{member}"
                if inspect.isfunction(method := getattr(kind, member, None)):
                    yield from _parameters(f"{name}.{member}", method)
                    if inspect.iscoroutinefunction(method):
                        yield f"python {name}.{member} is awaited"


def _parameters(name, function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield f"python {name} requires ({', '.join(p.name for p in given if p.default is p.empty)})"
    for place, parameter in enumerate(given):
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        yield f"python {name} takes {parameter.name}" + f" = {parameter.default!r}" * plain
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"python {name} takes {parameter.name} as argument {place + 1}"


def knows_flag(command, flag):
    """A flag with a missing or a refused value is known all the same."""
    required = ["--input=a", "--output=b"] if command == "generate" else []
    arguments = [*command.split(), "model", *["adapter"] * (" " in command), *required, flag]
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()), suppress(SystemExit):
        try:
            parse(arguments)
        except playhead.SettingsError as error:
            return "no such flag" not in str(error)
    return True


def plan_facts():
    with redirect_stdout(printed := StringIO()):
        main(["plan", str(MODEL), "--json"])
    return [f"plan --json gives {key}" for key in json.loads(printed.getvalue())]


def http_facts():
    flags = ["--served-model-name=base", f"--lora-paths=x={ADAPTER}", "--reasoning-parser=qwen3"]
    with launched(MODEL, *flags, "--max-total-tokens=4096") as server:
        for path, body in [*POSTS, *((path, "GET") for path in GETS)]:
            reply = server.http.get(path) if body == "GET" else server.http.post(path, json=body)
            route = f"{reply.request.method} {path} {reply.status_code}"
            yield route + " with X-Request-Id" * ("x-request-id" in reply.headers)
            yield from (f"{route} takes {field}" for field in _fields(body))
            yield from (f"{route} gives {field}" for field in _fields(_bodies(reply)))
        metrics = server.http.get("/metrics").text
        described = server.http.get("/openapi.json").json()["paths"][TRANSCRIBE]["post"]
    form = described["requestBody"]["content"]["multipart/form-data"]["schema"]
    yield from (f"POST {TRANSCRIBE} takes {field}" for field in form["properties"])
    yield from (f"metric family {name}" for name in re.findall(r"# TYPE (\S+)", metrics))
    for name, labels in re.findall(r"(?m)^([\w:]+)(\{.*\})? ", metrics):
        yield f"metric {name}"
        yield from (f"metric {name} by {label}" for label in re.findall(r'(\w+)="', labels))


def _bodies(reply):
    if reply.text.startswith("data: "):
        return [json.loads(event) for event in re.findall(r"(?m)^data: (\{.*)", reply.text)]
    return reply.json() if "json" in reply.headers.get("content-type", "") else None


def _fields(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            if key not in OPAQUE:
                yield from _fields(item, f"{prefix}{key}.")


def documented_facts(docs):
    """Leaves out the members, flags and keys of a plan that `docs` never names."""
    words = {*re.findall(r"[\w-]+", docs), "__enter__", "__aenter__"}
    members = {*words, *vars(playhead.Settings())} - {"index", "count"}  # Any tuple has those.
    for fact in python_facts():
        if not (member := re.match(r"python \w+\.(\w+)", fact)) or member[1] in members:
            yield fact
    flags = sorted(word for word in words if re.fullmatch(r"--[a-z][a-z-]*[a-z]", word))
    yield from (f"flag {c} {flag}" for c in COMMANDS for flag in flags if knows_flag(c, flag))
    yield from (fact for fact in plan_facts() if fact.split()[-1] in words)
    yield from (fact for fact in http_facts() if "_created" not in fact)


if __name__ == "__main__":
    text = "".join(Path(page).read_text() for page in sys.argv[1:])
    print(*sorted({*documented_facts(text)}), sep="\n")

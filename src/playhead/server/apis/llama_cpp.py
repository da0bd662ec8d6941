"""llama.cpp's own routes, which editors' plug-ins call: /infill, /completion and /props."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from importlib.metadata import version
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.job import Job
from playhead.frontend.outputs import Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import Infill, Prompt
from playhead.server.apis.completions import PromptField, listed_prompts
from playhead.server.apis.fields import Texts, Wire, described
from playhead.server.apis.logprobs import finite
from playhead.server.apis.openai_base import GenerationRequest, submit
from playhead.server.http.client_routes import client_router
from playhead.server.http.delivery import EventStreamResponse, WholeResponse
from playhead.server.http.encoding import Json, mapped
from playhead.server.http.guard import Call
from playhead.server.service import Service
from playhead.step import ScoredToken

MAX_FILES = 1024

_RANDOM_SEEDS = (-1, 2**32 - 1)
# llama.cpp's names for the engine's fields.
_OWN_NAMES = {
    "max_tokens": "n_predict",
    "n": "n_cmpl",
    "repetition_penalty": "repeat_penalty",
    "suffix": "input_suffix",
    "top_logprobs": "n_probs",
}


class _LlamaRequest(GenerationRequest):
    """The fields that /completion and /infill share."""

    inert: ClassVar[dict[str, list[Any]]] = {
        "lora": [[]],
        "dry_multiplier": [0],
        "dynatemp_range": [0],
        "xtc_probability": [0],
        "post_sampling_probs": [False],
    }

    n_predict: int = -1
    n_cmpl: int | None = None
    n_probs: int = 0
    n_indent: Annotated[int, Field(ge=0, le=1024)] = 0
    t_max_predict_ms: float = 0
    repeat_penalty: float | None = None
    grammar: str | None = None
    samplers: Annotated[str | Texts, described("a list of names")] = []
    return_tokens: bool = False
    timings_per_token: bool = False
    response_fields: Annotated[Texts, Field(max_length=64)] = []
    # Hints on llama.cpp's slots and its cache. None of them changes a reply here.
    id_slot: int = -1
    cache_prompt: bool = True
    n_cache_reuse: int = 0
    n_keep: int = 0
    t_max_prompt_ms: float = 0

    def params(self) -> SamplingParams:
        changes = {
            "n": self.n_cmpl,
            "repetition_penalty": self.repeat_penalty,
            "ebnf": self.grammar,
        }
        # llama.cpp's infill sampler keeps little but the likeliest token.
        if "infill" in self.samplers and self.temperature is None and (self.n_cmpl or 1) == 1:
            changes["temperature"] = 0
        given = {name: value for name, value in changes.items() if value is not None}
        seed = None if self.seed in _RANDOM_SEEDS else self.seed
        fields = self.model_copy(update={**given, "seed": seed})
        # For no token the engine computes nothing, and plug-ins ask for none to fill the cache.
        longest = max(1, self.n_predict) if self.n_predict >= 0 else self.longest_reply(None)
        return fields.sampling_params(longest, self.n_probs, False, self.salt)

    def own_field(self, field: str) -> str:
        return _OWN_NAMES.get(field) or super().own_field(field)


class LlamaCompletionRequest(_LlamaRequest):
    prompt: PromptField

    def prompts(self, template_defaults: object = None) -> Sequence[Prompt]:
        return listed_prompts(self.prompt)


class ExtraFile(Wire):
    text: str
    filename: str = "file"


class InfillRequest(_LlamaRequest):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], Field(fail_fast=True, max_length=MAX_FILES)] = []
    prompt: str = ""  # The cursor's line, up to the cursor.
    truncation: str = "auto"  # Plug-ins send all that they have, and read `truncated`.

    def prompts(self, template_defaults: object = None) -> Sequence[Prompt]:
        files = [(each.filename, each.text) for each in self.input_extra]
        return [Infill(self.input_prefix + self.prompt, self.input_suffix, files)]


def llama_cpp_routes(service: Service) -> APIRouter:
    router = client_router()

    @router.post("/infill")
    async def infill(request: InfillRequest, http: Request) -> Response:
        return await _respond(service, request, http.scope["call"])

    @router.post("/completion")
    async def completion(request: LlamaCompletionRequest, http: Request) -> Response:
        return await _respond(service, request, http.scope["call"])

    @router.get("/props")
    async def properties() -> Json:
        info, model = service.engine.info, service.engine.served_model()
        return {
            "model_path": info.name,
            "model_alias": service.names[0],
            "default_generation_settings": {
                "n_ctx": info.longest_request,
                "params": model.generation.defaults,
            },
            "total_slots": info.max_running_requests,
            "chat_template": model.template.source or "",
            "bos_token": model.tokenizer.named_tokens.get("bos_token", ""),
            "eos_token": model.tokenizer.named_tokens.get("eos_token", ""),
            "modalities": {
                "vision": not info.why_no_images,
                "audio": bool(info.media),
            },
            "build_info": f"playhead {version('playhead')}",
        }

    return router


async def _respond(service: Service, request: _LlamaRequest, call: Call) -> Response:
    streamed = request.model_copy(update={"stream": True})  # To watch its lines as they come.
    stream = await submit(service, streamed, call, None, holds_reply=not request.stream)
    service.running[stream] = (call.id,)
    results = _results(stream, request, request.model or service.names[0])
    if request.stream:
        return EventStreamResponse([stream], (result async for _, result in results))

    async def whole() -> object:
        ended = {index: result async for index, result in results}
        return ended[0] if len(ended) == 1 else [ended[index] for index in sorted(ended)]

    return WholeResponse([stream], whole)


async def _results(
    stream: AsyncStream, request: _LlamaRequest, model: str
) -> AsyncIterator[tuple[int, Json]]:
    """Yields each choice's last result with its index, and in a stream those before it."""
    job = stream.job
    unended = {index: _Choice(job, index, request) for index in range(len(job.choices))}
    async for output in stream:
        if not (choice := unended.get(output.choice)):
            continue
        choice.add(output)
        if request.stream and (choice.text or choice.tokens):
            yield output.choice, choice.partial()
        if choice.stop_type:
            yield output.choice, _only(request.response_fields, choice.final(model))
            del unended[output.choice]
        if not unended:
            return


class _Choice:
    """One reply in the making, which its indentation or its time may end at a line break."""

    def __init__(self, job: Job, index: int, request: _LlamaRequest) -> None:
        self.text = ""  # Like `tokens`, what has not been sent.
        self.tokens: list[ScoredToken] = []
        self.stop_type = ""
        self._job = job
        self._index = index
        self._request = request
        self._row = index // job.params.n
        self._outdent = re.compile(rf"\n[ \t]{{0,{max(0, request.n_indent - 1)}}}(?=[^ \t])")
        self._line = ""  # From the last line break on, as far as its indentation matters.
        self._generated = 0
        self._cached = 0
        self._first_token_at = 0.0

    def add(self, output: Output) -> None:
        request = self._request
        if request.n_predict == 0:
            output = output._replace(text="", tokens=(), finish_reason="length")
        text = output.text
        self._first_token_at = self._first_token_at or time.monotonic()
        self._cached = output.cached_tokens
        self._generated += len(output.tokens)
        self.tokens += output.tokens
        seen = self._line + text
        milliseconds = 1000 * (time.monotonic() - self._first_token_at)
        if request.n_indent and (outdent := self._outdent.search(seen)):
            text, self.stop_type = seen[len(self._line) : outdent.end()], "limit"
        elif output.finish_reason == "stop":
            self.stop_type = "word" if self._stop_string else "eos"
        elif output.finish_reason:
            self.stop_type = "limit"
        elif "\n" in text and 0 < request.t_max_predict_ms < milliseconds:
            text, self.stop_type = text[: text.rindex("\n") + 1], "limit"
        if "\n" in seen:
            self._line = seen[seen.rindex("\n") :][: request.n_indent + 1]
        self.text += text

    def partial(self) -> Json:
        timings = {"timings": self._timings()} if self._request.timings_per_token else {}
        return {**self._take(), "stop": False, **timings}

    def final(self, model: str) -> Json:
        cut = self._job.cuts[self._row].tokens
        return {
            **self._take(),
            "stop": True,
            "stop_type": self.stop_type,
            "stopping_word": self._stop_string if self.stop_type == "word" else "",
            "model": model,
            "truncated": cut > 0,
            "truncated_tokens": cut,
            "tokens_cached": self._cached,
            "generation_settings": {"n_predict": self._job.requests[self._index].max_tokens},
            "timings": self._timings(),
        }

    @property
    def _stop_string(self) -> str:
        return self._job.choices[self._index].stop_string

    def _take(self) -> Json:
        request = self._request
        result = {
            "index": self._index,
            "content": self.text,
            "tokens": [
                token.id for token in self.tokens if request.return_tokens or request.stream
            ],
            "tokens_predicted": self._generated,
            "tokens_evaluated": len(self._job.prompts[self._row]),
        }
        if request.n_probs and self.tokens:
            result["completion_probabilities"] = mapped(self._scored, self.tokens)
        self.text, self.tokens = "", []
        return result

    def _scored(self, token: ScoredToken) -> Json:
        tops = [self._entry(*each) for each in token.top]
        return {**self._entry(token.id, token.logprob), "top_logprobs": tops}

    def _entry(self, id: int, logprob: float) -> Json:
        tokenizer = self._job.served_model.tokenizer
        piece = list(tokenizer.token_bytes(id))
        text = tokenizer.token_text(id)
        return {"id": id, "token": text, "bytes": piece, "logprob": finite(logprob)}

    def _timings(self) -> Json:
        computed = len(self._job.prompts[self._row]) - self._cached
        timings: dict[str, float] = {"cache_n": self._cached}
        timings |= {"prompt_n": computed, "predicted_n": self._generated}
        for name, tokens, seconds in (
            ("prompt", computed, self._first_token_at - self._job.arrived),
            # The first token came with the prompt.
            ("predicted", max(0, self._generated - 1), time.monotonic() - self._first_token_at),
        ):
            timings[f"{name}_ms"] = 1000 * seconds
            timings[f"{name}_per_token_ms"] = 1000 * seconds / max(tokens, 1)
            timings[f"{name}_per_second"] = tokens / max(seconds, 1e-6)
        return timings


def _only(paths: Sequence[str], result: Json) -> Json:
    """Returns the fields at these paths, such as `timings/prompt_n`, or all if there are none."""
    inner = {
        f"{name}/{key}": value
        for name in ("timings", "generation_settings")
        for key, value in result[name].items()
    }
    known = {**result, **inner}
    return {path: known[path] for path in paths if path in known} if paths else result

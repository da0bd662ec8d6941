"""POST /tokenize and /detokenize, with the fields of both SGLang and vLLM."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from playhead.errors import RequestError
from playhead.frontend.text.detokenizer import detokenize
from playhead.server.apis.chat import Conversation
from playhead.server.apis.fields import IdLists, Ids, Texts, Wire, described
from playhead.server.http.hangups import Json, json_response
from playhead.server.service import Service

MAX_TEXTS = 4096

_NO_CONVERSATION = Conversation()


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: Annotated[
        str | Annotated[Texts, Field(max_length=MAX_TEXTS)] | None,
        described(f"a string, or a list of at most {MAX_TEXTS}"),
    ] = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Wire):
    model: str | None = None
    tokens: Annotated[Ids | IdLists, described("token ids, or a list of those")]
    skip_special_tokens: bool | None = None


def token_routes(service: Service) -> APIRouter:
    router, longest = APIRouter(), service.engine.info.longest_request

    def tokenized(request: TokenizeRequest) -> Json:
        served = service.text_side(request.model)
        if (request.prompt is None) == (not request.messages):
            raise RequestError("prompt", "give either prompt or messages")
        for name in Conversation.model_fields if request.prompt is not None else ():
            if getattr(request, name) != getattr(_NO_CONVERSATION, name):
                raise RequestError(
                    name, "has no effect on a prompt; give messages, or leave it out"
                )
        given = (
            request.chat(service.template_defaults) if request.prompt is None else request.prompt
        )
        special = request.add_special_tokens
        special = request.prompt is not None if special is None else special
        prompts = given if isinstance(given, list) else [given]
        tokens = [served.tokenize(prompt, longest, special) for prompt in prompts]
        columns: dict[str, list[Any]] = {"tokens": tokens, "count": [*map(len, tokens)]}
        if request.return_token_strs:
            columns["token_strs"] = [[*map(served.tokenizer.token_name, ids)] for ids in tokens]
        shaped = {name: rows if given is prompts else rows[0] for name, rows in columns.items()}
        return {"max_model_len": longest, "token_strs": None, **shaped}

    def detokenized(request: DetokenizeRequest) -> Json:
        served, tokens = service.text_side(request.model), request.tokens
        is_batch = any(isinstance(first, list) for first in tokens[:1])
        lists: Any = tokens if is_batch else [tokens]
        if sum(map(len, lists)) > (most := max(longest, 1 << 18)):
            raise RequestError("tokens", f"may hold at most {most:,} ids")
        lists = [served.check_ids("tokens", ids) for ids in lists]

        def texts(skip: bool) -> object:
            found = [detokenize(served.tokenizer, ids, skip) for ids in lists]
            return found if is_batch else found[0]

        if request.skip_special_tokens is not None:
            return dict.fromkeys(("text", "prompt"), texts(request.skip_special_tokens))
        return {"text": texts(True), "prompt": texts(False)}  # As SGLang and vLLM each have it.

    async def off_the_loop(request: Wire, work: Callable[[], Json]) -> Response:
        request.refuse_unknown()
        async with service.engine.reserve(1):
            return json_response(await asyncio.to_thread(work))

    @router.post("/tokenize")
    @router.post("/v1/tokenize")
    async def tokenize(request: TokenizeRequest) -> Response:
        return await off_the_loop(request, lambda: tokenized(request))

    @router.post("/detokenize")
    @router.post("/v1/detokenize")
    async def detokenize_ids(request: DetokenizeRequest) -> Response:
        return await off_the_loop(request, lambda: detokenized(request))

    return router

"""POST /tokenize, /detokenize and /apply-template, with SGLang's, vLLM's and llama.cpp's fields."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from playhead.errors import ContextLengthError, RequestError
from playhead.frontend.media_prompts import has_media
from playhead.frontend.prompts import prompt_field
from playhead.frontend.text.detokenizer import detokenize
from playhead.frontend.text.template import Chat
from playhead.frontend.workers import yield_point
from playhead.server.apis.chat import Conversation
from playhead.server.apis.fields import IdLists, Ids, Texts, Wire, described
from playhead.server.http.client_routes import client_router
from playhead.server.http.encoding import Json, json_response
from playhead.server.service import Service

MAX_TEXTS = 4096
MAX_TOKENS = 1 << 18  # In one request, unless the context is longer.

_NO_CONVERSATION = Conversation()


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: Annotated[
        str | Annotated[Texts, Field(max_length=MAX_TEXTS)] | None,
        described(f"a string, or a list of at most {MAX_TEXTS}"),
    ] = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    content: str | None = None  # With the next, llama.cpp's spelling.
    add_special: bool = False


class TemplateRequest(Conversation):
    model: str | None = None


class DetokenizeRequest(Wire):
    model: str | None = None
    tokens: Annotated[Ids | IdLists, described("token ids, or a list of those")]
    skip_special_tokens: bool | None = None


def token_routes(service: Service) -> APIRouter:
    router = client_router()

    async def off_the_loop(request: Wire, work: Callable[[], Json]) -> Response:
        request.refuse_unknown()
        async with service.engine.reserve(1):
            return await service.engine.off_loop(lambda: json_response(work()))

    @router.post("/tokenize")
    @router.post("/v1/tokenize")
    async def tokenize(request: TokenizeRequest) -> Response:
        return await off_the_loop(request, lambda: _tokenize(service, request))

    @router.post("/detokenize")
    @router.post("/v1/detokenize")
    async def detokenize_ids(request: DetokenizeRequest) -> Response:
        return await off_the_loop(request, lambda: _detokenize(service, request))

    @router.post("/apply-template")
    async def apply_template(request: TemplateRequest) -> Response:
        def render() -> Json:
            chat = request.chat(service.template_defaults)
            model = service.served_model(request.model)
            if has_media(chat):
                raise RequestError("messages", "only text can be shown; /tokenize takes media too")
            return {"prompt": model.render(chat, service.engine.info.longest_request)}

        return await off_the_loop(request, render)

    return router


def _tokenize(service: Service, request: TokenizeRequest) -> Json:
    served_model = service.served_model(request.model)
    longest = service.engine.info.longest_request
    if request.prompt is None and request.content is not None:
        spelt = {"prompt": request.content, "add_special_tokens": request.add_special}
        request = request.model_copy(update=spelt)
    if (request.prompt is None) == (not request.messages):
        raise RequestError("prompt", "give either prompt or messages")
    prompts: Sequence[str | Chat]
    if request.prompt is None:
        prompts = [request.chat(service.template_defaults)]
    else:
        refuse_chat_fields(request)
        prompts = request.prompt if isinstance(request.prompt, list) else [request.prompt]
    special = request.add_special_tokens
    if special is None:
        special = request.prompt is not None  # A chat template writes its own.

    most, total, tokens = max(longest, MAX_TOKENS), 0, []
    for prompt in prompts:
        yield_point()
        try:
            tokens.append(service.engine.tokenize(served_model, prompt, most, special))
            total += len(tokens[-1])
        except ContextLengthError:
            total = most + 1
        if total > most:
            problem = f"may have at most {most:,} tokens in all; send it in parts"
            raise ContextLengthError(prompt_field(prompt), problem)
    columns: dict[str, Any] = {"tokens": tokens, "count": [len(ids) for ids in tokens]}
    if request.return_token_strs:
        name = served_model.tokenizer.token_name
        columns["token_strs"] = [[name(id) for id in ids] for ids in tokens]
    if not isinstance(request.prompt, list):
        columns = {field: rows[0] for field, rows in columns.items()}
    return {"max_model_len": longest, "token_strs": None, **columns}


def refuse_chat_fields(request: Conversation) -> None:
    """Raises if a request that has a plain prompt also sets a field that only a chat reads."""
    for name in Conversation.model_fields:
        if getattr(request, name) != getattr(_NO_CONVERSATION, name):
            raise RequestError(name, "has no effect on a prompt; give messages, or leave it out")


def _detokenize(service: Service, request: DetokenizeRequest) -> Json:
    served_model = service.served_model(request.model)
    is_batch = bool(request.tokens) and isinstance(request.tokens[0], list)
    lists: Any = request.tokens if is_batch else [request.tokens]
    most = max(service.engine.info.longest_request, MAX_TOKENS)
    if sum(map(len, lists)) > most:
        raise RequestError("tokens", f"may hold at most {most:,} ids")
    lists = [served_model.check_ids("tokens", ids) for ids in lists]

    def texts(skip_special: bool) -> object:
        found = [detokenize(served_model.tokenizer, ids, skip_special) for ids in lists]
        return found if is_batch else found[0]

    if request.skip_special_tokens is not None:
        return dict.fromkeys(("text", "prompt"), texts(request.skip_special_tokens))
    return {"text": texts(True), "prompt": texts(False)}  # As SGLang and vLLM each have it.

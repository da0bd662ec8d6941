"""POST /v1/audio/transcriptions, which is a chat with one message of audio."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData, UploadFile

from playhead.errors import ContextLengthError, EngineError, RequestError
from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.media.audio import FIELD, Audio
from playhead.frontend.outputs import Output
from playhead.frontend.params import SamplingParams
from playhead.server.apis.chat import ChatRequest
from playhead.server.apis.openai_base import start_reply
from playhead.server.http.client_routes import client_router
from playhead.server.http.delivery import EventStreamResponse, WholeResponse
from playhead.server.http.encoding import Json
from playhead.server.http.errors import invalid_body
from playhead.server.service import Service

_MOST_FIELDS = 256
# Hints, or what asks for nothing more than the text. A form writes a list's name with brackets.
_HINTS = ("languages", "chunking_strategy")
_PLAIN_VALUES = {"timestamp_granularities": "segment"}


class TranscriptionFields(BaseModel, extra="forbid"):
    """The form's fields, other than the file."""

    model: str | None = None
    prompt: str = ""
    keywords: list[str] = []
    language: str | None = None  # A hint: the model finds that by itself.
    response_format: Literal["json", "text"] = "json"
    temperature: float = 0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_completion_tokens: int | None = None
    stream: bool = False


def transcription_routes(service: Service) -> APIRouter:
    router = client_router()
    schema = TranscriptionFields.model_json_schema()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    body = {"content": {"multipart/form-data": {"schema": {**schema, "required": ["file"]}}}}

    @router.post("/v1/audio/transcriptions", openapi_extra={"requestBody": body})
    async def create_transcription(http: Request) -> Response:
        service.access.check_form(http.headers)
        if not (media := service.engine.info.media):
            raise RequestError("model", "takes no audio")
        audio, fields = await _read_form(http)
        try:
            chat = _as_chat(audio, fields, media.to_transcribe)
            reply = await start_reply(service, chat, http.scope["call"])
        except RequestError as error:
            field = "file" if error.field in (FIELD, "messages") else error.field
            raise error.about(field) from None
        events = _events(reply.stream)
        if fields.stream:
            return EventStreamResponse([reply.stream], events)

        async def whole() -> object:
            *_, last = [event async for event in events]
            if fields.response_format == "text":
                return Response(last["text"], media_type="text/plain")
            return {"text": last["text"], "usage": last["usage"]}

        return WholeResponse([reply.stream], whole)

    return router


async def _read_form(http: Request) -> tuple[Audio, TranscriptionFields]:
    try:
        async with http.form(max_files=1, max_fields=_MOST_FIELDS) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise RequestError("file", "must be a file, sent as multipart/form-data")
            return Audio(await file.read()), TranscriptionFields.model_validate(_given(form))
    except ValidationError as error:
        raise invalid_body(error.errors()[0]) from error
    except ValueError as error:
        raise RequestError("file", f"the form cannot be read: {error!s:.200}") from error


def _given(form: FormData) -> dict[str, Any]:
    """Returns the form's fields, without the file and the hints."""
    given: dict[str, Any] = {"keywords": []}
    for key, value in form.multi_items():
        name = key.partition("[")[0]
        if name == "file" or name in _HINTS or value in ("", _PLAIN_VALUES.get(name)):
            continue
        given[name] = [*given[name], value] if name == "keywords" else value
    return given


def _as_chat(audio: Audio, fields: TranscriptionFields, instruction: str) -> ChatRequest:
    keywords = f"Keywords: {', '.join(fields.keywords)}" if fields.keywords else ""
    text = "\n".join(filter(None, (instruction, fields.prompt, keywords)))
    message: dict[str, Any] = {
        "role": "user",
        "content": [{"type": "audio", "audio": audio}, {"type": "text", "text": text}],
    }
    shared = fields.model_dump(exclude={"prompt", "keywords", "language", "response_format"})
    return ChatRequest.model_validate({"messages": [message], **shared})


async def _events(stream: AsyncStream) -> AsyncIterator[Json]:
    text, given, written = "", len(stream.job.prompts[0]), 0
    async for output in stream:
        _check_whole(output, stream.job.params)
        text += output.text
        written += len(output.tokens)
        yield {"type": "transcript.text.delta", "delta": output.text}
    usage = {"input_tokens": given, "output_tokens": written, "total_tokens": given + written}
    yield {"type": "transcript.text.done", "text": text, "usage": {"type": "tokens", **usage}}


def _check_whole(output: Output, params: SamplingParams) -> None:
    """Raises if the text was cut short: a transcription has no finish reason to say so."""
    if output.finish_reason == "abort":
        raise EngineError("the transcription was aborted")
    if output.finish_reason == "length" and params.max_tokens is None:
        raise ContextLengthError("file", "its transcription does not fit the context; split it")

"""A chat's reply as a series of blocks, which Responses and Messages each spell in their way."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.outputs import Output
from playhead.frontend.text.reply_parser import Piece, ReplyParser
from playhead.step import ScoredToken

Kind = Literal["reasoning", "content", "call"]


def new_call_id() -> str:
    """Returns an id for a tool call. Mistral's templates want nine letters and digits."""
    return f"c{secrets.token_hex(4)}"


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call, whose text is its arguments."""

    kind: Kind
    index: int
    name: str = ""
    call_id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)
    tokens: list[ScoredToken] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    """A step in a block's life. A delta of content has every token drawn since the last one."""

    stage: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""
    tokens: Sequence[ScoredToken] = ()


class BlockReader:
    """Reads the one choice of a chat's job. Its attributes say what has come so far."""

    def __init__(self, stream: AsyncStream, streamed: bool) -> None:
        job = stream.job
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None  # As Chat Completions has it.
        self.prompt_tokens = len(job.prompts[0])
        self.cached_tokens = self.output_tokens = self.reasoning_tokens = 0
        self._stream = stream
        self._parser = ReplyParser(job.shapes[0], streamed, special=job.marker_tokens[0])
        self._tokenizer = job.served_model.tokenizer
        self._unsent: list[ScoredToken] = []
        thinking = job.shapes[0].thinking
        self._closer = thinking.closer.encode() if thinking else b""  # Empty once it is found.
        self._tail = b""
        self._before_answer = 0

    async def changes(self) -> AsyncIterator[Change]:
        async for output in self._stream:
            self._count(output)
            for piece in self._parser.add(output.text, output.finish_reason):
                for change in self._add(piece):
                    yield change
            if self.blocks and self.blocks[0].kind == "reasoning":
                self.reasoning_tokens = self._before_answer
            if output.finish_reason:
                for change in self._end(output.finish_reason):
                    yield change

    async def read_all(self) -> None:
        async for _ in self.changes():
            pass

    def _count(self, output: Output) -> None:
        self.cached_tokens = output.cached_tokens
        self.output_tokens += len(output.tokens)
        self._unsent += output.tokens
        for token in output.tokens:
            if not self._closer:
                break
            self._before_answer += 1
            self._tail = self._tail[-len(self._closer) :] + self._tokenizer.token_bytes(token.id)
            if self._closer in self._tail:
                self._closer = b""

    def _add(self, piece: Piece) -> Iterator[Change]:
        if piece.kind == "name":
            yield from self._start("call", piece.text)
            return
        if piece.kind != "arguments" and not (self.blocks and self.blocks[-1].kind == piece.kind):
            yield from self._start(piece.kind)
        yield self._delta(piece.text)

    def _start(self, kind: Kind, name: str = "") -> Iterator[Change]:
        if self.blocks:
            yield Change("stop", self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), name))
        yield Change("start", self.blocks[-1])

    def _delta(self, text: str) -> Change:
        block, tokens = self.blocks[-1], list[ScoredToken]()
        if block.kind == "content":
            tokens, self._unsent = self._unsent, []
        block.pieces.append(text)
        block.tokens += tokens
        return Change("delta", block, text, tokens)

    def _end(self, reason: str) -> Iterator[Change]:
        has_calls = self._parser.has_whole_calls
        self.finish_reason = "tool_calls" if reason == "stop" and has_calls else reason
        if not self.blocks or (reason == "stop" and self.blocks[-1].kind == "reasoning"):
            yield from self._start("content")  # Clients look for a text, if only an empty one.
        last = self.blocks[-1]
        last.is_cut = not has_calls if last.kind == "call" else reason != "stop"
        if last.kind == "content" and self._unsent:
            yield self._delta("")
        yield Change("stop", last)

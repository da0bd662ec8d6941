"""Jinja's sandbox, with the settings and helpers that Transformers gives chat templates."""

import json
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from playhead.errors import RequestError
from playhead.frontend.workers import yield_point

# A request's data can steer a template's loops, through `chat_template_kwargs` for one.
MAX_SECONDS = 10  # Of CPU time, for all the renderings of one chat.
MAX_CHARACTERS = 1 << 25  # Twice the largest body.

_MOST_BITS = 1 << 16  # Of a power.
_PIECES_AT_ONCE = 64
_STEPS_UNCHECKED = 64  # Reading the CPU's clock is a system call.


class TemplateRefusalError(TemplateError):
    """The template has called `raise_exception`."""


class _Overrun(BaseException):
    """A template is past a limit. Unlike its own errors, this is no reason to try another form."""


class _Allowance:
    """The CPU time that one chat's renderings have left."""

    def __init__(self) -> None:
        self._end = time.thread_time() + MAX_SECONDS
        self._steps = 0

    def spend(self) -> None:
        self._steps += 1
        if not self._steps % _STEPS_UNCHECKED and time.thread_time() > self._end:
            raise _Overrun(f"runs for more than {MAX_SECONDS} s")


_allowance: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def template_limits() -> Iterator[None]:
    """Limits the time and the text of the templates that run within it, for one request."""
    token = _allowance.set(_Allowance())
    try:
        yield
    except _Overrun as overrun:
        problem = f"the chat template {overrun} on these messages and chat_template_kwargs"
        raise RequestError("messages", problem) from None
    finally:
        _allowance.reset(token)


def _step() -> None:
    """Runs at each call and each round of a loop, so no template can go on without it."""
    yield_point()
    if allowance := _allowance.get():
        allowance.spend()


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS and _allowance.get():
        raise _Overrun(f"writes more than {MAX_CHARACTERS:,} characters")


class _BoundedTemplate(Template):
    """A template that counts its text as it writes it."""

    def render(self, *args: Any, **kwargs: Any) -> str:
        pieces, chunks, length = self.generate(*args, **kwargs), [], 0
        while some := list(islice(pieces, _PIECES_AT_ONCE)):
            length += sum(map(len, some))
            _check_size(length)
            chunks.append("".join(some))
        return "".join(chunks)


class _SteppingGenerator(CodeGenerator):
    """Compiles each loop with a call of the filter `step` at the top of its body."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:  # noqa: N802
        for loop in list(node.find_all(nodes.For)):
            step = nodes.Filter(nodes.ContextReference(), "step", [], [], None, None)
            loop.body.insert(0, nodes.ExprStmt(step).set_lineno(loop.lineno))
        super().visit_Template(node, frame)


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """The Jinja environment that chat templates run in."""

    template_class = _BoundedTemplate
    code_generator_class = _SteppingGenerator
    intercepted_binops = frozenset(("+", "*", "**"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
        )
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _refuse
        self.filters["step"] = lambda context: _step()

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step()
        return super().call(context, callee, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Checks the size of a result before it is made."""
        match operator, left, right:
            case "+", Sized(), Sized():
                _check_size(len(left) + len(right))
            case ("*", Sized() as items, int(times)) | ("*", int(times), Sized() as items):
                _check_size(len(items) * times)
            case "**", int(), int() if left.bit_length() * right > _MOST_BITS:
                raise OverflowError("a power is too large")
        return super().call_binop(context, operator, left, right)


class _GenerationBlock(Extension):
    """The tag `{% generation %}`, which marks text for training. Here it renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Writes JSON. Unlike Jinja's filter, it leaves HTML characters and the order of keys alone."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateRefusalError(message)

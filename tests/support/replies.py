"""Each family's calls as its chat template writes them, and a vocabulary of bytes to walk in."""

import json
import re
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from playhead.frontend.text.cursor import SpecialTokens
from playhead.frontend.text.grammar_worker import _try
from playhead.frontend.text.reply_grammar import reply_grammar
from tests.support.tools import NAME, TOJSON, XML_CALL


class Family(NamedTuple):
    """How a family calls `brew` with a `tea` of "mint" and 2 `cups`, and then calls `rest`."""

    call: str  # In Jinja, with the constructs of the released template.
    brew: str
    both: str | None
    special: tuple[str, ...]  # The markers that a tokenizer may have as special tokens.


def _each(argument, between=""):
    """Jinja for each argument. KEY is its name, and VALUE a bare string or else JSON."""
    value = "{{ value if value is string else value | tojson }}"
    body = argument.replace("KEY", "{{ key }}").replace("VALUE", value)
    between = f"{{{{ '' if loop.last else '{between}' }}}}"
    return f"{{% for key, value in call.arguments | items %}}{body}{between}{{% endfor %}}"


def _invoking(block, prefix, special, flags=("", "", "")):
    def invoke(name, arguments):
        return f'<{prefix}invoke name="{name}">\n{arguments}</{prefix}invoke>\n'

    def argument(key, flag, value):
        return f'<{prefix}parameter name="{key}"{flag}>{value}</{prefix}parameter>\n'

    brew = invoke("brew", argument("cups", flags[1], 2) + argument("tea", flags[2], "mint"))
    bodies = (
        invoke(NAME, _each(argument("KEY", flags[0], "VALUE"))),
        brew,
        brew + invoke("rest", ""),
    )
    return Family(*(f"<{block}>\n{body}</{block}>" for body in bodies), special)


def _deepseek(block):
    dsml = "\uff5cDSML\uff5c"
    flags = [f' string="{each}"' for each in ("{{ (value is string) | tojson }}", "false", "true")]
    return _invoking(dsml + block, dsml, (dsml,), flags)


def _glm(end):
    argument = f"<arg_key>%s</arg_key>{end}<arg_value>%s</arg_value>{end}"
    brew = f"<tool_call>brew{end}{argument % ('cups', 2)}{argument % ('tea', 'mint')}</tool_call>"
    return Family(
        f"<tool_call>{NAME}{{{{ {end!r} }}}}{_each(argument % ('KEY', 'VALUE'))}</tool_call>",
        brew,
        f"{brew}{end}<tool_call>rest{end}</tool_call>",
        tuple(f"<{s}{tag}>" for s in ("", "/") for tag in ("tool_call", "arg_key", "arg_value")),
    )


_QWEN = (
    "<tool_call>\n<function=brew>\n<parameter=cups>\n2\n</parameter>\n"
    "<parameter=tea>\nmint\n</parameter>\n</function>\n</tool_call>"
)
_GEMMA = '<|tool_call>call:brew{cups:2,tea:<|"|>mint<|"|>}<tool_call|>'
_GEMMA_VALUE = """{% macro literal(x) %}{% if x is string %}<|"|>{{ x }}<|"|>
{%- elif x is mapping %}{{ "{" }}{% for k, v in x | dictsort %}{{ k }}:{{ literal(v) }}
{{- "" if loop.last else "," }}{% endfor %}}
{%- elif x is sequence %}[{% for v in x %}{{ literal(v) }}{{ "" if loop.last else "," }}
{%- endfor %}]{% else %}{{ x | tojson if x is boolean else x }}{% endif %}{% endmacro %}"""
_PYTHON = f"[{NAME}({_each('KEY={{ value | pprint }}', ', ')})]"
_KIMI = "<|tool_call_begin|>%s<|tool_call_argument_begin|>%s<|tool_call_end|>"
_KIMI_BREW = _KIMI % ("functions.brew:0", '{"cups": 2, "tea": "mint"}')
_SECTION = "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>"
_ATEM = _invoking("atem:function_calls", "atem:", ())
_CHANNELS = ("<|start|>", "<|message|>")

FAMILIES = {
    "qwen3_coder": Family(
        XML_CALL.replace(
            "{{ value }}",
            "{{ value | tojson if value is iterable and value is not string else value }}",
        ),
        _QWEN,
        f"{_QWEN}\n<tool_call>\n<function=rest>\n</function>\n</tool_call>",
        ("<tool_call>", "</tool_call>"),
    ),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "minimax-m2": _invoking(
        "minimax:tool_call", "", ("<minimax:tool_call>", "</minimax:tool_call>")
    ),
    "deepseekv32": _deepseek("function_calls"),
    "deepseekv4": _deepseek("tool_calls"),
    "kimi_k2": Family(
        _SECTION % _KIMI % ("{{ message.tool_calls[loop.index0].id }}", TOJSON),
        _SECTION % _KIMI_BREW,
        _SECTION % (_KIMI_BREW + _KIMI % ("functions.rest:1", "{}")),
        tuple(re.findall(r"<\|\w+\|>", _SECTION + _KIMI)),
    ),
    "gemma4": Family(
        f"{_GEMMA_VALUE}<|tool_call>call:{NAME}{{{{ literal(call.arguments) }}}}<tool_call|>",
        _GEMMA,
        _GEMMA + "<|tool_call>call:rest{}<tool_call|>",
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "lfm2": Family(
        f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>",
        '<|tool_call_start|>[brew(cups=2, tea="mint")]<|tool_call_end|>',
        '<|tool_call_start|>[brew(cups=2, tea="mint"), rest()]<|tool_call_end|>',
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "pythonic": Family(
        _PYTHON,
        '[brew(cups=2, tea="mint")]',
        '[brew(cups=2, tea="mint"), rest()]',
        ("<|python_start|>", "<|python_end|>"),
    ),
    "gpt-oss": Family(
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{TOJSON}<|call|>",
        "<|channel|>commentary to=functions.brew <|constrain|>json<|message|>"
        '{"cups": 2, "tea": "mint"}',
        None,
        (*_CHANNELS, "<|channel|>", "<|constrain|>", "<|end|>", "<|call|>"),
    ),
    "muse": Family(
        f" to={NAME}<|message|>{_ATEM.call}<|eot|>",
        f" to=brew<|message|>{_ATEM.brew}",
        f" to=brew<|message|>{_ATEM.brew}<|eom|><|start|>assistant to=rest<|message|>"
        '<atem:function_calls>\n<atem:invoke name="rest">\n</atem:invoke>\n</atem:function_calls>',
        (*_CHANNELS, "<|eom|>", "<|eot|>"),
    ),
}
# The reasoning "Hm." and then the start of what follows it, and the start of an answer.
THOUGHTS = {
    **dict.fromkeys(FAMILIES, ("<think>Hm.</think>", "")),
    "gemma4": ("<|channel>thought\nHm.<channel|>", ""),
    "gpt-oss": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "muse": (" to=self<|message|>Hm.<|eom|><|start|>assistant", " to=user<|message|>"),
}

END = 256


class Vocabulary:
    """A token for each byte, an end and some special tokens, for llguidance and for Playhead."""

    bos_token_id, eos_token_id = None, END

    def __init__(self, special=()):
        self._special = {text: id for id, text in enumerate(special, END + 1)}
        self.special_token_ids = [END, *self._special.values()]
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"<end>", *map(str.encode, special)]
        self._index = LLTokenizer(TokenizerWrapper(self), slices=[])
        # Ends come often, so that walks are short.
        self._weights = np.ones(len(self.tokens))
        self._weights[[*b'",)]}', *self.special_token_ids]] = 60
        self._weights[[*b"\\u0169ab"]] = 25

    def __call__(self, text):
        return list(text)

    def special_within(self, markers):
        return {text: id for text, id in self._special.items() if text in " ".join(markers)}

    def token_id(self, text):
        return self._special.get(text)

    def encode(self, text):
        pieces = re.split(f"({'|'.join(map(re.escape, self._special)) or '(?!)'})", text)
        return [
            id for p in pieces for id in ([self._special[p]] if p in self._special else p.encode())
        ]

    def decode(self, ids):
        """The text, and where its special tokens are."""
        pieces = [self.tokens[id] for id in ids]
        ends = {len(b"".join(pieces[: i + 1]).decode()) for i, id in enumerate(ids) if id > END}
        return b"".join(pieces).decode(), SpecialTokens(self._special, ends)

    def matcher(self, shape, asked=None):
        """The matcher of a reply's grammar, or None if a schema in it is refused."""
        parts = json.loads(json.dumps(reply_grammar(shape, asked, self).parts))
        source, problem, part, *_ = _try(parts, self._index)
        if part is not None:
            return None
        assert not problem, problem
        return LLMatcher(self._index, source, log_level=0)

    def accepts(self, matcher, text):
        matcher = matcher.deep_copy()
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def walk(self, matcher, chance, endings, longest=600):
        """A random reply of the grammar, or None if it runs too long. It often tries an ending."""
        matcher, ids, endings = matcher.deep_copy(), [], [[END], *map(self.encode, endings)]
        while len(ids) < longest:
            valid = [each for each in endings if matcher.validate_tokens(each) == len(each)]
            if valid and chance.random() < 0.4:
                more = chance.choice(valid)
            else:
                mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                assert not matcher.is_error(), (matcher.get_error(), ids)
                allowed = np.unpackbits(mask, bitorder="little")[: len(self.tokens)]
                weights = (allowed * self._weights).cumsum()
                more = [int(weights.searchsorted(chance.random() * weights[-1], side="right"))]
            if more == [END]:
                return ids
            matcher.consume_tokens(more)
            ids += more
        return None

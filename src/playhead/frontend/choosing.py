"""Checks and encodes a call that chooses among labels, and turns their scores into shares."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from playhead.errors import ContextLengthError, RequestError
from playhead.frontend.choice import Choice, resolve_stops
from playhead.frontend.job import Job, RequestBuilder
from playhead.frontend.label_tree import LabelTree
from playhead.frontend.labels import encode_labels
from playhead.frontend.prompts import Infill, Prompt, check_prompts, prompt_field
from playhead.frontend.text.detokenizer import Detokenizer
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.template import Chat, Message
from playhead.frontend.truncation import Cut
from playhead.messages import CoreRequest
from playhead.step import Sampling


@dataclass(frozen=True)
class Decision:
    """The likeliest of some labels, and each one's share. Both maps are in the labels' order."""

    choice: str
    probabilities: dict[str, float]  # They add up to 1.
    logprobs: dict[str, float]  # Of each whole label, before they are normalised.
    prompt_tokens: int
    cached_tokens: int
    label_tokens: int  # That were scored. A start that labels share counts once.
    system_fingerprint: str | None  # As a `Completion` has it,
    weight_version: str  # and this. One version scores all the labels.


@dataclass(eq=False, kw_only=True)
class ChoosingJob(Job):
    """A job of one request, whose choice gets the logprobs of a tree of labels as its vector."""

    labels: Sequence[str]
    tree: LabelTree

    @property
    def generated(self) -> int:
        """The labels' tokens, which cost what a reply's do."""
        return self.requests[0].max_tokens

    def result(self) -> Decision:
        """Returns the decision, once the job's output has come."""
        [choice] = self.choices
        if choice.vector is None:
            raise RequestError("choices", "the request was aborted before each label had its score")
        scores = choice.vector.tolist()
        # Exact sums, so that the order of the labels changes no bit.
        logprobs = [math.fsum(scores[place] for place in places) for places in self.tree.places]
        best = max(logprobs)
        odds = [math.exp(logprob - best) for logprob in logprobs]
        total = math.fsum(odds)
        return Decision(
            self.labels[logprobs.index(best)],
            {label: each / total for label, each in zip(self.labels, odds, strict=True)},
            dict(zip(self.labels, logprobs, strict=True)),
            len(self.prompts[0]),
            choice.cached_tokens,
            self.generated,
            self.fingerprint(),
            self.weight_version(),
        )


class ChoosingBuilder(RequestBuilder):
    """Builds a choosing job. Of its parameters, only the cache salt and the priority apply."""

    def build_choosing(self, prompt: Prompt, labels: Sequence[str]) -> ChoosingJob:
        model, params, info = self._model, self._params, self._core.info
        ids, placed = self._encode(prompt, info.context)
        stem, tails = encode_labels(model, prompt, ids, labels, info.context)
        self._check_length(prompt, len(stem), max(map(len, tails)))
        if any(start + len(part.ids) >= len(stem) for start, part in placed):
            raise RequestError("messages", "a label cannot come right after an image or a clip")
        tree = LabelTree(stem, tails)
        adapter, media, uncut = self._with_media(placed)
        request = CoreRequest(
            prompt=stem,
            max_tokens=len({place for places in tree.places for place in places}),
            sampling=Sampling(),
            stop_ids=frozenset(),
            cache_salt=params.cache_salt,
            score_prompt=False,
            vocab=model.vocab,
            bans=(),
            watched=False,
            adapter=adapter,
            media=media,
            uncut=uncut,
            matcher=None,
            tenant=self._tenant,
            priority=params.priority,
            segments=tree.segments,
        )
        stops = resolve_stops(params, model.generation, model.tokenizer, ReplyShape(), False)
        detokenizer = Detokenizer(model.tokenizer, False, True, frozenset())
        choice = Choice(0, model.tokenizer, detokenizer, stops, stops.scanner(ReplyShape(), 0), [])
        return ChoosingJob(
            model,
            params,
            prompts=[max(ids, stem, key=len)],
            cuts=[Cut()],
            requests=[request],
            choices=[choice],
            labels=labels,
            tree=tree,
        )

    def _check_length(self, prompt: Prompt, length: int, longest_label: int) -> None:
        limit, field = self._core.info.longest_request, prompt_field(prompt)
        if length + longest_label > limit:
            raise ContextLengthError(
                "choices" if longest_label > length else field,
                f"This model's maximum context length is {limit} tokens. However, you requested "
                f"{length + longest_label} tokens ({length} in the {field}, {longest_label} in "
                f"the longest label). Please shorten the {field} or that label",
            )


def one_prompt(prompt: Prompt | None, messages: Iterable[Message] | None) -> Prompt:
    """Returns the prompt of a Python call, which gives either it or `messages`."""
    if (prompt is None) == (messages is None):
        raise RequestError("prompt", "give either prompt or messages")
    given: object = prompt
    if messages is not None:
        given = Chat(messages)  # type: ignore[arg-type]  # The check makes a list of them.
    elif isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        given = Chat(prompt)
    elif isinstance(prompt, Infill):
        raise RequestError("prompt", "must be a string, token ids or a Chat, not an Infill")
    return check_prompts([given])[0]

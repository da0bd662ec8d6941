"""The text side of one request: its tokens become text, and the text may end it."""

from playhead.frontend.ending import Stops
from playhead.frontend.outputs import Output
from playhead.frontend.text.detokenizer import Detokenizer
from playhead.frontend.text.stops import StopScanner
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.step import ScoredToken, ScoredTokens


class Choice:
    """Only the thread that receives the reports changes it once its job has started."""

    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        detokenizer: Detokenizer,
        stops: Stops,
        scanner: StopScanner,
        prompt_scores: list[ScoredToken],
    ) -> None:
        """A prompt's choices share `prompt_scores`, which whichever is furthest on extends."""
        self.generated = 0
        self.cached_tokens = 0
        self.stopped = False  # By a stop token or a stop string.
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_ids = stops.ids | stops.answer_ids
        self._scanner = scanner
        self._prompt_scores = prompt_scores
        self._scored = 0  # How many of those this choice has reached since its last output.
        self._tokens: list[ScoredToken] = []
        self._text: list[str] = []

    @property
    def stop_string(self) -> str:
        """The one that ended the reply, if any did."""
        return self._scanner.stopped

    def add_scores(self, scores: ScoredTokens) -> None:
        new = range(len(self._prompt_scores) - self._scored, len(scores))
        self._prompt_scores += scores.pick(new)
        self._scored += len(scores)

    def add(self, token: ScoredToken) -> None:
        """Drops a token that comes after a stop."""
        if self.stopped:
            return
        self.generated += 1
        self._tokens.append(token)
        id = token.id
        is_last = id in self._stop_ids and self._ends_reply(id)
        if not (is_last and id in self._stops.silent_ids):
            self._text.append(self._scanner.add(self._detokenizer.add(id)))
        if is_last or self._scanner.stopped:
            self.stopped = True

    def flush(self) -> None:
        """Takes the text that was held back, since no token follows. It may hold a stop."""
        if not self._scanner.stopped:
            self._text += self._scanner.add(self._detokenizer.flush()), self._scanner.flush()
            self.stopped = self.stopped or bool(self._scanner.stopped)

    def take_output(self, finish: str | None = None) -> Output:
        """What has been added since the last output."""
        scores: tuple[ScoredToken, ...] = ()
        if self._scored:  # The job outlives this choice, and must not keep the scores.
            scores = tuple(self._prompt_scores[: self._scored])
            self._prompt_scores, self._scored = [], 0
        text, tokens = "".join(self._text), tuple(self._tokens)
        self._text, self._tokens = [], []
        return Output(self._index, text, tokens, finish, scores, self.cached_tokens)

    def _ends_reply(self, id: int) -> bool:
        return id in self._stops.ids or self._scanner.is_answer(self._tokenizer.token_text(id))

"""The turns of a chat, and which of them still fit in the model's context."""

from collections.abc import Sequence
from dataclasses import dataclass, field

BYTES_PER_TOKEN = 4  # An estimate, for text that the server has not counted.
TEMPLATE_TOKENS = 8  # What a chat template adds around a message.
ANSWER_SHARE, MOST_ANSWER_TOKENS = 0.25, 8192  # The room that is kept free for the next answer.


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str  # Without its reasoning, which models expect not to be sent again.
    tokens: int


@dataclass
class Conversation:
    system: str = ""
    turns: list[Turn] = field(default_factory=list)

    def messages(self, turns: Sequence[Turn], question: str) -> list[dict[str, str]]:
        said = [("system", self.system)] if self.system else []
        for turn in turns:
            said += [("user", turn.question), ("assistant", turn.answer)]
        return [{"role": role, "content": text} for role, text in [*said, ("user", question)]]

    def fitting(self, question: str, context: int | None, max_tokens: int | None) -> list[Turn]:
        """The latest turns that leave room for the question and its answer."""
        turns = list(self.turns)
        if context:
            answer = min(context * ANSWER_SHARE, MOST_ANSWER_TOKENS, max_tokens or context)
            room = context - answer - self._fixed_tokens() - estimate(question)
            while turns and sum(turn.tokens for turn in turns) > room:
                del turns[0]
        return turns

    def add(
        self,
        kept: Sequence[Turn],
        question: str,
        answer: str,
        *,
        prompt_tokens: int | None,
        answer_tokens: int | None,
    ) -> None:
        """`kept` are the turns that were sent. The server's count corrects earlier estimates."""
        question_tokens = estimate(question)
        if prompt_tokens:
            counted_before = self._fixed_tokens() + sum(turn.tokens for turn in kept)
            question_tokens = max(prompt_tokens - counted_before, 0)
        tokens = question_tokens + (answer_tokens or estimate(answer))
        self.turns = [*kept, Turn(question, answer, tokens)]

    def _fixed_tokens(self) -> int:
        return estimate(self.system) if self.system else 0


def estimate(text: str) -> int:
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN + TEMPLATE_TOKENS

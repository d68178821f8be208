"""Where text meets tokens: special tokens, the join of a context and its continuation, and new text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scaling.data.tokenizer import Tokenizer
from scaling.errors import InputError
from scaling.inference.prefixes import shared_length
from scaling.inference.scoring import Span

_LOOKED_BACK = 8  # tokens
_HALF = "\ufffd"  # what a part of a character decodes to


def before_generating(prompt: str, joint: str) -> str:
    """What a model is given to continue. It writes the last spaces itself, as part of the next word's token."""
    return (prompt + joint).rstrip(" ")


class Written(NamedTuple):
    """New text, decoded a token at a time."""

    before: tuple[int, ...]  # the last tokens of whole characters: some tokenizers drop a text's first space
    settled: str = ""
    waiting: tuple[int, ...] = ()  # tokens that end in the middle of a character
    unsettled: str = ""  # their text, which ends in replacement characters

    @property
    def text(self) -> str:
        return self.settled + self.unsettled


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    start: int  # stands in for an empty context
    ends: tuple[int, ...]  # end a generation
    opening: tuple[int, ...] = ()  # precede every text
    answers_apart: bool = False  # a fine-tune never saw a token across the join of a prompt and its answer

    @classmethod
    def of_run(cls, tokenizer: Tokenizer) -> Vocabulary:
        return cls(tokenizer, tokenizer.separator, (tokenizer.separator,))

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"expected text, not {text!r:.60}")
            try:
                text.encode()
            except UnicodeEncodeError:
                raise InputError(f"{text!r:.60} is not valid Unicode") from None
        distinct = list(dict.fromkeys(texts))
        encoded = dict(zip(distinct, self.tokenizer.encode(distinct) if distinct else [], strict=True))
        return [encoded[text] for text in texts]

    def _opened(self, tokens: np.ndarray, needs_start: bool) -> np.ndarray:
        opening = np.array(self.opening or (self.start,) * needs_start, np.int32)
        if self.opening and shared_length(opening, tokens) == len(opening):  # the text spells them itself
            return tokens
        return np.concatenate([opening, tokens])

    def prompts(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._opened(tokens, not len(tokens)) for tokens in self._encode(texts)]

    def documents(self, texts: Sequence[str]) -> list[Span]:
        """Every token is scored, the first one too."""
        opening = np.array(self.opening or [self.start], np.int32)
        return [Span(np.concatenate([opening, tokens]), len(opening)) for tokens in self._encode(texts)]

    def spans(self, pairs: Sequence[tuple[str, str]], as_harness: bool, joint: str = "") -> list[Span]:
        """Tokenizes each context with its continuation. The context's trailing whitespace counts as continuation.

        If a token lies across the join, it is scored. lm-evaluation-harness instead scores the tokens past the
        context's own count, and so part of the continuation only; `as_harness` does that wherever it leaves any.
        Each continuation starts with `joint`, which is no part of an answer.
        """
        texts = [before_generating(text, joint) if self.answers_apart else text.rstrip() for text, _ in pairs]
        spans, wholes = [], self._encode(list(map("".join, pairs)))
        for pair, text, context, whole in zip(pairs, texts, self._encode(texts), wholes, strict=True):
            if (start := shared_length(context, whole)) < len(context) and self.answers_apart:
                whole, start = np.concatenate([context, *self._encode(["".join(pair)[len(text) :]])]), len(context)
            if start == len(whole):
                raise InputError(f"the continuation {pair[1]!r:.60} after {pair[0][-40:]!r} has no token to score")
            if as_harness and len(whole) > len(context):
                whole, start = np.concatenate([context, whole[len(context) :]]), len(context)
            tokens = self._opened(whole, start == 0)
            spans.append(Span(tokens, max(1, start + len(tokens) - len(whole))))
        return spans

    def nothing_after(self, prompt: np.ndarray) -> Written:
        """Looks back to the start of a character, since a decoder garbles all the bytes that follow half of one."""
        ends = (tuple(prompt[-count:].tolist()) for count in range(_LOOKED_BACK, _LOOKED_BACK + 4))
        return Written(next((end for end in ends if not self.tokenizer.decode(end).startswith(_HALF)), ()))

    def extend(self, written: Written, token: int) -> Written:
        before, tokens = written.before, (*written.waiting, token)
        old, whole = self.tokenizer.decode(before), self.tokenizer.decode([*before, *tokens])
        new = whole[len(old) :] if whole.startswith(old) else self.tokenizer.decode(tokens)
        if new.endswith(_HALF):
            return Written(before, written.settled, tokens, new)
        return Written(tokens if new.strip() else (*before, *tokens), written.settled + new)

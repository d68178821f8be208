"""Where text meets tokens: special tokens, the join of a context and its continuation, and new text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scaling.data.tokenizer import Tokenizer
from scaling.errors import InputError
from scaling.inference.prefixes import shared_length
from scaling.inference.scoring import Span


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    start: int  # stands in for an empty context
    ends: tuple[int, ...]  # end a generation
    opening: tuple[int, ...] = ()  # precede every text

    @classmethod
    def of_run(cls, tokenizer: Tokenizer) -> "Vocabulary":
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

    def spans(self, pairs: Sequence[tuple[str, str]], as_harness: bool) -> list[Span]:
        """Tokenizes each context with its continuation. The context's trailing whitespace counts as continuation.

        If a token lies across the join, it is scored. lm-evaluation-harness instead scores the tokens past the
        context's own count, and so part of the continuation only; `as_harness` does that wherever it leaves any.
        """
        contexts = self._encode([context.rstrip() for context, _ in pairs])
        spans = []
        for pair, context, whole in zip(pairs, contexts, self._encode(list(map("".join, pairs))), strict=True):
            start = shared_length(context, whole)
            if start == len(whole):
                raise InputError(f"the continuation {pair[1]!r:.60} after {pair[0][-40:]!r} has no token to score")
            if as_harness and len(whole) > len(context):
                whole, start = np.concatenate([context, whole[len(context) :]]), len(context)
            tokens = self._opened(whole, start == 0)
            spans.append(Span(tokens, max(1, start + len(tokens) - len(whole))))
        return spans

    def text_after(self, before: Sequence[int] | np.ndarray, tokens: Sequence[int]) -> str:
        """Decodes after the last tokens before, since some tokenizers drop a text's first space."""
        lead = [int(token) for token in before[-8:]]
        old, whole = self.tokenizer.decode(lead), self.tokenizer.decode([*lead, *tokens])
        return whole[len(old) :] if whole.startswith(old) else self.tokenizer.decode(tokens)

"""Scoring and decoding with a model."""

from scaling.inference.decoding import Generation
from scaling.inference.language_model import LanguageModel
from scaling.inference.sampling import Strategy
from scaling.inference.scoring import Score, Span

__all__ = ["Generation", "LanguageModel", "Score", "Span", "Strategy"]

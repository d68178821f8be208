"""Loading, scoring and decoding, for our runs and for published models."""

from scaling.inference.decoding import Generation
from scaling.inference.export import export_model
from scaling.inference.language_model import LanguageModel, load, open_model
from scaling.inference.sampling import Strategy
from scaling.inference.scoring import Score, Span

__all__ = ["Generation", "LanguageModel", "Score", "Span", "Strategy", "export_model", "load", "open_model"]

"""Tiny models with random weights, and plain answers to check against: one sequence at a time, with no cache."""

import functools

import jax
import numpy as np

from scaling.data.tokenizer import train_tokenizer
from scaling.devices.backend import Backend
from scaling.inference import LanguageModel
from scaling.inference.model_checks import random_params
from scaling.model import Model
from scaling.spec.shapes import build_model
from tests.support import prose

ONE_DEVICE = {"data": 1}
VARIANTS = {"gpt1": {}, "gpt3": {"window": 5}, "modern": {"kv_heads": 2}}


@functools.cache
def tokenizer():
    return train_tokenizer(prose(20), 300)


class Tiny:
    def __init__(self, preset, **changes):
        shape = {"width": 32, "layers": 2, "heads": 4, "vocab": 300, "context": 96}
        self.config = build_model(preset, **shape | VARIANTS.get(preset, {}) | changes)
        self.plain = Model(self.config, Backend("cpu", "float32"))
        self.params = random_params(self.plain)
        self._hidden = jax.jit(self.plain.hidden)
        self.model = self.on(ONE_DEVICE)

    def on(self, mesh, dtype="float32"):
        return LanguageModel.from_params(self.config, self.params, tokenizer(), dtype, mesh)

    def logprobs(self, tokens):
        """Of the token after each."""
        padded = np.pad(np.array(tokens, np.int32), (0, self.config.context - len(tokens)))
        hidden = np.asarray(self._hidden(self.params, padded[None]), float)[0, : len(tokens)]
        logits = hidden @ self.plain.head(self.params).T
        return logits - np.logaddexp.reduce(logits, 1, keepdims=True)

    def score(self, tokens, start):
        found, targets = self.logprobs(tokens[:-1])[start - 1 :], np.array(tokens[start:])
        return found[np.arange(len(targets)), targets].sum(), bool((found.argmax(1) == targets).all())

    def greedy(self, prompt, count):
        new = []
        while len(new) < count and tokenizer().separator not in new:
            new.append(int(self.logprobs([*prompt, *new])[-1].argmax()))
        return new


tiny = functools.cache(Tiny)


def encode(text):
    return tokenizer().encode([text])[0].tolist()

"""What `scaling.load` gives: a model that scores and continues text."""

import functools
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from scaling.config import MeshConfig, ModelConfig, Precision
from scaling.data.tokenizer import Tokenizer
from scaling.devices.backend import choose_backend
from scaling.errors import InputError
from scaling.inference.decoding import Generation, Search, decode
from scaling.inference.model_checks import check_model
from scaling.inference.runner import Runner, bucket, choose_mesh
from scaling.inference.sampling import Strategy
from scaling.inference.scoring import Score, score_spans
from scaling.inference.stored import StoredModel
from scaling.inference.text import Vocabulary
from scaling.io.progress import progress_bar
from scaling.io.settings import Settings, validate
from scaling.model import Params
from scaling.spec.counts import count_parameters

log = logging.getLogger(__name__)
MeshLike = MeshConfig | Mapping[str, Any] | None


class _Placement(Settings):
    dtype: Precision
    mesh: MeshConfig | None


class LanguageModel:
    def __init__(self, stored: StoredModel, dtype: str = "float32", mesh: MeshLike = None) -> None:
        placement = validate(_Placement, {"dtype": dtype, "mesh": dict(mesh) if mesh else None}, "load")
        self.stored, self.config, self.vocabulary = stored, stored.config, stored.vocabulary
        self.tokenizer, self.parameters = stored.vocabulary.tokenizer, count_parameters(stored.config).total
        self.backend, self.mesh = choose_backend(placement.dtype), choose_mesh(stored.config, placement.mesh)

    @classmethod
    def from_params(
        cls, config: ModelConfig, params: Params, tokenizer: Tokenizer, dtype: str = "float32", mesh: MeshLike = None
    ) -> LanguageModel:
        """From parameters in memory, such as those of `Model.init`."""

        def read(like: dict[str, jax.ShapeDtypeStruct]) -> Params:
            return {name: jax.device_put(params[name], wanted.sharding) for name, wanted in like.items()}

        check_model(config)
        return cls(StoredModel("model", config, Vocabulary.of_run(tokenizer), uuid.uuid4().hex, read), dtype, mesh)

    @functools.cached_property
    def runner(self) -> Runner:
        """The weights are read on first use, so an evaluation that is already saved reads none."""
        return Runner(self.config, self.backend, self.mesh, self.stored.read)

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[Score]:
        """The log-probability of each continuation after its context, and whether greedy decoding would give it."""
        pairs = list(pairs)
        if not all(
            isinstance(pair, tuple | list) and [isinstance(x, str) for x in pair] == [True] * 2 for pair in pairs
        ):
            raise InputError("loglikelihood takes a list of (context, continuation) pairs of text")
        spans = self.vocabulary.spans(pairs, as_harness=True)
        if cut := sum(len(span.tokens) > self.config.context + 1 for span in spans):
            log.warning("%d of %d pairs lose their start to the context of %d.", cut, len(spans), self.config.context)
        with progress_bar("Scoring", len(spans), "texts") as progress:
            return score_spans(self.runner, spans, progress.advance)

    def _searches(self, prompts: Sequence[np.ndarray], strategy: Strategy) -> list[Search]:
        context = self.config.context
        if long := [number for number, prompt in enumerate(prompts) if len(prompt) > context]:
            raise InputError(
                f"prompt {long[0] + 1} has {len(prompts[long[0]])} tokens; the model's context is {context}"
            )
        return [Search(number, prompt, context, strategy, self.vocabulary) for number, prompt in enumerate(prompts)]

    def continue_tokens(
        self, prompts: Sequence[np.ndarray], strategy: Strategy, advance: Callable[[float], None]
    ) -> list[Generation]:
        """`generate` for tokens. Prompts of like length share a batch."""
        searches = self._searches(prompts, strategy)
        waiting = sorted(searches, key=lambda search: -len(search.prompt))
        while waiting:
            slots = bucket(len(waiting[0].prompt) + strategy.beams * waiting[-1].limit)
            rows = self.runner.most_rows(slots, max(1, (32 if self.runner.on_cpu else 256) // bucket(strategy.beams)))
            for _ in decode(self.runner, waiting[:rows], strategy, self.tokenizer.vocab):
                pass
            advance(len(waiting[:rows]))
            del waiting[:rows]
        return [search.result() for search in searches]

    def generate(self, prompts: str | Sequence[str], **strategy: Any) -> list[Generation]:
        """Continues each prompt. The options are those of `Strategy`: max_tokens, temperature, top_k, top_p, beams,
        length_penalty, stop and seed. With none, decoding is greedy.
        """
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        with progress_bar("Generating", len(texts), "prompts") as progress:
            return self.continue_tokens(self.vocabulary.prompts(texts), _strategy(strategy), progress.advance)

    def stream(self, prompt: str, **strategy: Any) -> Iterator[Generation]:
        """The generation so far, after each token. Its text only grows; a beam search has none before its end."""
        chosen = _strategy(strategy)
        (search,) = self._searches(self.vocabulary.prompts([prompt]), chosen)
        for _ in decode(self.runner, [search], chosen, self.tokenizer.vocab):
            if not search.live or chosen.beams == 1:
                yield search.result()


def _strategy(options: Mapping[str, Any]) -> Strategy:
    return validate(Strategy, {key: value for key, value in options.items() if value is not None}, "generate")

"""Runs our models in lm-evaluation-harness, which must be installed. This module takes the harness's command line:

python -m scaling.evaluate.harness --model scaling --model_args pretrained=MODEL --tasks NAME
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from scaling.errors import InputError
from scaling.hub.loading import load
from scaling.inference import LanguageModel, Score, Strategy
from scaling.inference.scoring import score_spans
from scaling.io import storage
from scaling.io.progress import progress_bar
from scaling.io.settings import validate


class Adapter:
    """Answers the harness's three kinds of request. Each request has its arguments in `args`."""

    def __init__(
        self,
        pretrained: storage.PathLike | LanguageModel,
        dtype: str = "float32",
        step: int | None = None,
        # The harness passes these to every model. We choose batches and devices ourselves.
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.model = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, dtype, step=step)

    def loglikelihood(self, requests: Sequence[Any]) -> list[Score]:
        return self.model.loglikelihood([request.args for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        spans = self.model.vocabulary.documents([request.args[0] for request in requests])
        with progress_bar("Scoring", len(spans), "texts") as progress:
            return [score.logprob for score in score_spans(self.model.runner, spans, progress.advance)]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        groups, texts, context = defaultdict(list), [""] * len(requests), self.model.config.context
        for number, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(number)
        with progress_bar("Generating", len(requests), "prompts") as progress:
            for options, numbers in groups.items():
                strategy = _strategy(json.loads(options))
                # Like the harness, keep the end of a long prompt, and leave room for the longest answer if possible.
                room = context - strategy.max_tokens if strategy.max_tokens < context else max(1, context // 2)
                prompts = self.model.vocabulary.prompts([requests[number].args[0] for number in numbers])
                written = self.model.continue_tokens([prompt[-room:] for prompt in prompts], strategy, progress.advance)
                for number, new in zip(numbers, written, strict=True):
                    texts[number] = new.text
        return texts


def _strategy(options: dict[str, Any]) -> Strategy:
    names = {"until": "stop", "max_gen_toks": "max_tokens", "max_new_tokens": "max_tokens", "num_beams": "beams"}
    ours = {names.get(key, key): value for key, value in options.items() if value is not None}
    samples = ours.pop("do_sample", bool(ours.get("temperature")))
    ours["temperature"] = ours.get("temperature", 1.0) if samples else 0
    if not isinstance(ours.get("stop", ""), str):
        ours["stop"] = [stop for stop in ours["stop"] if stop]
    return validate(Strategy, {"max_tokens": 256} | ours, "the task's generation_kwargs")


def register() -> type:
    """Registers the model type `scaling` with the harness, and returns its class."""
    try:
        from lm_eval.api.model import LM
        from lm_eval.api.registry import register_model
    except ImportError as error:
        raise InputError("the adapter needs lm-evaluation-harness: pip install lm-eval") from error
    import lm_eval.models  # noqa: F401  # the harness fills its registry only if it is still empty

    return register_model("scaling")(type("ScalingLM", (Adapter, LM), {}))


if __name__ == "__main__":
    register()
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()

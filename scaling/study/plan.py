"""From a study to its runs. This reads no corpus and needs no network."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scaling import storage
from scaling.accounting import count_parameters, flops_per_token
from scaling.config import DataConfig, ModelConfig, RunSpec
from scaling.errors import InputError
from scaling.recipe import choose_batch, choose_optimizer, choose_schedule
from scaling.settings import with_value
from scaling.shapes import PRESETS, build_model, model_of_size
from scaling.study.definition import ModelChoice, Study
from scaling.units import format_count

MAX_RUNS = 10_000
_FEWEST_STEPS = 25  # so that whole steps come within 2% of a budget


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    budget: float | None = None
    max_epochs: float = 1.0
    declared_tokens: Sequence[int] | None = None

    @functools.cached_property
    def id(self) -> str:
        return self.spec.id

    def epochs(self, pool_tokens: Sequence[int]) -> float:
        """Passes over the source that is repeated most."""
        shares = self.spec.data.shares or [1.0]
        return max(self.spec.tokens * share / tokens for share, tokens in zip(shares, pool_tokens, strict=True))

    def row(self, pool_tokens: Sequence[int] | None) -> dict[str, Any]:
        """All that is known of the run before it is trained."""
        spec, counts = self.spec, count_parameters(self.spec.model)
        shares = zip(spec.data.shares or [1.0], pool_tokens or [], strict=False)
        return {
            "budget": self.budget,
            "params": counts.total,
            "params_nonembed": counts.nonembed,
            "params_with_head": counts.with_head,
            "tokens": spec.tokens,
            "flops": flops_per_token(spec.model) * spec.tokens,
            "flops_6nd": 6.0 * counts.total * spec.tokens,
            "unique_tokens": round(sum(min(spec.tokens * share, size) for share, size in shares)) or None,
            "epochs": self.epochs(pool_tokens) if pool_tokens else None,
            "layers": spec.model.layers,
            "width": spec.model.width,
            "batch_tokens": spec.batch_tokens,
            "learning_rate": spec.optimizer.rate,
            "steps": spec.schedule.steps,
            "seed": spec.seed,
        }


def _preset(study: Study, size: ModelChoice | None) -> str:
    return study.model.preset or (size and size.preset) or "modern"


def _resolved_data(study: Study, base: str) -> DataConfig:
    tokenizer = study.data.tokenizer
    if tokenizer.vocab:
        vocab = tokenizer.vocab
    elif tokenizer.path:
        from scaling.data.tokenizer import load_tokenizer

        vocab = load_tokenizer(storage.resolve(tokenizer.path, base)).vocab
    else:
        vocabs = {PRESETS[_preset(study, size)]["vocab"] for size in study.sizes or [None]}
        if len(vocabs) > 1:
            raise InputError("these sizes were published with different vocabularies: set data.tokenizer.vocab")
        vocab = vocabs.pop()
    return DataConfig.model_validate(with_value(study.data.model_dump(), "tokenizer.vocab", vocab))


def _model(study: Study, size: ModelChoice, vocab: int | None) -> ModelConfig:
    settings = study.model.model_dump(exclude_none=True) | size.model_dump(exclude_none=True) | {"vocab": vocab}
    params, preset = settings.pop("params", None), _preset(study, size)
    settings.pop("preset", None)
    if params:
        model = model_of_size(params, preset, settings)
        if size in study.sizes and not 0.5 < (total := count_parameters(model).total) / params < 2:
            raise InputError(
                f"no shape has about {format_count(params)} parameters; the nearest has {format_count(total)}"
            )
        return model
    if "width" not in settings:
        raise InputError("`sizes` needs a parameter count, a published name, or a shape with a `width` for each model")
    return build_model(preset, **settings)


def _steps(study: Study, model: ModelConfig, tokens: float) -> tuple[int, int]:
    """The batch, and the steps of it that come nearest to `tokens`."""
    batch = choose_batch(study.train, model, tokens)
    return batch, max(1, round(tokens / (batch * model.context)))


def _ladder(study: Study, budget: float, vocab: int | None) -> list[ModelConfig]:
    """All budgets take their sizes from one geometric series, so neighbouring curves share most of theirs."""
    guess = round(math.log(math.sqrt(budget / 6 / study.tokens_per_param), study.size_step))
    reach = study.sizes_per_budget + 4
    targets = (min(2**62, math.ceil(study.size_step**rung)) for rung in range(guess - reach, guess + reach + 1))
    models = list(dict.fromkeys(_model(study, ModelChoice(params=target), vocab) for target in targets))
    models = [m for m in models if _steps(study, m, budget / flops_per_token(m))[1] >= _FEWEST_STEPS] or models
    # The tokens that a size sees for each parameter fall as the sizes grow.
    too_small = sum(
        budget / flops_per_token(m) / count_parameters(m).with_head > study.tokens_per_param for m in models
    )
    first = max(0, min(too_small - study.sizes_per_budget // 2, len(models) - study.sizes_per_budget))
    return models[first : first + study.sizes_per_budget]


def _run(study: Study, data: DataConfig, model: ModelConfig, tokens: float, budget: float | None) -> PlannedRun:
    batch, steps = _steps(study, model, tokens)
    if budget and steps < _FEWEST_STEPS:
        raise InputError(
            f"budgets: {budget:.3g} FLOPs buy a model of {format_count(count_parameters(model).total)} parameters only "
            f"{tokens / (batch * model.context):.2g} steps of {batch * model.context} tokens; "
            "raise the budget, or lower the sizes, the context or train.batch_tokens"
        )
    if steps > 10**9:
        raise InputError(f"a run of {format_count(tokens)} tokens would take {steps:.3g} steps, past the limit of 1e9")
    spec = RunSpec(
        model=model,
        data=data,
        optimizer=choose_optimizer(study.train, model, batch),
        schedule=choose_schedule(study.train, model, steps),
        batch=batch,
        precision=study.train.precision,
        seed=study.train.seed,
    )
    return PlannedRun(spec, budget, study.data.max_epochs, study.data.declared_tokens)


def plan_runs(study: Study, base: str) -> list[PlannedRun]:
    per_point = len(study.sizes) or (study.sizes_per_budget if study.budgets else 1)
    if (count := len(study.budgets or study.tokens) * per_point) > MAX_RUNS:
        raise InputError(f"the study has {count:,} runs, past the limit of {MAX_RUNS:,}")
    data = _resolved_data(study, base)
    vocab = data.tokenizer.vocab
    one_size = study.tokens or study.model.params or getattr(study.model, "width", None)
    models = [_model(study, size, vocab) for size in study.sizes or ([ModelChoice()] if one_size else [])]
    runs = [_run(study, data, model, tokens, None) for model in models for tokens in sorted(study.tokens)]
    for budget in sorted(study.budgets):
        for model in models or _ladder(study, budget, vocab):
            runs.append(_run(study, data, model, budget / flops_per_token(model), budget))
    return list({run.id: run for run in runs}.values())


def _too_long(runs: Sequence[PlannedRun], pool_tokens: Sequence[int]) -> list[PlannedRun]:
    # The end of each pool, short of a whole row, is never read.
    return [
        run for run in runs if run.epochs([max(1, n - run.spec.model.context) for n in pool_tokens]) > run.max_epochs
    ]


def _shorter(study: Study, base: str, pool_tokens: Sequence[int]) -> str:
    """A setting under which the corpus is enough. Smaller budgets have other ladders, so each is planned anew."""
    key = "budgets" if study.budgets else "tokens"
    for steps in range(1, 80):
        values = [float(f"{value / 1.5**steps:.2g}") for value in getattr(study, key)]
        try:
            if not _too_long(plan_runs(study.model_copy(update={key: values}), base), pool_tokens):
                return f"--set '{key}=[{', '.join(f'{value:.2g}' for value in values)}]'".replace("e+0", "e").replace(
                    "e+", "e"
                )
        except InputError:
            break
    return "smaller models and batches"


def check_repeats(study: Study, base: str, runs: Sequence[PlannedRun], pool_tokens: Sequence[int]) -> None:
    if over := _too_long(runs, pool_tokens):
        worst = max(over, key=lambda run: run.epochs(pool_tokens))
        epochs = worst.epochs(pool_tokens)
        raise InputError(
            f"{len(over)} of {len(runs)} runs would repeat data, which bends a law: the longest reads "
            f"{format_count(worst.spec.tokens)} tokens, or {epochs:.3g} epochs of a source, and the corpus has "
            f"{format_count(sum(pool_tokens))}. Add text, shorten the runs with {_shorter(study, base, pool_tokens)}, "
            f"or allow it with --set data.max_epochs={math.floor(epochs) + 1}"
        )

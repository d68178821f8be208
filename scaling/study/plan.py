"""From a study to its runs. This reads no corpus and needs no network."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pydantic

from scaling import plugins
from scaling.config import DataConfig, ModelConfig, RunSpec
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.numbers import format_count
from scaling.io.settings import read_yaml, validate
from scaling.runs.planned import Labels, PlannedRun, distinct
from scaling.spec.counts import count_parameters, flops_per_token
from scaling.spec.recipe import Recipe, Rule, Tunable, choose_batch, choose_optimizer, choose_schedule
from scaling.spec.shapes import PRESETS, build_model, model_of_size
from scaling.study.definition import ModelChoice, Study
from scaling.study.variants import unfold

FEWEST_STEPS = 25  # so that whole steps come within 2% of a budget
RULES = "rules.yaml"


class _Rules(pydantic.RootModel[dict[Tunable, Rule]]):
    model_config = pydantic.ConfigDict(defer_build=True)


class Planner:
    """The runs of one variant."""

    def __init__(self, study: Study, base: str, labels: Labels, moved: Mapping[str, DataConfig]) -> None:
        self.study, self.labels = study, labels
        data = study.data.stored(self._vocab(base))
        self.data = moved.get(data.digest(), data)
        self._is_tuning = bool(labels) and "variant" not in labels
        self._rules: dict[Tunable, Rule] = {}
        for path in (storage.resolve(name, base) for name in study.train.rules):
            path = storage.join(path, RULES) if storage.is_folder(path) else path
            self._rules |= validate(_Rules, read_yaml(path), path).root

    def _preset(self, size: ModelChoice | None) -> str:
        return self.study.model.preset or (size and size.preset) or "modern"

    def _vocab(self, base: str) -> int:
        tokenizer = self.study.data.tokenizer
        if tokenizer.vocab:
            return tokenizer.vocab
        if tokenizer.path:
            from scaling.data.tokenizer import load_tokenizer

            return load_tokenizer(storage.resolve(tokenizer.path, base)).vocab
        vocabs = {PRESETS[self._preset(size)]["vocab"] for size in self.study.sizes or [None]}
        if len(vocabs) > 1:
            raise InputError("these sizes were published with different vocabularies: set data.tokenizer.vocab")
        return vocabs.pop()

    def model(self, size: ModelChoice) -> ModelConfig:
        model = _model(self._preset(size), self.study.model, size, self.data.tokenizer.vocab)
        total, params = count_parameters(model).total, size.params or self.study.model.params
        if params and not 0.5 < total / params < 2 and size in self.study.sizes:
            raise InputError(
                f"no shape has about {format_count(params)} parameters; the nearest has {format_count(total)}"
            )
        return model

    def _recipe(self, model: ModelConfig, tokens: float) -> tuple[Recipe, float, int]:
        """The recipe, the length that it is meant for, and the batch."""
        params = count_parameters(model).total
        suited_to = self.study.tokens_per_param * params if self.study.branched else tokens
        recipe = self.study.train.following(self._rules, params, suited_to)
        return recipe, suited_to, choose_batch(recipe, model, suited_to)

    def steps(self, model: ModelConfig, tokens: float) -> int:
        return max(1, round(tokens / (self._recipe(model, tokens)[2] * model.context)))

    def rungs(self, params: float, reach: int) -> list[ModelConfig]:
        """The study's sizes or else a geometric series, which all budgets share, in the neighbourhood of `params`."""
        step = self.study.size_step
        middle = round(math.log(params, step))
        targets = (min(2**62, math.ceil(step**rung)) for rung in range(middle - reach, middle + reach + 1))
        sizes = self.study.sizes if self.study.picks_sizes else [ModelChoice(params=target) for target in targets]
        return sorted(dict.fromkeys(map(self.model, sizes)), key=lambda model: count_parameters(model).total)

    def _ladder(self, budget: float) -> list[ModelConfig]:
        study = self.study
        models = self.rungs(math.sqrt(budget / 6 / study.tokens_per_param), study.sizes_per_budget + 4)
        models = [m for m in models if self.steps(m, budget / flops_per_token(m)) >= FEWEST_STEPS] or models
        # The tokens that a size sees for each parameter fall as the sizes grow.
        too_small = sum(
            budget / flops_per_token(m) / count_parameters(m).with_head > study.tokens_per_param for m in models
        )
        first = max(0, min(too_small - study.sizes_per_budget // 2, len(models) - study.sizes_per_budget))
        return models[first : first + study.sizes_per_budget]

    def runs_of(self, model: ModelConfig, tokens: float, budget: float | None) -> list[PlannedRun]:
        """One for each seed."""
        study, steps = self.study, self.steps(model, tokens)
        recipe, suited_to, batch = self._recipe(model, tokens)
        batch_tokens = batch * model.context
        if budget and steps < FEWEST_STEPS:
            raise InputError(
                f"budgets: {budget:.3g} FLOPs buy a model of {format_count(count_parameters(model).total)} parameters "
                f"only {tokens / batch_tokens:.2g} steps of {batch_tokens} tokens; "
                "raise the budget, or lower the sizes, the context or train.batch_tokens"
            )
        if steps > 10**9:
            raise InputError(
                f"a run of {format_count(tokens)} tokens would take {steps:.3g} steps, past the limit of 1e9"
            )
        spec = RunSpec(
            model=model,
            data=self.data,
            optimizer=choose_optimizer(recipe, model, batch, suited_to / batch_tokens),
            schedule=choose_schedule(recipe, model, steps, suited_to / batch_tokens if study.branched else None),
            batch=batch,
            precision=recipe.precision,
            seed=recipe.seed,
            init_scale=recipe.init_scale,
            unique_tokens=study.data.unique_tokens,
            loss_terms=recipe.loss_terms,
        )
        # A batch of another size ends a little sooner or later, so a tuning study groups its runs by this.
        labels = self.labels | ({"length": round(tokens)} if self._is_tuning else {})
        run = PlannedRun(spec, budget, labels, study.branched, study.data.max_epochs, study.data.declared_tokens)
        return [replace(run, spec=spec.model_copy(update={"seed": seed})) for seed in study.seeds or [recipe.seed]]

    @functools.cached_property
    def runs(self) -> list[PlannedRun]:
        """Shorter before longer, which is the order that a trunk is trained in."""
        study = self.study
        one_size = study.tokens or study.model.params or getattr(study.model, "width", None)
        models = [self.model(size) for size in study.sizes or ([ModelChoice()] if one_size else [])]
        runs = [run for model in models for tokens in sorted(study.tokens) for run in self.runs_of(model, tokens, None)]
        for budget in sorted(study.budgets):
            for model in models if models and not study.picks_sizes else self._ladder(budget):
                runs += self.runs_of(model, budget / flops_per_token(model), budget)
        return distinct(runs)

    @property
    def bracket(self) -> int:
        """How many sizes may be added to each curve. Sizes that the user chose get none unless the study says so."""
        study = self.study
        fixed = study.model.params or getattr(study.model, "width", None) or (study.sizes and not study.picks_sizes)
        by_default = study.budgets and study.sizes_per_budget >= 3 and not (fixed or self._is_tuning)
        return (2 if by_default else 0) if study.bracket is None else study.bracket


@plugins.cache(1024)
def _model(preset: str, family: ModelChoice, size: ModelChoice, vocab: int | None) -> ModelConfig:
    settings = family.model_dump(exclude_none=True) | size.model_dump(exclude_none=True) | {"vocab": vocab}
    params = settings.pop("params", None)
    settings.pop("preset", None)
    if params:
        return model_of_size(params, preset, settings)
    if "width" not in settings:
        raise InputError("`sizes` needs a parameter count, a published name, or a shape with a `width` for each model")
    return build_model(preset, **settings)


def _validation_text(data: DataConfig) -> Any:
    return data.validation.get(data.main_validation) or (data.sources, data.held_out_bytes)


def planners(study: Study, base: str, moved: Mapping[str, DataConfig] | None = None) -> list[Planner]:
    """`moved` has, by the digest of data settings, those that stand in for them: the same files' earlier paths."""
    if not (study.budgets or study.tokens):
        return []
    found = [Planner(variant, base, labels, moved or {}) for variant, labels in unfold(study)]
    if not moved and any(_validation_text(planner.data) != _validation_text(found[0].data) for planner in found):
        raise InputError(
            "the variants would be scored on different text, so their losses would not compare: "
            "give them all the same `data.validation`"
        )
    seen: dict[frozenset[str], Labels] = {}
    for planner in found:
        if (twin := seen.setdefault(frozenset(run.id for run in planner.runs), planner.labels)) != planner.labels:
            names = (labels.get("variant", labels) for labels in (twin, planner.labels))
            raise InputError("{!r} and {!r} give the very same runs: what sets them apart has no effect".format(*names))
    return found


def runs_of(planners: Sequence[Planner]) -> list[PlannedRun]:
    return list({(run.id, *run.labels.values()): run for each in planners for run in each.runs}.values())


def plan_runs(study: Study, base: str) -> list[PlannedRun]:
    return runs_of(planners(study, base))

"""A run as a study plans it, and all that is known of it before it is trained."""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from scaling.config import ModelConfig, RunSpec
from scaling.spec.counts import count_parameters, flops_per_token

Labels = dict[str, Any]  # columns of results.csv


def count_model(model: ModelConfig) -> dict[str, Any]:
    total, nonembed, with_head = count_parameters(model)
    return {
        "params": total,
        "params_nonembed": nonembed,
        "params_with_head": with_head,
        "flops_per_token": flops_per_token(model),
    }


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    budget: float | None = None
    labels: Labels = field(default_factory=dict)
    branched: bool = False
    max_epochs: float = 1.0
    declared_tokens: Sequence[int] | None = None
    recorded_counts: dict[str, Any] | None = None  # so that a folder's tables need no plug-in

    @functools.cached_property
    def counts(self) -> dict[str, Any]:
        return self.recorded_counts or count_model(self.spec.model)

    @functools.cached_property
    def id(self) -> str:
        return self.spec.id

    @functools.cached_property
    def trunk(self) -> str | None:
        return self.spec.trunk if self.branched else None

    @property
    def params(self) -> int:
        return self.counts["params"]

    @property
    def flops(self) -> float:
        return self.counts["flops_per_token"] * self.spec.tokens

    def labelled(self, **labels: Any) -> PlannedRun:
        return replace(self, labels=self.labels | labels)

    def passes(self, pool_tokens: Sequence[int]) -> float:
        """Over the source that is repeated most, of the tokens that the run takes to be fresh."""
        fresh, shares = min(self.spec.tokens, self.spec.unique_tokens or math.inf), self.spec.data.shares or [1.0]
        return max(fresh * share / tokens for share, tokens in zip(shares, pool_tokens, strict=True))

    def row(self, pool_tokens: Sequence[int] | None) -> dict[str, Any]:
        """All that is known of the run before it is trained."""
        spec = self.spec
        fresh = min(spec.tokens, spec.unique_tokens or spec.tokens)
        shares = zip(spec.data.shares or [1.0], pool_tokens or [], strict=False)
        return {
            "budget": self.budget,
            **{name: self.counts[name] for name in ("params", "params_nonembed", "params_with_head")},
            "tokens": spec.tokens,
            "flops": self.flops,
            "flops_6nd": 6.0 * self.params * spec.tokens,
            "unique_tokens": round(sum(min(fresh * share, size) for share, size in shares)) or None,
            "epochs": max(self.passes(pool_tokens), fresh < spec.tokens) * spec.tokens / fresh if pool_tokens else None,
            "layers": spec.model.layers,
            "width": spec.model.width,
            "batch_tokens": spec.batch_tokens,
            "learning_rate": spec.optimizer.rate,
            "steps": spec.schedule.steps,
            "seed": spec.seed,
            **self.labels,
            **({"trunk": self.trunk} if self.branched else {}),
        }


def trained_tokens(runs: Sequence[PlannedRun]) -> dict[str, int]:
    """For each run, the tokens that it does not take over from a shorter one on its trunk."""
    reached: dict[str, int] = collections.defaultdict(int)
    tokens = {}
    for run in sorted(distinct(runs), key=lambda run: (run.spec.fork_step, run.spec.schedule.steps)):
        tokens[run.id] = run.spec.tokens - reached[run.trunk or run.id] * run.spec.batch_tokens
        reached[run.trunk or run.id] = run.spec.fork_step
    return tokens


def distinct(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """Two variants may share a run, which has a row for each but is trained once."""
    return list({run.id: run for run in runs}.values())

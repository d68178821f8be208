"""A study's results table, in the views that its report takes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from scaling.laws import TypedTable

_SETTINGS = ["variant", "params", "tokens", "unique_tokens", "learning_rate", "batch_tokens"]
_REPEATING = 1.2  # epochs


def varies(values: pd.Series, ratio: float = 1.1) -> bool:
    """By more than the rounding of a length to whole batches."""
    return bool(values.max() > ratio * values.min())


@dataclass(frozen=True, eq=False)
class StudyTable:
    runs: pd.DataFrame  # results.csv

    @cached_property
    def variants(self) -> list[str]:
        return list(self.runs["variant"].astype(str).unique()) if "variant" in self.runs else [""]

    @cached_property
    def baseline(self) -> StudyTable:
        if len(self.variants) < 2:
            return self
        return StudyTable(self.runs[self.runs["variant"].astype(str) == self.variants[0]])

    @property
    def loss_is_nats(self) -> bool:
        """Under different tokenizers, only bits per byte are comparable."""
        return "tokenizer" not in self.runs or self.runs["tokenizer"].nunique() < 2

    @property
    def table(self) -> TypedTable:
        """For fits and comparisons, without any loss that is not comparable."""
        return TypedTable.of(
            self.runs.drop(columns=[] if self.loss_is_nats else ["loss", "perplexity"], errors="ignore")
        )

    @cached_property
    def axes(self) -> list[str]:
        return [name for name in self.runs if "." in name and not name.startswith(("loss_", "bits_per_byte_"))]

    @cached_property
    def finished(self) -> pd.DataFrame:
        """`loss` is the comparable one. Matching runs of different variants share a `scale`, whatever their FLOPs."""
        runs = self.runs.reindex(columns=list(dict.fromkeys([*self.runs, *_SETTINGS, "budget", "bits_per_byte"])))
        runs = runs.assign(variant=runs["variant"].astype(str) if "variant" in self.runs else "")
        ranks = runs.groupby("variant")[["params", "tokens"]].rank(method="dense")
        runs["scale"] = runs["budget"].astype(float).fillna(ranks["params"] * len(runs) + ranks["tokens"])
        runs["loss"] = runs["loss" if self.loss_is_nats else "bits_per_byte"].astype(float)
        return runs[(runs["status"] == "done") & runs["loss"].between(0, np.inf, inclusive="neither")]

    @cached_property
    def means(self) -> pd.DataFrame:
        """A row for each setting: the mean over its seeds, and in `spread` their relative standard deviation."""
        groups = self.finished.groupby(_SETTINGS + self.axes, dropna=False, sort=False)
        means = groups[["flops", "budget", "scale"]].first()
        loss = groups["loss"]
        return means.assign(loss=loss.mean(), spread=loss.std() / loss.mean(), seeds=loss.size()).reset_index()

    def freshest(self) -> pd.DataFrame:
        """Of the means that differ only in how often they repeat data, the one that repeats least."""
        return self.means.sort_values("unique_tokens").drop_duplicates(["variant", "params", "tokens"], keep="last")

    def repeats(self) -> pd.DataFrame:
        """The means of the largest size that repeats data. `pool` is the unique tokens of a run that does."""
        means = self.means
        means = means.assign(pool=means["unique_tokens"].where(means["tokens"] > _REPEATING * means["unique_tokens"]))
        return means[means["params"] == means["params"][means["pool"].notna()].max()].sort_values("tokens")

"""Which column of a user's table holds which quantity."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pandas as pd

from scaling.errors import InputError
from scaling.io.numbers import fold
from scaling.io.tables import Table
from scaling.laws.losses import held_out_measure

# Names without spaces or punctuation. An earlier group wins; two columns from one group are ambiguous.
# Single letters come last, since `d` and `L` are as often the width and the depth.
NAMES = {
    "params": (
        "params parameters nparams numparams nparameters numparameters totalparams paramstotal totalparameters "
        "parametercount modelsize modelparams",
        "n size",
    ),
    "params_nonembed": (
        "paramsnonembed nonembedparams nonembeddingparams paramsnonembedding nonembeddingparameters paramsnoembed",
    ),
    "params_with_head": ("paramswithhead",),
    "tokens": (
        "tokens ntokens numtokens trainingtokens traintokens totaltokens tokensseen tokenstrained tokencount",
        "d datasetsize datasize",
    ),
    "flops": ("flops flop compute trainingflops trainingflop trainflops totalflops trainingcompute", "c flops6nd"),
    "budget": ("budget flopbudget flopsbudget computebudget",),
    "loss": (
        "loss valloss validloss validationloss evalloss testloss heldoutloss finalloss finalvalloss crossentropy nll",
    ),
    "perplexity": (
        "perplexity ppl valppl validppl evalppl testppl valperplexity validationperplexity evalperplexity "
        "testperplexity",
    ),
    "bits_per_byte": ("bitsperbyte bpb valbpb",),
    "train_loss": ("trainloss trainingloss", "l"),
    "unique_tokens": ("uniquetokens",),
    "epochs": ("epochs",),
    "learning_rate": ("learningrate lr peaklr maxlr",),
    "batch": ("batchtokens", "batch batchsize bs batchseqs"),
    "error": ("error err taskerror errorrate",),
    "accuracy": ("accuracy acc score",),
    "step": ("step",),
    "seed": ("seed randomseed",),
    "status": ("status state",),
    "run": ("run", "runname", "runid", "name", "model", "expname", "id"),
}
SCORED_ON = ("split", "items", "items_id", "dtype", "protocol_id")  # scores compare only where these agree
SCORE_NAMES = {
    "model": ("model modelname", "run name"),
    "task": ("task taskname", "benchmark dataset"),
    "setting": ("setting",),
    "metric": ("metric",),
    "note": ("note",),
    "value": ("value", "score result"),
    "stderr": ("stderr standarderror se",),
    "shots": ("shots nshots numshots numfewshot",),
    **{
        name: (name.replace("_", ""),)
        for name in ("chance", "shots_used", "cut", "ties", "unreachable", "unknown", *SCORED_ON)
    },
    **{name: NAMES[name] for name in ("step", "params", "tokens", "flops", "loss")},
}
_UNITS = {
    **dict.fromkeys(("k", "thousands"), 1e3),
    **dict.fromkeys(("m", "million", "millions"), 1e6),
    **dict.fromkeys(("b", "bn", "billion", "billions"), 1e9),
    **dict.fromkeys(("t", "trillion", "trillions"), 1e12),
    **dict.fromkeys(("pfdays", "pfday"), 8.64e19),
    **dict.fromkeys(("nats", "flops", "flop", "tokens", "params", "n", "d", "c"), 1.0),
    "%": 0.01,
}


class TypedTable(Table):
    """A table that this package made, such as a study's runs. Its columns are read by name, with no guessing."""

    @classmethod
    def of(cls, runs: pd.DataFrame, name: str = "the study") -> TypedTable:
        return cls(name, runs.astype(object).where(runs.notna(), None).set_axis(range(1, len(runs) + 1)))

    def numbers(self, column: str, rows: pd.Index | None = None) -> pd.Series:
        try:
            return self.cells.loc[self.cells.index if rows is None else rows, column].astype(float)
        except TypeError, ValueError:  # an axis of a study may hold text
            return super().numbers(column, rows)


@dataclass(frozen=True)
class Column:
    header: str
    unit: float = 1.0


def _squash(text: str) -> str:
    return re.sub(r"[^\w%]|_", "", fold(text))


_KNOWN = {name for groups in (*NAMES.values(), *SCORE_NAMES.values()) for group in groups for name in group.split()}


def _split_unit(header: str) -> tuple[str, float]:
    """`Params (M)` and `params_m` are both ("params", 1e6)."""
    parts = re.fullmatch(r"(.+?)(?:\s*[(\[](?:in )?(.+)[)\]]|[ _](?:in[ _])?([a-z]+))", fold(header))
    if parts and _squash(header) not in _KNOWN and (unit := _squash(parts[2] or parts[3])) in _UNITS:
        name = _squash(parts[1])
        if unit in ("nats", "%") or not re.search("loss|ppl|perplexity|acc|err", name):  # loss_c is on a set named c
            return name, _UNITS[unit]
    return _squash(header), 1.0


def is_known(header: str) -> bool:
    return len(header) < 100 and (_split_unit(header)[0] in _KNOWN or bool(held_out_measure(header)))


def quantity_of(name: str) -> str | None:
    """`params` for `N` or `num_params`."""
    return next((quantity for quantity, groups in NAMES.items() if _squash(name) in " ".join(groups).split()), None)


def canonical(mapping: Mapping[str, str], arguments: Collection[str] = ()) -> dict[str, str]:
    """The user's mapping, whose keys may be any usual name of a quantity, or one of a law's `arguments`."""
    result = {}
    for key, header in mapping.items():
        if (name := spelling(key, arguments) or quantity_of(key)) is None:
            raise InputError(f"--column {key}={header}: {key!r} is not one of {', '.join([*arguments, *NAMES])}")
        result[name] = header
    return result


def spelling(name: str, choices: Collection[str]) -> str | None:
    """The one choice that equals the name, or else differs from it only in letter case, or else in punctuation."""
    found = ([choice for choice in choices if plain(choice) == plain(name)] for plain in (str, fold, _squash))
    return next((matches[0] for matches in found if len(matches) == 1), None)


def named(table: Table, header: str) -> str:
    """The table's own spelling of a column's name."""
    if (own := spelling(header, table.cells.columns)) is None:
        raise InputError(f"{table.name} has no column {header!r}; it has {listing(table)}")
    return own


def means_quantity(table: Table, argument: str, quantity: str) -> bool:
    """An argument `d` is the tokens, unless the table has a column `d` that is plainly something else."""
    usual, own = NAMES[quantity][0].split(), spelling(argument, table.cells.columns)
    if own is None or _squash(argument) in usual:
        return True
    has_another = any(_split_unit(header)[0] in usual for header in table.cells)
    return not (has_another or (pd.to_numeric(table.cells[own], errors="coerce") <= 0).any())


def listing(table: Table) -> str:
    return ", ".join(f"{header!r:.40}" for header in table.cells.columns[:30])


def find(
    table: Table, quantity: str, mapping: Mapping[str, str], names: Mapping[str, tuple[str, ...]] = NAMES
) -> Column | None:
    if quantity in mapping:
        header = mapping[quantity]
        return Column(named(table, header), _split_unit(header)[1]) if header else None
    if isinstance(table, TypedTable):
        header = "batch_tokens" if quantity == "batch" and quantity not in table.cells else quantity
        return Column(header) if header in table.cells else None
    taken = {fold(header) for header in mapping.values()}
    free = {
        header: _split_unit(header)
        for header in table.cells
        if _split_unit(header)[0] in _KNOWN and fold(header) not in taken
    }
    for group in names[quantity]:
        found = [Column(header, unit) for header, (name, unit) in free.items() if name in group.split()]
        if len(found) > 1:
            first, second = found[0].header, found[1].header
            remedy = f"choose with --column '{quantity}={first}'" if names is NAMES else "rename one"
            raise InputError(f"{table.name}: both {first!r} and {second!r} could be the {quantity}; {remedy}")
        if found:
            return found[0]
    return None


def numbers(table: Table, column: Column, rows: pd.Index) -> pd.Series:
    values = table.numbers(column.header, rows)
    if column.unit == 1:
        return values
    # 70M under "Params (M)" gives its unit twice.
    return values * [
        1 if fold(cell)[-1:] in set("kmbgt%") else column.unit for cell in table.cells.loc[rows, column.header]
    ]

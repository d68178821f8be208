"""Simulated sweeps whose true law is known. The formulas here are written apart from the package's."""

import itertools

import numpy as np
import pandas as pd

TRUE = {"E": 1.8, "A": 480.0, "B": 2100.0, "alpha": 0.35, "beta": 0.37}


def true_loss(params, tokens, E=1.8, A=480.0, B=2100.0, alpha=0.35, beta=0.37, kappa=1.0):
    return E + (A * params**-alpha + B * tokens**-beta) ** kappa


def true_best_params(flops, A=480.0, B=2100.0, alpha=0.35, beta=0.37):
    """Hoffmann et al.'s equation 4."""
    return (alpha * A / (beta * B)) ** (1 / (alpha + beta)) * (flops / 6) ** (beta / (alpha + beta))


def sweep(budgets=(1e17, 3e17, 1e18, 3e18, 1e19), sizes=7, noise=0.0, seed=0, **law):
    flops = np.repeat(budgets, sizes)
    params = np.round(np.sqrt(flops / 120) * np.tile(np.geomspace(0.2, 5, sizes), len(budgets)))
    tokens = np.round(flops / (6 * params))
    loss = true_loss(params, tokens, **law) * np.exp(noise * np.random.default_rng(seed).normal(size=len(flops)))
    return pd.DataFrame({"params": params, "tokens": tokens, "loss": loss})


def flops_per_token(params):
    """Embeddings cost nothing and attention is extra, so at these sizes it is far from 6N."""
    return 6 * params * (1 + 40 * params ** (-1 / 3) - 300 * params ** (-2 / 3))


def tiny_loss(params, tokens):
    return true_loss(params, tokens, E=1.5, A=30, B=140, alpha=0.35, beta=0.37)


def study(budgets=(2e10, 8e10, 3e11), sizes=5, noise=0.003, seed=0):
    """A results table like the quickstart's, and its training curves."""
    random = np.random.default_rng(seed)
    rows, curves = [], {}
    for budget in budgets:
        for params in np.round(np.sqrt(budget / 100) * np.geomspace(0.15, 2.4, sizes)).astype(int):
            tokens = int(budget / flops_per_token(params)) // 1024 * 1024
            loss = tiny_loss(params, tokens) * np.exp(noise * random.normal())
            name = f"{budget:.0e}-{params}"
            rows.append(
                {"run": name, "status": "done", "budget": budget, "params": params}
                | {"params_nonembed": params - int(10 * params ** (1 / 2)), "params_with_head": params - 500}
                | {"tokens": tokens, "flops": tokens * flops_per_token(params), "flops_6nd": 6 * params * tokens}
                | {"loss": loss, "perplexity": np.exp(loss), "bits_per_byte": loss / 1.5, "unique_tokens": tokens}
                | {"epochs": 1.0, "layers": 2, "width": 32, "batch_tokens": 1024, "learning_rate": 0.02}
                | {"steps": tokens // 1024, "seed": 0, "seconds": 3.2}
            )
            seen = np.linspace(0, tokens, 100)
            curves[name] = pd.DataFrame({"step": seen // 1024, "tokens": seen, "loss": tiny_loss(params, seen + 1e4)})
    return pd.DataFrame(rows), curves


def grid(**axes):
    return pd.DataFrame(itertools.product(*axes.values()), columns=list(axes))


def tuning_grid():
    table = grid(
        N=[1e8, 3e8, 1e9], D=[4e9, 2e10, 1e11], lr=2 ** np.arange(-13, -5, 0.5), bs=2 ** np.arange(15, 23, 0.5)
    )
    rate, batch = 1.79 * table["N"] ** -0.713 * table["D"] ** 0.307, 0.58 * table["D"] ** 0.571
    penalty = 1 + 0.004 * (np.log(table["lr"] / rate) ** 2 + np.log(table["bs"] / batch) ** 2)
    return table.assign(loss=true_loss(table["N"], table["D"]) * penalty)


def ablation(multiplier=1.0, *, design="ladder", scales=4, seeds=3, noise=0.003, shared=0.0, paired=True, seed=0):
    """Two variants. The second reaches any loss for `multiplier` (a number, or a function of its compute) times less.

    Of a run's noise, the share `shared` of the variance is its seed's at all scales. Both variants also get the luck
    of the data's order.
    """
    random = np.random.default_rng(seed)
    offsets = np.geomspace(0.3, 3.5, 5) if design == "isoflop" else [1.0]
    flops = np.repeat(1e11 * 3.0 ** np.arange(scales), len(offsets))
    params = np.round(np.sqrt(flops / 120) * np.tile(offsets, scales))
    if design == "lengths":  # one size, at which the second variant costs more a token
        params[:] = params[-1]
    order, tables = random.normal(size=(2 * seeds, 1)) + random.normal(size=(2 * seeds, len(flops))), []
    for index, name in enumerate(("old", "new")):
        spent = flops * (1.3 if index and design == "lengths" else 1)
        worth = spent * (1 if not index else multiplier(spent) if callable(multiplier) else multiplier)
        size = params if design == "lengths" else params * np.sqrt(worth / spent)
        loss = true_loss(size, worth / (6 * size), E=1.5, A=30, B=140)
        for own in np.arange(seeds) + (0 if paired else index * seeds):
            luck = shared**0.5 * random.normal() + (1 - shared) ** 0.5 * random.normal(size=len(flops)) + order[own] / 2
            run = {"variant": name, "seed": own, "params": params, "tokens": flops / (6 * params), "flops": spent}
            tables.append(pd.DataFrame(run | {"loss": loss * np.exp(noise * luck)}))
    return pd.concat(tables, ignore_index=True)

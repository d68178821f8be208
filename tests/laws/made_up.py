"""Laws of quite different kinds, each with true coefficients and the inputs of a table."""

import numpy as np
import pandas as pd

from tests.laws.sweeps import grid

CASES = {}
SIZES, LENGTHS = np.geomspace(1e7, 1e10, 7), np.geomspace(1e9, 1e12, 6)


def case(inputs, target="loss", **truth):
    def keep(function):
        CASES[function.__name__] = function, inputs, target, truth
        return function

    return keep


def table(name, noise=0.0, seed=0):
    function, inputs, target, truth = CASES[name]
    values = np.asarray(function(*inputs.to_numpy(float).T, **truth))
    scale = values if values.min() > 0 else values.std()
    return inputs.assign(**{target: values + noise * scale * np.random.default_rng(seed).normal(size=len(values))})


@case(grid(num_params=SIZES, parallel_size=[1, 2, 4]), E=1.3, A=55.0, alpha=0.2, k=0.35)
def streams(num_params, parallel_size, *, E, A, alpha, k):
    return E + A / (num_params * (1 + k * np.log(parallel_size))) ** alpha


@case(grid(N=SIZES, D=LENGTHS), E=1.8, A=480.0, B=2100.0, alpha=0.35, beta=0.37)
def additive(N, D, *, E, A, B, alpha, beta):
    return E + A / N**alpha + B / D**beta


@case(grid(params=SIZES, tokens=LENGTHS), N_c=6.4e13, D_c=1.8e13, a=0.076, b=0.103)
def huge_scales(params, tokens, *, N_c, D_c, a, b):
    return ((N_c / params) ** (a / b) + D_c / tokens) ** b


@case(grid(params=SIZES, tokens=LENGTHS), E=1.8, A=3e4, B=3e5, alpha=0.6, beta=0.62, kappa=0.5)
def nested(params, tokens, *, E, A, B, alpha, beta, kappa):
    return E + (A / params**alpha + B / tokens**beta) ** kappa


@case(grid(params=SIZES, tokens=LENGTHS), "best_rate", c=1.79, p=-0.713, q=0.307)
def signed_exponents(params, tokens, *, c, p, q):
    return c * params**p * tokens**q


@case(grid(params=SIZES, experts=[1, 2, 8, 32, 128]), a=-0.082, b=-0.108, c=0.009, d=1.104)
def routing(params, experts, *, a, b, c, d):
    return 10 ** (a * np.log10(params) + b * np.log10(experts) + c * np.log10(params) * np.log10(experts) + d)


@case(grid(flops=np.geomspace(1e18, 1e24, 25)), "score", floor=0.25, rise=0.65, middle=48.5, slope=0.9)
def logistic(flops, *, floor, rise, middle, slope):
    return floor + rise / (1 + np.exp(-slope * (np.log(flops) - middle)))


@case(grid(updates=np.linspace(0, 5e6, 20)), "gap", limit=-0.3, size=2.0, rate=8e-7)
def decay(updates, *, limit, size, rate):
    return limit + size * np.exp(-rate * updates)


@case(grid(shift=np.linspace(-3, 3, 7), heat=[0, 1, 2, 5]), "change", a=-4e3, b=250.0, centre=-0.7, g=-0.4)
def bowl(shift, heat, *, a, b, centre, g):
    return a + b * (shift - centre) ** 2 * np.exp(g * heat)


_WEIGHTS = pd.DataFrame(np.random.default_rng(0).dirichlet(np.ones(5), 40)[:, :4], columns=list("wxyz"))


@case(_WEIGHTS, c=2.1, k=0.8, t1=-2.5, t2=0.6, t3=-0.9, t4=1.4)
def mixture(w, x, y, z, *, c, k, t1, t2, t3, t4):
    return c + k * np.exp(t1 * w + t2 * x + t3 * y + t4 * z)


@case(grid(examples=np.geomspace(1e2, 1e8, 30)), "miss", b=3.0, c0=0.05, c1=0.4, d1=2e5, f1=0.7)
def broken(examples, *, b, c0, c1, d1, f1):
    return b * examples**-c0 * (1 + (examples / d1) ** (1 / f1)) ** (-c1 * f1)


@case(grid(params=SIZES, lr=np.geomspace(1e-4, 3e-2, 6)), E=1.7, A=300.0, alpha=0.3, h=0.02, c=0.5, p=-0.3)
def mistuning(params, lr, *, E, A, alpha, h, c, p):
    return E + A / params**alpha + h * np.log(lr / (c * params**p)) ** 2


@case(grid(tokens=np.geomspace(1e6, 1e11, 15)), E=1.1, B=900.0, prior=3e7, beta=0.33)
def transfer(tokens, *, E, B, prior, beta):
    return E + B / (tokens + prior) ** beta

"""Each rule for one weight, in plain Python: from gradients and rates to the list of its steps."""

import math

import numpy as np


def sgd(gs, rates):
    return [-rate * g for g, rate in zip(gs, rates, strict=True)]


def momentum(gs, rates, momentum=0.9):
    v = 0
    for g, rate in zip(gs, rates, strict=True):
        v = momentum * v + rate * g
        yield -v


def adagrad(gs, rates, eps=1e-7, power=2, gain=None, initial_accumulator_value=0):
    total = initial_accumulator_value
    for g, rate in zip(gs, rates, strict=True):
        total += abs(g) ** power
        yield -rate * g * (float(gain(total)) if gain else 1 / math.sqrt(total + eps))


def rmsprop(gs, rates, decay=0.9, eps=1e-8):
    e = 0
    for g, rate in zip(gs, rates, strict=True):
        e = decay * e + (1 - decay) * g**2
        yield -rate * g / math.sqrt(e + eps)


def adadelta(gs, rates, rho=0.9, eps=1e-6, initial_rms=0):
    e, d = 0, initial_rms**2
    for g, rate in zip(gs, rates, strict=True):
        e = rho * e + (1 - rho) * g**2
        delta = -g * math.sqrt(d + eps) / math.sqrt(e + eps)
        d = rho * d + (1 - rho) * delta**2
        yield rate * delta


def adam(gs, rates, b1=0.9, b2=0.999, eps=1e-8, eps_root=0, nesterov=False):
    m = v = 0
    for t, (g, rate) in enumerate(zip(gs, rates, strict=True), 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        mean = m / (1 - b1**t)
        if nesterov:
            mean = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        yield -rate * mean / (math.sqrt(v / (1 - b2**t) + eps_root) + eps)


def nadam(gs, rates):
    return adam(gs, rates, nesterov=True)


def adamax(gs, rates, b1=0.9, b2=0.999, eps=1e-8):
    m = u = 0
    for t, (g, rate) in enumerate(zip(gs, rates, strict=True), 1):
        m, u = b1 * m + (1 - b1) * g, max(b2 * u, abs(g) + eps)
        yield -rate * m / (1 - b1**t) / u


def lp_adam(gs, rates, p, b1=0.9, b2=0.999, eps=1e-8):
    m, v = 0, np.longdouble(0)
    for t, (g, rate) in enumerate(zip(gs, rates, strict=True), 1):
        m, v = b1 * m + (1 - b1) * g, b2**p * v + (1 - b2**p) * np.longdouble(abs(g)) ** p
        yield -rate * m / (1 - b1**t) / (float((v / (1 - b2 ** (p * t))) ** (1 / p)) + eps)


class _Rate:
    """One weight's rate, which a schedule multiplies as it adapts."""

    def __init__(self, first, floor, ceiling):
        self.value, self.common, self.bounds = first, first, (floor, ceiling)

    def change(self, common, factor=1, plus=0):
        floor, ceiling = self.bounds[0] or 1e-6 * common, self.bounds[1] or 1e3 * common
        self.value = min(max(self.value * common / self.common * factor + plus, floor), ceiling)
        self.common = common
        return self.value


def _factor(agreement, eta_plus, eta_minus=0.5):
    return {1: eta_plus, 0: 1, -1: eta_minus}[agreement]


def rprop(gs, rates, values, variant="irprop-", min_step_size=1e-6, max_step_size=50):
    own, old, step = _Rate(rates[0], min_step_size, max_step_size), 0, 0
    for t, (g, rate) in enumerate(zip(gs, rates, strict=True)):
        agreement = np.sign(g) * np.sign(old)
        own.change(rate, _factor(agreement, 1.2))
        if agreement >= 0 or variant == "rprop-":
            step, old = -np.sign(g) * own.value, g
        else:
            undoes = variant == "rprop+" or (variant == "irprop+" and values[t] > values[t - 1])
            step, old = -step if undoes else 0, 0
        yield step


def sign_streak(gs, rates, patience=2):
    own, agreements = _Rate(rates[0], None, None), [0] * patience
    for g, old, rate in zip(gs, [0, *gs], rates, strict=False):
        agreements.append(np.sign(g) * np.sign(old))
        verdict = agreements[-1] if len(set(agreements[-patience:])) == 1 else 0
        yield -own.change(rate, _factor(verdict, 1.05)) * g


def delta_bar_delta(gs, rates, kappa=None, phi=0.2, theta=0.7):
    own, average = _Rate(rates[0], None, None), 0
    for g, rate in zip(gs, rates, strict=True):
        agreement = np.sign(g) * np.sign(average)
        own.change(rate, _factor(agreement, 1, 1 - phi), (kappa or rate / 10) * (agreement > 0))
        average = theta * average + (1 - theta) * g
        yield -own.value * g


def super_sab(gs, rates, momentum=0.9):
    own, old, step = _Rate(rates[0], None, None), 0, 0
    for g, rate in zip(gs, rates, strict=True):
        agreement = np.sign(g) * np.sign(old)
        own.change(rate, _factor(agreement, 1.05))
        if agreement < 0:
            yield -step
            old = step = 0
        else:
            old, step = g, momentum * step - own.value * g
            yield step

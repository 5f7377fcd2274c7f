"""Steps scaled by the gradient's history."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar
from optax_ext.first_order.cpu_speed import fast_power, root_of_one_plus
from optax_ext.first_order.rule import Rate, rule
from optax_ext.vectors import divide

Gain = Callable[[jax.Array], jax.Array]


@rule
def scale_by_adagrad(
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-7,
    power: Scalar = 2,
    gain: Gain | None = None,
) -> optax.GradientTransformation:
    """`G += |g|^power`, then `g / sqrt(G + ε)` or `g · gain(G)`. See `adagrad`."""
    if gain is not None and not callable(gain):
        raise TypeError(f"`gain` must be a function of the accumulated sum, not {gain!r}.")

    def scaled(g: jax.Array, total: jax.Array) -> jax.Array:
        factor = jax.lax.rsqrt(total + eps) if gain is None else gain(total)
        return jnp.where(g == 0, 0, g * factor)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        sums = jax.tree.map(
            lambda g, total: total + fast_power(jnp.abs(g), power), updates, state.sum_of_squares
        )
        return jax.tree.map(scaled, updates, sums), optax.ScaleByRssState(sums)

    return optax.GradientTransformation(optax.scale_by_rss(initial_accumulator_value).init, update)


@rule
def adagrad(
    learning_rate: Rate,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-7,
    power: Scalar = 2,
    gain: Gain | None = None,
) -> optax.GradientTransformation:
    """`G += g²`, `w −= η g / sqrt(G + ε)`, and its family.

    Args:
        learning_rate: η, a number or a schedule.
        initial_accumulator_value: Where `G` starts. Optax's `adagrad` starts at 0.1.
        eps: ε.
        power: Accumulates `|g|^power` in place of `g²`.
        gain: A function of `G` to use in place of `1 / sqrt(G + ε)`, such as `exp(−G)`.

    Example:
        >>> import optax_ext as ox
        >>> optimizer = ox.adagrad(1.0)
        >>> state = optimizer.init(0.0)
        >>> for gradient in [2.0, 2.0, 2.0]:
        ...     update, state = optimizer.update(gradient, state)
        ...     print(f"{update:.3f}")
        -1.000
        -0.707
        -0.577

    References:
        Duchi, Hazan and Singer, Adaptive subgradient methods for online learning and stochastic
        optimization, 2011.
    """
    return optax.chain(
        scale_by_adagrad(initial_accumulator_value, eps, power, gain),
        optax.scale_by_learning_rate(learning_rate),
    )


@rule
def scale_by_adadelta(
    rho: Scalar = 0.9, eps: Scalar = 1e-6, initial_rms: Scalar = 0.0
) -> optax.GradientTransformation:
    """Optax's `scale_by_adadelta`, with a choice of start. See `adadelta`."""
    cold = optax.scale_by_adadelta(rho, eps)

    def init(params: PyTree) -> Any:
        return cold.init(params)._replace(e_x=optax.tree.full_like(params, initial_rms**2))

    return optax.GradientTransformation(init, cold.update)


@rule
def adadelta(
    learning_rate: Rate = 1.0, rho: Scalar = 0.9, eps: Scalar = 1e-6, initial_rms: Scalar = 0.0
) -> optax.GradientTransformation:
    """`Δ = −g sqrt(D + ε) / sqrt(E + ε)`, `w += η Δ`, with averages `E` of `g²`, `D` of `Δ²`.

    Args:
        learning_rate: η, a number or a schedule.
        rho: The decay of both averages.
        eps: ε.
        initial_rms: `D` starts at its square. From zero, the cold start, the first steps are only
            about `sqrt(ε)` long.

    Example:
        >>> import optax_ext as ox
        >>> optimizer = ox.adadelta(initial_rms=0.1)
        >>> state = optimizer.init(0.0)
        >>> for gradient in [2.0, 1.0]:
        ...     update, state = optimizer.update(gradient, state)
        ...     print(f"{update:.3f}")
        -0.316
        -0.203

    References:
        Zeiler, ADADELTA: an adaptive learning rate method, 2012.
    """
    return optax.chain(
        scale_by_adadelta(rho, eps, initial_rms), optax.scale_by_learning_rate(learning_rate)
    )


class LpAdamState(NamedTuple):
    steps: jax.Array
    mean: PyTree
    root: PyTree  # `v^(1/p)`, as `v` itself would overflow or underflow for a large `p`.


@rule
def scale_by_lp_adam(
    p: Scalar, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> optax.GradientTransformation:
    """The direction `m̂ / (u + ε)` of `lp_adam`."""

    def init(params: PyTree) -> LpAdamState:
        mean, root = optax.tree.zeros_like(params), optax.tree.zeros_like(params)
        return LpAdamState(jnp.zeros((), jnp.int32), mean, root)

    def filled(steps: jax.Array | int, like: jax.Array) -> jax.Array:
        """`(1 − b2^(p steps))^(1/p)`."""
        share = -jnp.expm1(p * steps * jnp.log1p(jnp.asarray(b2 - 1, like.dtype)))
        return (share ** (1 / p)).astype(like.dtype)

    def accumulated(g: jax.Array, root: jax.Array) -> jax.Array:
        old, new = b2 * root, filled(1, g) * jnp.abs(g)
        larger, smaller = jnp.maximum(old, new), jnp.minimum(old, new)
        return larger * root_of_one_plus(fast_power(divide(smaller, larger), p), p)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, LpAdamState]:
        count = optax.safe_increment(state.steps)
        mean = optax.tree.update_moment(updates, state.mean, b1, 1)
        root = jax.tree.map(accumulated, updates, state.root)
        direction = jax.tree.map(
            lambda m, u: divide(m, u * (1 / filled(count, u)) + eps),
            optax.tree.bias_correction(mean, b1, count),
            root,
        )
        return direction, LpAdamState(count, mean, root)

    return optax.GradientTransformation(init, update)


@rule
def lp_adam(
    learning_rate: Rate, p: Scalar, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> optax.GradientTransformation:
    """Adam with the `p`-norm of past gradients in place of their root mean square.

    `v = β₂^p v + (1 − β₂^p) |g|^p`, `u = (v / (1 − β₂^(p t)))^(1/p)`, `w −= η m̂ / (u + ε)`.
    `p=2` is Adam with `b2²`, and `p=math.inf` is Adamax as ε goes to zero.

    Example:
        >>> import optax_ext as ox
        >>> optimizer = ox.lp_adam(1.0, p=4)
        >>> state = optimizer.init(0.0)
        >>> for gradient in [2.0, 0.0]:
        ...     update, state = optimizer.update(gradient, state)
        ...     print(f"{update:.3f}")
        -1.000
        -0.564

    References:
        Kingma and Ba, Adam: a method for stochastic optimization, 2015, section 7.1.
    """
    return optax.chain(
        scale_by_lp_adam(p, b1, b2, eps), optax.scale_by_learning_rate(learning_rate)
    )

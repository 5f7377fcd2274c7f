"""Losses of two weights, made for the square from −3 to 3."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from optax_ext.checks import check_choice
from optax_ext.compiling import as_pytree
from optax_ext.objectives.least_squares import LeastSquares

type Landscape = str | Callable[[Array, Array], Array] | LeastSquares


def bowl(x: Array, y: Array) -> Array:
    return x**2 + y**2


def wobbly(x: Array, y: Array) -> Array:
    crease = abs(x) * jnp.sqrt(abs(x) + 0.1)
    hill = 8 * jnp.exp(-2 * bowl(x + 1, y + 2))
    return bowl(x, y) / 3 + crease + 3 * jnp.sin(x + y) + 3 + hill


def basins_and_walls(x: Array, y: Array) -> Array:
    return bowl(x, y) / 2 + jnp.sin(4 * x) ** 2


def ripple(x: Array, y: Array) -> Array:
    return bowl(x, y) / 3 + (jnp.sin(20 * x) ** 2 + jnp.sin(20 * y) ** 2) / 15


def giant_plateau(x: Array, y: Array) -> Array:
    return 4 * (1 - jnp.exp(-bowl(x, y)))


def hills_and_canyon(x: Array, y: Array) -> Array:
    hills = (
        3 * jnp.exp(-bowl(x + 1, y + 2))
        + jnp.exp(-1.5 * (2 * (x + 2) ** 2 + (y - 0.5) ** 2))
        + 3 * jnp.exp(-1.5 * ((x - 1) ** 2 + 2 * (y + 1.5) ** 2))
        + 1.5 * jnp.exp(-((x + 1.5) ** 2) - 3 * (y + 0.5) ** 2)
    )
    return bowl(x, y) / 3 + hills + 4 * (1 - jnp.exp(-((x + y) ** 2)))


def two_minima(x: Array, y: Array) -> Array:
    return 4 - 0.5 * jnp.exp(-bowl(x + 2.5, y + 2.5)) - 3 * jnp.exp(-bowl(x, y))


LANDSCAPES: dict[str, Callable[[Array, Array], Array]] = {
    "bowl": bowl,
    "wobbly": wobbly,
    "basins and walls": basins_and_walls,
    "ripple": ripple,
    "giant plateau": giant_plateau,
    "hills and canyon": hills_and_canyon,
    "two minima": two_minima,
}
"""Seven functions of `x` and `y`, by name."""


def as_loss(landscape: Landscape) -> Callable[[Array], Array]:
    """The landscape as a function of the point `[x, y]`."""
    if isinstance(landscape, LeastSquares):
        return landscape
    if isinstance(landscape, str):
        check_choice("landscape", landscape, LANDSCAPES)
        landscape = LANDSCAPES[landscape]
    try:
        inspect.signature(landscape).bind("x", "y")
    except TypeError as error:
        raise TypeError(
            "`landscape` must be a function of two numbers, such as `lambda x, y: x**2 + y**2`, "
            f"or a name in `lab.LANDSCAPES`, but it is {landscape!r}."
        ) from error
    return Partial(_height, as_pytree(landscape))


def _height(landscape: Partial, point: Array) -> Array:
    try:
        return landscape(*point)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "JAX cannot differentiate this landscape. Write it with `jax.numpy` in place of NumPy "
            "or `math`, and with `jnp.where` in place of `if`."
        ) from error

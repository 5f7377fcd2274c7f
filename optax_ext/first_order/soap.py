"""SOAP: Adam in the eigenbasis of Shampoo's factors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar, checked_count, checked_max_size
from optax_ext.curvature.kronecker import (
    Axes,
    covariances,
    identity_axes,
    matrix_shape,
    principal_axes,
    rotated,
)
from optax_ext.first_order.rule import Rate, for_each_leaf, rule
from optax_ext.vectors import largest

_MAX_SIDE = 2048


class SoapState(NamedTuple):
    steps: jax.Array
    mean: PyTree  # `M`, in the weights' own axes.
    mean_square: PyTree  # `V`, in the rotated axes.
    factors: list[Axes]  # `L` and `R` for each leaf, or None for a side that is not rotated.
    axes: list[Axes]  # Their eigenvectors, `Q_L` and `Q_R`.


@rule
def scale_by_soap(
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    precondition_frequency: int = 10,
    max_size: int | None = None,
) -> optax.GradientTransformation:
    """The direction `N` of `soap`."""
    period = checked_count("precondition_frequency", precondition_frequency)
    max_side = _MAX_SIDE if max_size is None else checked_max_size(max_size)

    def first_axes(leaf: jax.Array) -> Axes:
        return identity_axes(matrix_shape(leaf), max_side if leaf.ndim > 1 else 0, leaf.dtype)

    def init(params: PyTree) -> SoapState:
        axes = for_each_leaf(first_axes, params)
        mean, mean_square, factors = map(optax.tree.zeros_like, (params, params, axes))
        return SoapState(jnp.zeros((), jnp.int32), mean, mean_square, factors, axes)

    def rotated_adam(
        steps: jax.Array, g: jax.Array, m: jax.Array, v: jax.Array, axes: Axes
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        is_rotated = any(side is not None for side in axes)
        if is_rotated:  # Its first gradient only sets the axes.
            g, steps = jnp.where(steps > 1, g, 0), jnp.maximum(steps - 1, 1)
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * _rotated_leaf(axes, g) ** 2
        m_hat = optax.tree.bias_correction(_rotated_leaf(axes, m), b1, steps)
        root = jnp.sqrt(optax.tree.bias_correction(v, b2, steps)) + eps
        if is_rotated:  # The rotation's rounding may leave a mean where it has left no square.
            root = jnp.maximum(
                root, 2 * jnp.finfo(root.dtype).eps * largest(m_hat).astype(root.dtype)
            )
        direction = m_hat / jnp.where(root == 0, 1, root)
        direction = _rotated_leaf(jax.tree.map(jnp.transpose, axes), direction)
        if is_rotated:  # Nor may it move a row or a column that has had no gradient.
            is_live = (m != 0).reshape(matrix_shape(m))
            is_live = is_live.any(axis=0) & is_live.any(axis=1, keepdims=True)
            direction = jnp.where(is_live.reshape(m.shape), direction, 0)
        return direction, m, v

    @jax.default_matmul_precision("highest")
    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, SoapState]:
        steps = optax.safe_increment(state.steps)
        structure: Any = jax.tree.structure(updates)
        gradients, *moments = map(jax.tree.leaves, (updates, state.mean, state.mean_square))
        leaves = zip(gradients, *moments, state.axes, strict=True)
        results = [rotated_adam(steps, *leaf) for leaf in leaves]
        direction, mean, mean_square = (
            structure.unflatten(r[i] for r in results) for i in range(3)
        )

        products = list(map(_products, gradients, state.axes))
        factors = optax.tree.update_moment(products, state.factors, b2, 1)
        axes = jax.lax.switch(
            jnp.select([steps == 1, steps % period == 0], [0, 1], 2),
            [
                lambda: jax.tree.map(_eigenvectors, factors),
                lambda: jax.tree.map(_power_iteration, factors, state.axes),
                lambda: state.axes,
            ],
        )
        return direction, SoapState(steps, mean, mean_square, factors, axes)

    return optax.GradientTransformation(init, update)


def _rotated_leaf(axes: Axes, leaf: jax.Array) -> jax.Array:
    return rotated(axes, leaf.reshape(matrix_shape(leaf))).reshape(leaf.shape)


def _products(g: jax.Array, axes: Axes) -> Axes:
    """`G Gᵀ` and `Gᵀ G`, for the sides that have axes."""
    return covariances(g.reshape(1, *matrix_shape(g)), [side is not None for side in axes])


def _eigenvectors(factor: jax.Array) -> jax.Array:
    # The largest first, which is the order that the power iteration keeps.
    return principal_axes(factor)[:, ::-1]


def _power_iteration(factor: jax.Array, axes: jax.Array) -> jax.Array:
    return jnp.linalg.qr(factor @ axes)[0]


@rule
def soap(
    learning_rate: Rate,
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    precondition_frequency: int = 10,
    max_size: int | None = None,
) -> optax.GradientTransformation:
    """Adam, with each matrix of weights rotated to the principal axes of its gradients `G`.

    `M = β₁ M + (1 − β₁) G`, `V = β₂ V + (1 − β₂) (Q_Lᵀ G Q_R)²`,
    `N = Q_L (Q_Lᵀ M̂ Q_R / (sqrt(V̂) + ε)) Q_Rᵀ`, `w −= η (N + λ w)`. `Q_L` and `Q_R` follow the
    eigenvectors of the moving averages, of decay β₂, of `G Gᵀ` and `Gᵀ G`.

    The paper leaves the start open. Here a matrix's first gradient only sets its axes, as in its
    own axes it is diagonal, and Adam would blow up the rounding elsewhere. Vectors and scalars get
    plain Adam. A leaf of higher rank is a matrix with its last axis for the columns.

    Args:
        learning_rate: η, a number or a schedule.
        b1: β₁.
        b2: β₂.
        eps: ε.
        weight_decay: λ, as in AdamW. Unless it is zero, `update` needs `params`.
        precondition_frequency: Every so many steps, the axes take one step of the power iteration.
        max_size: A longer side of a matrix is not rotated; 2,048 by default.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> optimizer, gradient = ox.soap(0.1), jnp.array([[3.0, 4.0]])
        >>> state = optimizer.init(gradient)
        >>> _, state = optimizer.update(gradient, state)
        >>> update, state = optimizer.update(gradient + jnp.array([[0.4, -0.3]]), state)
        >>> print(f"{update[0, 0]:.2f} {update[0, 1]:.2f}")  # 0.1 along (3, 4), and 0.1 across.
        -0.14 -0.02

    References:
        Vyas et al., SOAP: improving and stabilizing Shampoo using Adam, 2024, algorithms 3 and 4.
    """
    has_no_decay = isinstance(weight_decay, int | float) and weight_decay == 0
    return optax.chain(
        scale_by_soap(b1, b2, eps, precondition_frequency, max_size),
        optax.identity() if has_no_decay else optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )

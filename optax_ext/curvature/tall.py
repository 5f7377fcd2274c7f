"""`JᵀJ`, added up over chunks of examples, for problems with more residuals than weights.

XLA has no symmetric product, so `Jᵀ` is cut into panels and each pair of them is multiplied once.
A large dense layer is a panel of its own, with a second symmetry: for rows `a ⊗ d`, entry
`(ij, kl)` is `Σ a_i a_k · d_j d_l`, so only a quarter of its entries are distinct.
"""

import itertools
import math
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext.checks import PyTree
from optax_ext.curvature.jacobian import Mode, columns, filled_blocks, sum_over_rows
from optax_ext.curvature.outer_products import Outer
from optax_ext.kernels import stored
from optax_ext.objectives.examples import Term
from optax_ext.sizes import sizes
from optax_ext.vectors import join, working_dtype

_PANELS = 6  # More of them lose more in speed than they save in work.


class _Layer(NamedTuple):
    """The panel of a dense layer that is used once, as factors of shapes (m, rows), (n, rows)."""

    left: jax.Array
    right: jax.Array


class _Quarter(NamedTuple):
    """The distinct entries of a `_Layer`'s product with itself."""

    entries: jax.Array


type _Panel = jax.Array | _Layer

# For each panel, its product with itself and its products with the later panels.
type _Products = list[tuple[jax.Array | _Quarter, list[jax.Array]]]


def column_order(params: PyTree) -> np.ndarray:
    """For each column of `normal_matrix`, the place of its weight in the flat vector."""
    ends = np.cumsum([leaf.size for leaf in jax.tree.leaves(params)])
    places = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
    return np.concatenate([places[leaf] for leaf in _largest_first(params)])


def normal_matrix(term: Term, mode: Mode, params: PyTree) -> jax.Array:
    """The term's `JᵀJ`, in `column_order`. Only its upper triangle may be read."""

    def products(blocks: list[jax.Array | Outer]) -> _Products:
        return _products(_panels(blocks, params))

    return _assemble(sum_over_rows(products, term, mode, params, _chunk_length(term, params)))


class Rows(NamedTuple):
    """A term's `Jᵀ` in memory, in `column_order`, for many products with it.

    Where the residuals hold derivatives of a network, to read it is several times as quick as to
    propagate back.
    """

    panels: list[_Panel]  # With a leading axis of chunks. Zeros fill the last chunk.

    @staticmethod
    def of(term: Term, mode: Mode, params: PyTree) -> "Rows":
        chunks = math.ceil(term.count / _chunk_length(term, params))
        places = np.arange(chunks * math.ceil(term.count / chunks)).reshape(chunks, -1)
        scale = term.scale(term.width(params), working_dtype(params))
        examples = jax.tree.map(lambda leaf: leaf[places % term.count], term.examples)
        return Rows(
            jax.lax.map(
                lambda chunk: _panels(filled_blocks(term, mode, params, *chunk), params),
                (examples, scale * (places < term.count)),
            )
        )

    def normal_matrix(self) -> jax.Array:
        def added(total: _Products, panels: list[_Panel]) -> tuple[_Products, None]:
            return optax.tree.add(total, _products(panels)), None

        types = jax.eval_shape(_products, jax.tree.map(itemgetter(0), self.panels))
        return _assemble(jax.lax.scan(added, optax.tree.zeros_like(types), self.panels)[0])

    def pull(self, vector: jax.Array) -> jax.Array:
        chunks, _, rows = jax.tree.leaves(self.panels)[0].shape
        vectors = jnp.pad(vector, (0, chunks * rows - len(vector))).reshape(chunks, rows)

        def product(panel: _Panel, vector: jax.Array) -> jax.Array:
            if isinstance(panel, _Layer):
                return jnp.ravel((panel.left * vector) @ panel.right.T)
            return panel @ vector

        return jnp.hstack([jax.vmap(product)(panel, vectors) for panel in self.panels]).sum(axis=0)


def _chunk_length(term: Term, params: PyTree) -> int:
    rows = max(sizes().chunk_rows, sizes().chunk_entries // optax.tree.size(params))
    return math.ceil(rows / term.width(params))


def _largest_first(params: PyTree) -> np.ndarray:
    # The small leaves end up side by side, and make one panel in place of many thin ones.
    return np.argsort([-leaf.size for leaf in jax.tree.leaves(params)], kind="stable")


def _panels(blocks: list[jax.Array | Outer], params: PyTree) -> list[_Panel]:
    leaves = [_transposed(blocks[leaf]) for leaf in _largest_first(params)]
    return _cut(leaves, max(sizes().panel_width, optax.tree.size(params) // _PANELS))


def _products(panels: list[_Panel]) -> _Products:
    """The parts of `JᵀJ`, in a form that can be added up over chunks."""
    matrices = [_matrix(panel) for panel in panels]
    return [
        (_own_product(panel), [matrices[index] @ later.T for later in matrices[index + 1 :]])
        for index, panel in enumerate(panels)
    ]


def _assemble(products: _Products) -> jax.Array:
    """`JᵀJ`. Only its upper triangle may be read."""
    strips = [jnp.concatenate([_whole(own), *later], axis=1) for own, later in products]
    size = strips[0].shape[1]
    return jnp.concatenate([jnp.pad(s, ((0, 0), (size - s.shape[1], 0))) for s in strips])


def _transposed(block: jax.Array | Outer) -> _Panel:
    if isinstance(block, Outer) and block.left.shape[1] == 1:
        # XLA would recompute the factors for each entry that reads them, a third of a step's time.
        return stored(_Layer(block.left[:, 0].T, block.right[:, 0].T))
    return columns(block).T


def _cut(leaves: list[_Panel], width: int) -> list[_Panel]:
    def stands_alone(leaf: _Panel) -> bool:
        return isinstance(leaf, _Layer) and len(leaf.left) * len(leaf.right) >= width

    panels: list[_Panel] = []
    for is_alone, run in itertools.groupby(leaves, stands_alone):
        if is_alone:
            panels.extend(run)
        else:
            joined = join([_matrix(leaf) for leaf in run])
            panels.extend(jnp.array_split(joined, max(1, len(joined) // width)))
    return panels


def _matrix(panel: _Panel) -> jax.Array:
    if isinstance(panel, _Layer):
        return jax.lax.collapse(panel.left[:, None] * panel.right[None], 0, 2)
    return panel


def _own_product(panel: _Panel) -> jax.Array | _Quarter:
    def distinct_pairs(factor: jax.Array) -> jax.Array:
        first, second = np.triu_indices(len(factor))
        return factor[first] * factor[second]

    if isinstance(panel, _Layer):
        return _Quarter(distinct_pairs(panel.left) @ distinct_pairs(panel.right).T)
    return panel @ panel.T


def _whole(product: jax.Array | _Quarter) -> jax.Array:
    if not isinstance(product, _Quarter):
        return product
    left, right = map(_pair_places, product.entries.shape)
    size = len(left) * len(right)
    return product.entries[left][:, :, right].transpose(0, 2, 1, 3).reshape(size, size)


def _pair_places(pairs: int) -> np.ndarray:
    """Entry `(i, k)` is the place of that pair among all distinct ones."""
    size = math.isqrt(2 * pairs)
    places = np.zeros((size, size), np.int32)
    places[np.triu_indices(size)] = np.arange(pairs)
    return np.maximum(places, places.T)

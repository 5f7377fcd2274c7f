"""Data as users have them, turned into arrays that JAX reads rightly, or refused by name."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_X64 = 'call `jax.config.update("jax_enable_x64", True)` first, and use float64 weights'
_SINGLE = np.finfo(np.float32)

_FEWEST_ROWS = 4  # Fewer may lie close together by chance.
# A column's range, as a share of its size. Over a wider one float32 has 10,000 numbers or more,
# and a narrower one is a constant with float64's own rounding.
_NARROW_RANGE, _CONSTANT_RANGE = 1e-3, 1e-12
_MOST_ROUNDING = 0.05  # As a share of a column's standard deviation.
_MOST_MERGED = 4  # The points of an axis, such as time, that may become one.
_ROWS_AT_ONCE = 256


def checked_data(tree: Any, name: str, narrowing: bool = True) -> Any:
    """`tree` with arrays of numbers for leaves, all of which survive JAX's narrowing to 32 bits.

    `name` stands for it in errors. JAX's own arrays pass unread, and nothing is compiled. Without
    `narrowing`, that check is left to a caller that knows which leaves are used.
    """

    def checked(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | jax.Ref):
            return leaf
        label = f"`{name}{jax.tree_util.keystr(path)}`"
        array = _as_array(leaf, label)
        if narrowing:
            check_narrowing(array, label)
        # Python's numbers stay weakly typed.
        return leaf if isinstance(leaf, int | float | complex) else array

    _check_order(tree, name, "index")
    return jax.tree.map_with_path(checked, tree)


def check_column_order(**trees: Any) -> None:
    """For data that the same function will read."""
    _check_order(trees, "", "columns")


def _check_order(tree: Any, name: str, axis: str) -> None:
    """pandas pairs rows and columns by their labels, but JAX by their places."""
    if (pandas := sys.modules.get("pandas")) is None:
        return
    kinds = (pandas.DataFrame, pandas.Series) if axis == "index" else pandas.DataFrame
    orders: dict[str, Any] = {}  # Each only once: the columns of `dict(frame)` share theirs.
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, kinds):
            continue
        label, order = name + jax.tree_util.keystr(path), getattr(leaf, axis)
        if any(map(order.equals, orders.values())):
            continue
        for first_label, first in orders.items():
            if len(first) == len(order) and set(first) == set(order):
                raise ValueError(
                    f"`{first_label}` and `{label}` have the same {axis} in another order, and JAX "
                    "goes by the order. Align them with `reindex`, or pass `.to_numpy()`."
                )
        orders[label] = order


def without_tables(tree: Any, name: str) -> Any:
    """`tree` with NumPy's arrays in place of those of other libraries, such as pandas."""

    def converted(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | jax.Ref | np.generic) or not hasattr(leaf, "__array__"):
            return leaf
        return _as_array(leaf, f"`{name}{jax.tree_util.keystr(path)}`")

    return jax.tree.map_with_path(converted, tree)


def _as_array(leaf: Any, label: str) -> np.ndarray:
    if np.ma.is_masked(leaf):
        raise ValueError(f"{label} has masked entries, which JAX cannot skip. Drop or fill them.")
    array = np.asarray(leaf)
    if array.dtype == object:  # As from a table whose columns differ in type.
        array = _of_one_type(array)
    if array.dtype.kind in "mM":
        raise TypeError(
            f"{label} holds {array.dtype} times, not numbers. Count them in a unit from a start, "
            'as in `(t - t.min()) / np.timedelta64(1, "s")`.'
        )
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype not in (bool, jax.dtypes.float0):
        entries = array.ravel().tolist() if array.dtype == object else np.ravel(leaf)
        odd = [x for x in entries if not isinstance(x, int | float | np.number)] or entries
        raise TypeError(
            f"{label} must be an array of numbers, but it holds {odd[0]!r:.60}. Encode text and "
            "dates as numbers, drop or fill missing values, and give all rows the same length."
        )
    dtype = np.dtype(float) if array.dtype == np.longdouble else array.dtype
    return array.astype(dtype if dtype.isnative else dtype.newbyteorder(), copy=False)


def _of_one_type(objects: np.ndarray) -> np.ndarray:
    try:
        array = np.array(objects.tolist())
    except ValueError:  # Rows of different lengths.
        return objects
    return objects if array.dtype.kind in "SU" else array


def check_narrowing(array: np.ndarray, label: str) -> None:
    """Refuses 64-bit numbers that the type in which JAX will hold them would destroy."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow == array.dtype or array.size == 0:
        return
    if narrow.kind == "f":
        check_fits_float32(array, label)
    elif narrow.kind in "iu":
        for extreme in (array.min(), array.max()):
            if not np.iinfo(narrow).min <= extreme <= np.iinfo(narrow).max:
                raise ValueError(
                    f"{label} holds {extreme:,}, which JAX would wrap around in {narrow}. Subtract "
                    f"an offset or convert it to floats in NumPy, or {_X64}."
                )


def check_fits_float32(array: np.ndarray, label: str) -> None:
    """Reads each number twice, and again only in a column whose range is suspect."""
    table = array.reshape(len(array) if array.ndim else 1, -1)
    low, high = (_of_each_column(extreme, table) for extreme in (np.fmin, np.fmax))
    sizes = np.maximum(-low, high)
    if np.any(sizes > _SINGLE.max):
        largest = np.abs(table).max(where=np.isfinite(table), initial=0)
        if largest > _SINGLE.max:
            raise ValueError(
                f"{label} holds a number of size {largest:.3g}, which is infinite in float32. "
                f"Change its unit in NumPy, or {_X64}."
            )
    if len(table) < _FEWEST_ROWS:
        return

    def name(index: np.intp) -> str:
        return label if len(sizes) == 1 else f"Column {index} of {label}"

    for index in np.flatnonzero((sizes > 0) & (sizes < _SINGLE.tiny)):
        # The far tail of a bell curve is meant to vanish, and it spans many powers of ten.
        if np.median(np.abs(table[:, index])) > 1e-4 * sizes[index]:
            raise ValueError(
                f"{name(index)} holds only numbers up to {sizes[index]:.3g}, which are zero in "
                f"float32. Change its unit in NumPy, or {_X64}."
            )

    with np.errstate(invalid="ignore"):
        ranges = (high - low) / sizes
    is_narrow = (ranges > _CONSTANT_RANGE) & (ranges < _NARROW_RANGE) & (sizes > _SINGLE.tiny)
    lost = [index for index in np.flatnonzero(is_narrow) if _is_lost(table[:, index])]
    kept = np.delete(np.where(ranges > _CONSTANT_RANGE, sizes, 0), lost)
    for index in lost:
        # Columns of like size are one quantity, such as curves that settle on the same level.
        if not np.any((kept > sizes[index] / 2) & (kept < 2 * sizes[index])):
            raise ValueError(
                f"{name(index)} runs from {low[index]:.15g} to {high[index]:.15g}, where float32 "
                f"has steps of {np.spacing(np.float32(sizes[index])):.3g} and cannot tell its "
                f"values apart. Subtract an offset in NumPy, before JAX sees it, or {_X64}. If "
                "the differences do not matter, pass `.astype(np.float32)`."
            )


def _of_each_column(extreme: np.ufunc, table: np.ndarray) -> np.ndarray:
    """NumPy reduces a few long rows ten times faster than many short ones."""
    if table.flags.c_contiguous and len(table) > _ROWS_AT_ONCE:
        rest = len(table) % _ROWS_AT_ONCE
        blocks = table[rest:].reshape(-1, _ROWS_AT_ONCE, table.shape[1])
        table = np.concatenate([table[:rest], extreme.reduce(blocks)])
    return extreme.reduce(table).astype(float)


def _is_lost(column: np.ndarray) -> bool:
    column = column[np.isfinite(column)].astype(float)
    rounded = column.astype(np.float32)
    if np.std(rounded - column) > _MOST_ROUNDING * np.std(column):
        return True
    # Many noisy values merge without harm, but the points of an axis are meant to be distinct.
    steps = np.diff(column)
    is_axis = np.all(steps >= 0) or np.all(steps <= 0) or np.all(column == np.round(column))
    return bool(is_axis) and len(np.unique(column)) > _MOST_MERGED * len(np.unique(rounded))

"""What every format gives: leaves by their keys, and arrays that are read in pieces."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from graftax._core.errors import SurgeryError
from graftax._core.numerics import byte_size
from graftax._core.state.components import Keys
from graftax._core.state.raw import nested
from graftax._core.state.slots import Shape
from graftax._core.types import PyTree

# The most bytes of an unchanged array that are read at once.
PIECE = 8 * 2**20
Index: TypeAlias = tuple[slice, ...]
Piece: TypeAlias = tuple[Index, np.ndarray[Any, Any]]


@contextlib.contextmanager
def reading(what: object, *errors: type[Exception]) -> Iterator[None]:
    """Turn what a library raises on a damaged file into one sentence."""
    errors += OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError
    try:
        yield
    except SurgeryError:
        raise
    except errors as error:
        raise SurgeryError(
            f"Cannot read {what}, which may be damaged or cut short: {reason(error)}"
        ) from error


def reason(error: BaseException) -> str:
    """An error's message, without the source lines and specs that TensorStore appends."""
    if isinstance(error, KeyError):
        return f"it lacks {error}."
    return str(error).partition(" [source locations=")[0].partition(" [tensorstore_spec=")[0]


@functools.lru_cache(maxsize=1024)
def block_of(chunk: Shape, itemsize: int, limit: int) -> Shape:
    """The shape of the runs, each of at most `limit` bytes, that a chunk is cut into."""
    for axis, size in enumerate(chunk):
        most = limit // (math.prod(chunk[axis + 1 :]) * itemsize)
        if most >= size:
            break
        if most:
            # With a divisor, no block lies across two chunks.
            divisors = (n for n in range(most, most // 4, -1) if size % n == 0)
            rows = next(divisors, math.ceil(size / math.ceil(size / most)))
            return (*[1] * axis, rows, *chunk[axis + 1 :])
    return chunk


def tiles(shape: Shape, step: Shape) -> Iterator[Index]:
    """The blocks of a grid, in C order."""
    for corner in itertools.product(*map(range, [0] * len(shape), shape, step)):
        yield tuple(slice(i, min(i + n, m)) for i, n, m in zip(corner, step, shape, strict=True))


class Array:
    """An array in a file.

    Attributes:
        shape: Its shape.
        dtype: Its dtype. A PRNG key is its integers.
        chunk: The shape of the parts that it is stored in.
        seek_cost: The bytes that are decoded to read any one entry.
    """

    seek_cost = 0

    def __init__(self, shape: Iterable[int], dtype: Any, chunk: Iterable[int] | None = None):
        self.shape: Shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.chunk: Shape = tuple(max(n, 1) for n in (self.shape if chunk is None else chunk))

    @property
    def size(self) -> int:
        """Its bytes in memory."""
        return byte_size(self.shape, self.dtype)

    @property
    def block(self) -> Shape:
        """The shape of its pieces."""
        return block_of(self.chunk, self.dtype.itemsize, PIECE)

    def abstract(self) -> jax.ShapeDtypeStruct:
        """Its shape and dtype."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def part(self, index: Index) -> np.ndarray[Any, Any]:
        """Some of its values."""
        raise NotImplementedError

    def pieces(self) -> Iterator[Piece]:
        """All of its values, a piece at a time."""
        step = self.shape if 0 < self.size <= PIECE else self.block
        return ((index, self.part(index)) for index in tiles(self.shape, step))

    def read(self) -> np.ndarray[Any, Any]:
        """All of its values, at an address from which JAX takes them without a copy."""
        buffer = np.empty(self.size + 64, np.uint8)
        whole = buffer[-buffer.ctypes.data % 64 :][: self.size].view(self.dtype).reshape(self.shape)
        for index, piece in self.pieces():
            whole[index] = piece
        return np.asarray(whole)


class Loaded(Array):
    """An array in memory. `impl` names the generator if it holds the integers of PRNG keys."""

    def __init__(self, value: Any, chunk: Shape | None = None, impl: str | None = None) -> None:
        self.value, self.impl = np.asarray(value), impl
        super().__init__(self.value.shape, self.value.dtype, chunk)

    def part(self, index: Index) -> np.ndarray[Any, Any]:
        """Some of its values."""
        return np.asarray(self.value[index])


class Planned(Array):
    """An array that is yet to be computed. It is stored as `like` is, where that is possible."""

    def __init__(self, shape: Shape, dtype: Any, like: Array | None) -> None:
        super().__init__(shape, dtype)
        self.like = like


class Tree(NamedTuple):
    """A tree without its classes.

    Attributes:
        leaves: By their keys: arrays, text, and the None or empty container of a part without any.
        lists: The keys of the containers that are sequences.
    """

    leaves: dict[Keys, Any]
    lists: frozenset[Keys] = frozenset()

    @classmethod
    def of(cls, tree: PyTree) -> "Tree":
        """Forget a tree's classes, as Orbax does."""
        leaves, lists = {}, set()
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_empty):
            keys = tuple(jax.tree_util.keystr((step,), simple=True) for step in path)
            if keys in leaves:
                raise SurgeryError(f"Two entries share the path {'/'.join(keys)!r}. Rename one.")
            leaves[keys] = None if hasattr(leaf, "_fields") else leaf
            lists |= {keys[:i] for i, step in enumerate(path) if hasattr(step, "idx")}
        return cls(leaves, frozenset(lists))

    def arrays(self) -> dict[Keys, Array]:
        """The leaves that are arrays."""
        return {keys: leaf for keys, leaf in self.leaves.items() if isinstance(leaf, Array)}

    def below(self, root: Keys) -> "Tree":
        """A subtree."""
        n = len(root)
        leaves = {keys[n:]: leaf for keys, leaf in self.leaves.items() if keys[:n] == root}
        return Tree(leaves, frozenset(keys[n:] for keys in self.lists if keys[:n] == root))

    def with_trees(self, trees: Mapping[Keys, "Tree"]) -> "Tree":
        """With other subtrees at some keys."""
        depths = set(map(len, trees))

        def stays(keys: Keys) -> bool:
            return not any(keys[:n] in trees for n in depths)

        leaves = {keys: leaf for keys, leaf in self.leaves.items() if stays(keys)}
        lists = set(filter(stays, self.lists))
        for root, tree in trees.items():
            leaves |= {root + keys: leaf for keys, leaf in tree.leaves.items()}
            lists |= {root + keys for keys in tree.lists}
        return Tree(leaves, frozenset(lists))

    def mapped(self, function: Callable[[Any], Any]) -> "Tree":
        """With a function applied to each leaf that is not empty."""
        leaves = {k: x if _is_empty(x) else function(x) for k, x in self.leaves.items()}
        return Tree(leaves, self.lists)

    def nested(self) -> PyTree:
        """As dicts and lists."""

        def build(node: Any, keys: Keys) -> Any:
            if keys in self.leaves:
                return node
            made = {key: build(child, (*keys, key)) for key, child in node.items()}
            if keys in self.lists and made.keys() == set(map(str, range(len(made)))):
                return [made[str(i)] for i in range(len(made))]
            return made

        return build(nested(list(self.leaves), list(self.leaves.values())), ())


def _is_empty(node: Any) -> bool:
    return node is None or (isinstance(node, Mapping | list | tuple) and not len(node))


# Takes the keys and values of one array of a target.
Put: TypeAlias = Callable[[Keys, Array], None]
# Takes a number of bytes that are done.
Progress: TypeAlias = Callable[[int], object]


@dataclasses.dataclass(eq=False)
class Contents:
    """A checkpoint.

    Attributes:
        format: The format's name.
        path: As it was given.
        tree: Its arrays.
        files: Its other files, by their keys from the folder that holds the arrays.
        metadata: What the user saved beside the arrays.
        step: The step that its folder is named for.
        notes: What there is to know about it.
    """

    format: str
    path: Any
    tree: Tree
    files: dict[Keys, Any] = dataclasses.field(default_factory=dict)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    step: int | None = None
    notes: tuple[str, ...] = ()

    def target(self, path: Any, tree: Tree) -> Any:
        """`path` in the format's own type. It refuses a tree that it could not write there."""
        raise SurgeryError(
            f"{str(self.path)!r} is in {self.format}'s format, which can only be inspected and "
            "compared. Load it, and use gx.graft or gx.interop.from_torch."
        )

    def writer(
        self, path: Any, tree: Tree, progress: Progress
    ) -> contextlib.AbstractContextManager[Put]:
        """Write a checkpoint like this one, once `Put` has had each array of `tree`."""
        raise NotImplementedError


def files_in(folder: Any, skip: Callable[[Keys], bool], above: Keys = ()) -> dict[Keys, Any]:
    """The files below a folder."""
    found: dict[Keys, Any] = {}
    for path in sorted(folder.iterdir()):
        if not skip(keys := (*above, path.name)):
            found |= files_in(path, skip, keys) if path.is_dir() else {keys: path}
    return found


def copy_files(files: Mapping[Keys, Any], folder: Any) -> None:
    """Copy some files into a folder."""
    for keys, path in files.items():
        folder.joinpath(*keys).parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as source, folder.joinpath(*keys).open("wb") as target:
            while data := source.read(PIECE):
                target.write(data)

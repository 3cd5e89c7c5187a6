"""Orbax's checkpoints: one tree, a folder of items, or a manager's folder of steps.

Orbax reads and writes whole arrays only, so TensorStore moves the values, and the JSON files that
describe them are carried over entry by entry.
"""

import base64
import contextlib
import json
import math
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from graftax._core.errors import SurgeryError
from graftax._core.state.components import Keys
from graftax._core.state.slots import Shape
from graftax.checkpoint.formats import zarr
from graftax.checkpoint.formats.contents import (
    Array,
    Contents,
    Loaded,
    Planned,
    Progress,
    Put,
    Tree,
    copy_files,
    files_in,
    reading,
)
from graftax.checkpoint.formats.flax import unpacked
from graftax.checkpoint.formats.paths import UNFINISHED, is_remote, no_checkpoint, unfinished

_EMPTY: dict[str, Any] = {"None": None, "NamedTuple": None, "Dict": {}, "List": [], "Tuple": ()}
_OWN_FILES = {
    *("_METADATA", "_sharding", "_strings.json", "array_metadatas"),
    *("checkpoint", "d", "manifest.ocdbt"),
}
_STEP, _COMMITTED = "_CHECKPOINT_METADATA", "commit_success.txt"
_SEQUENCE, _MAPPING = 1, 2


def _json(path: Any) -> Any:
    with reading(repr(str(path))):
        return json.loads(path.read_bytes()) if path.exists() else {}


def _tag(name: str) -> str:
    return base64.urlsafe_b64encode(name.encode()).decode()


def _is_item(folder: Any) -> bool:
    # TensorFlow's `checkpoint` is text, and Orbax's a map of msgpack.
    if (folder / "checkpoint").is_file():
        with (folder / "checkpoint").open("rb") as file:
            if file.read(1) >= b"\x80":
                return True
    return bool((folder / "_METADATA").exists())


class _Item:
    """One tree, in a folder of its own."""

    def __init__(self, folder: Any) -> None:
        self.metadata, self.shardings = _json(folder / "_METADATA"), _json(folder / "_sharding")
        self.ocdbt = (folder / "manifest.ocdbt").exists()
        self.zarr3 = bool(self.metadata.get("use_zarr3"))
        self.extras = {
            entry["array_metadata"]["param_name"]: entry["array_metadata"]
            for path in (folder / "array_metadatas").glob("process_*")
            for entry in _json(path)["array_metadatas"]
        }
        # Early versions kept the structure, and small arrays too, in one file of msgpack.
        old = folder / "checkpoint"
        early = Tree.of(unpacked(old)) if old.is_file() else Tree({})
        self.entries: dict[Keys, Any] = {}
        leaves, lists, strings = (
            dict(early.leaves),
            set(early.lists),
            _json(folder / "_strings.json"),
        )
        stored = {
            k for k, x in leaves.items() if isinstance(x, str) and x.startswith("PLACEHOLDER")
        }
        for entry in self.metadata["tree_metadata"].values() if self.metadata or not leaves else ():
            keys = tuple(str(step["key"]) for step in entry["key_metadata"])
            kinds = enumerate(step["key_type"] for step in entry["key_metadata"])
            lists |= {keys[:i] for i, kind in kinds if kind == _SEQUENCE}
            value = self.entries[keys] = entry["value_metadata"]
            if value["value_type"] in _EMPTY:
                leaves[keys] = _EMPTY[value["value_type"]]
            elif not value["skip_deserialize"] or keys not in leaves:
                stored.add(keys)
        for keys in [keys for keys in stored if ".".join(keys) in strings]:
            stored.remove(keys)
            leaves[keys] = strings[".".join(keys)]
        names = [".".join(keys) for keys in sorted(stored)]
        whole = bool(self.metadata.get("store_array_data_equal_to_fill_value"))
        store = zarr.store_at(folder, ocdbt=self.ocdbt)
        arrays = zarr.arrays_in(store, names, folder, zarr3=self.zarr3, whole=whole)
        leaves |= dict(zip(sorted(stored), arrays, strict=True))
        # Saving in parts leaves the mark of an empty container that was filled later.
        above = {keys[:i] for keys in leaves for i in range(len(keys))}
        self.tree = Tree({k: leaves[k] for k in sorted(leaves.keys() - above)}, frozenset(lists))
        self._own = _OWN_FILES | {name.partition("/")[0] for name in names if not self.ocdbt}

    def owns(self, name: str) -> bool:
        """Whether a file of its folder is written anew with the arrays."""
        return name in self._own or name.startswith("ocdbt.process_")


class Orbax(Contents):
    """A checkpoint of Orbax's. Where it has several trees, paths start with the item's name."""

    def __init__(self, path: Any) -> None:
        super().__init__("Orbax", epath.Path(path), Tree({}))
        folder = self._folder = self._latest(self.path)
        about = _json(folder / _STEP)
        begun = "init_timestamp_nsecs" in about and not about.get("commit_timestamp_nsecs")
        if (begun or is_remote(folder)) and not (folder / _COMMITTED).exists():
            raise unfinished(folder)
        self._items = dict(self._find(folder, ()))
        handlers = about.get("item_handlers")
        for name in handlers if isinstance(handlers, dict) else ():
            if not (folder / name).exists():
                raise SurgeryError(f"{str(folder)!r} is not whole: it lacks its item {name!r}.")
        if not self._items:
            raise no_checkpoint(path)
        # A single tree needs no name.
        self._roots = {place: place if len(self._items) > 1 else () for place in self._items}
        self.tree = self.tree.with_trees({self._roots[p]: x.tree for p, x in self._items.items()})
        self._homes = {
            array: (item, keys)
            for item in self._items.values()
            for keys, array in item.tree.arrays().items()
        }
        found = files_in(
            folder, lambda keys: keys[:-1] in self._items and self._items[keys[:-1]].owns(keys[-1])
        )
        marks = (_STEP, _COMMITTED, "orbax.checkpoint")
        self._marks = {keys: file for keys, file in found.items() if keys[-1] in marks}
        self.files = {keys: file for keys, file in found.items() if keys[-1] not in marks}
        for own in about, *(item.metadata for item in self._items.values()):
            custom = own.get("custom_metadata") or {}
            self.metadata |= custom if isinstance(custom, dict) else {"": custom}
        if (number := folder.name.rpartition("_")[2]).isdecimal():
            self.step = int(number)

    def _latest(self, path: Any) -> Any:
        """The folder that holds the items."""
        if not path.is_dir():
            raise no_checkpoint(path)
        if _is_item(path) or (path / _STEP).exists():
            return path
        # Only here, as importing it takes longer than reading the metadata.
        import orbax.checkpoint as ocp

        begun = sorted(x.name for x in path.iterdir() if UNFINISHED in x.name)
        steps = [
            step
            for step in ocp.utils.checkpoint_steps_paths(path)
            if _is_item(step) or (step / _STEP).exists() or any(map(_is_item, step.iterdir()))
        ]
        if not steps:
            if begun:
                raise unfinished(path / begun[0])
            return path
        latest = max(steps, key=lambda step: int(step.name.rpartition("_")[2]))
        self.notes = (f"{latest.name!r} is the latest finished step in the folder.",)
        return latest

    def _find(self, folder: Any, place: Keys) -> Iterator[tuple[Keys, _Item]]:
        if UNFINISHED in folder.name:
            raise unfinished(folder)
        if _is_item(folder):
            yield place, _Item(folder)
        elif (folder / "manifest.ocdbt").exists() or (folder / "ocdbt.process_0").exists():
            raise SurgeryError(f"{str(folder)!r} is not whole: it has arrays, but no _METADATA.")
        # An item may hold items, but a folder of whole checkpoints is none itself.
        elif not place or (len(place) == 1 and (self._folder / _STEP).exists()):
            for inner in sorted(x for x in folder.iterdir() if x.is_dir()):
                if (self._folder / _STEP).exists() or not (inner / _STEP).exists():
                    yield from self._find(inner, (*place, inner.name))

    def target(self, path: Any, tree: Tree) -> Any:
        """`path` in Orbax's type."""
        names: set[str] = set()
        for keys in tree.leaves:
            if not any(keys[: len(root)] == root for root in self._roots.values()):
                raise SurgeryError(
                    f"{'/'.join(keys)!r} is in none of the checkpoint's items. Give the item of "
                    f"the weights, as in params={next(iter(self._items))[0]!r}."
                )
            if (name := ".".join(keys)) in names or ".." in name.split("/"):
                raise SurgeryError(f"Orbax cannot store one more array as {name!r}. Rename it.")
            names.add(name)
        return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))

    @contextlib.contextmanager
    def writer(self, path: Any, tree: Tree, progress: Progress) -> Iterator[Put]:
        """Write a checkpoint with the same items, step and other files."""
        folder = path if self._folder == self.path else path / self._folder.name
        targets = {
            root: _Target(
                self._items[place], folder.joinpath(*place), tree.below(root), self._homes, progress
            )
            for place, root in self._roots.items()
        }

        def put(keys: Keys, array: Array) -> None:
            root = next(root for root in targets if keys[: len(root)] == root)
            targets[root].put(keys[len(root) :], array)

        with contextlib.ExitStack() as stack:
            for target in targets.values():
                stack.callback(target.arrays.stop)
            yield put
            for target in targets.values():
                target.finish()
        if folder != path:
            copy_files(files_in(self.path, lambda keys: keys[0] != "metadata"), path)
        copy_files(self.files, folder)
        # In a bucket, the step's own mark says that all is there, so it comes last.
        marks = sorted(self._marks, key=lambda keys: (-len(keys), keys[-1] == _COMMITTED))
        copy_files({keys: self._marks[keys] for keys in marks}, folder)
        if is_remote(folder) and (_COMMITTED,) not in marks:
            (folder / _COMMITTED).write_text("")


class _Target:
    """One item that is being written."""

    def __init__(
        self,
        item: _Item,
        folder: Any,
        tree: Tree,
        homes: dict[Array, tuple[_Item, Keys]],
        progress: Progress,
    ) -> None:
        self._item, self._folder, self._tree, self._homes = item, folder, tree, homes
        folder.mkdir(parents=True, exist_ok=True)
        store = zarr.store_at(folder, ocdbt=item.ocdbt, new=True)
        self.arrays = zarr.Writer(store, progress, ocdbt=item.ocdbt, zarr3=item.zarr3)
        self._values: dict[Keys, Any] = {}
        self._shardings: dict[str, str] = {}
        self._extras: list[Any] = []
        self._largest = max(item.tree.arrays().values(), key=lambda x: x.size, default=None)

    def put(self, keys: Keys, array: Array) -> None:
        planned, name = self._tree.leaves[keys], ".".join(keys)
        like = (planned.like or self._largest) if isinstance(planned, Planned) else planned
        item, old = self._homes[like] if like else (self._item, keys)
        value, extra = dict(item.entries.get(old, {})), dict(item.extras.get(".".join(old), {}))
        sharding = item.shardings.get(_tag(".".join(old)))
        kind = value.get("value_type", "jax.Array" if sharding else "np.ndarray")
        if isinstance(planned, Planned):
            assert isinstance(array, Loaded)
            sharding, shard = _resharded(sharding, array.shape, planned.like)
            kind = "np.ndarray" if kind == "scalar" and array.shape else kind
            value |= {"write_shape": shard} if "write_shape" in value else {}
            impl = array.impl and {"random_key_impl": array.impl}
            same = like and (like.shape, like.dtype) == (array.shape, array.dtype)
            extra = {
                "write_shape": shard,
                "ext_metadata": impl or (extra.get("ext_metadata") if same else None),
            }
            array = Loaded(array.value, shard)
        self._values[keys] = value | {"value_type": kind, "skip_deserialize": False}
        if sharding:
            self._shardings[_tag(name)] = sharding
        if extra and kind == "jax.Array":
            own = {key: extra.get(key) for key in ("write_shape", "ext_metadata")}
            own |= {"param_name": name, "chunk_shape": array.block}
            self._extras.append({"array_metadata": own})
        self.arrays.put(name, array)

    def finish(self) -> None:
        self.arrays.finish()
        item, tree, entries, strings = self._item, self._tree, {}, {}
        for keys, leaf in sorted(tree.leaves.items()):
            if isinstance(leaf, str):
                strings[".".join(keys)] = leaf
                value = {"value_type": "string", "skip_deserialize": False}
            elif not (value := self._values.get(keys, {})):
                kind = next((name for name, empty in _EMPTY.items() if leaf == empty), "None")
                value = {"value_type": kind, "skip_deserialize": True}
            steps = [
                {"key": key, "key_type": _SEQUENCE if keys[:i] in tree.lists else _MAPPING}
                for i, key in enumerate(keys)
            ]
            entries[str(keys)] = {"key_metadata": steps, "value_metadata": value}
        metadata = item.metadata | {
            "tree_metadata": entries,
            "use_zarr3": item.zarr3,
            "store_array_data_equal_to_fill_value": True,
        }
        # The names of the classes, which Orbax can do without, hold for the old tree only.
        if tree.leaves.keys() != item.tree.leaves.keys():
            metadata.pop("value_metadata_tree", None)
        files = {
            ("_strings.json",): strings,
            ("_sharding",): self._shardings,
            ("array_metadatas", "process_0"): self._extras and {"array_metadatas": self._extras},
            ("_METADATA",): metadata,
        }
        for place, content in files.items():
            if content:
                self._folder.joinpath(*place).parent.mkdir(exist_ok=True)
                self._folder.joinpath(*place).write_text(json.dumps(content))


def _resharded(sharding: str | None, shape: Shape, like: Array | None) -> tuple[str | None, Shape]:
    """A saved sharding, whole along the axes that it no longer divides, and a shard's shape."""
    found = json.loads(sharding or "{}")
    if "partition_spec" not in found:
        return sharding, shape
    devices = dict(zip(found["axis_names"], found["shape"], strict=True))
    spec = found["partition_spec"] if like and len(like.shape) == len(shape) else []
    shard = list(shape)
    for axis, names in enumerate(spec):
        count = math.prod(map(devices.__getitem__, [names] if type(names) is str else names or ()))
        if shape[axis] % count:
            spec[axis] = None
        else:
            shard[axis] //= count
    return json.dumps(found | {"partition_spec": spec}), tuple(shard)

"""The arrays of Orbax, which are Zarr arrays in one of TensorStore's stores."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorstore as ts
import zstandard

from graftax._core.errors import SurgeryError
from graftax._core.numerics import byte_size
from graftax._reports.tables import show_type
from graftax.checkpoint.formats import contents
from graftax.checkpoint.formats.contents import Array, Index, Piece, Progress, reading, tiles
from graftax.checkpoint.formats.paths import is_remote

_MOST_BYTES, _MOST_CHUNKS = 2**44, 2**24


def store_at(folder: Any, *, ocdbt: bool, new: bool = False) -> Any:
    """The key-value store of a folder."""
    path = os.fspath(folder).rstrip("/") + "/"
    spec: Any = path if is_remote(folder) else {"driver": "file", "path": path}
    if ocdbt:
        spec = {"driver": "ocdbt", "base": spec}
    if ocdbt and new:
        # Each commit writes the nodes that it changes again, so those are kept small.
        config = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 2**17}
        spec |= {"config": config | {"manifest_kind": "single"}, "assume_config": True}
    # `staged` flushes a target once, at the end.
    options = {"cache_pool": {"total_bytes_limit": 2**24}, "file_io_sync": False}
    return ts.KvStore.open(spec, context=ts.Context(options)).result()


def arrays_in(
    store: Any, names: Sequence[str], where: Any, *, zarr3: bool, whole: bool
) -> Iterator["Zarr"]:
    """Open some arrays. In a `whole` store, a chunk that is missing is an error and not zeros."""
    spec = {"driver": "zarr3" if zarr3 else "zarr", "fill_missing_data_reads": not whole}
    opening = [ts.open(spec, kvstore=store / f"{name}/", read=True) for name in names]
    for name, future in zip(names, opening, strict=True):
        with reading(title := f"{name!r} in {str(where)!r}"):
            yield Zarr(future.result(), name, title, whole)


class Zarr(Array):
    """An array of Orbax's."""

    def __init__(self, array: Any, name: str, title: str, whole: bool) -> None:
        super().__init__(array.shape, array.dtype.numpy_dtype, array.chunk_layout.read_chunk.shape)
        self._array, self.name, self._title, self._whole = array, name, title, whole
        chunks = math.prod(-(-n // m) for n, m in zip(self.shape, self.chunk, strict=True))
        self.seek_cost = byte_size(self.chunk, self.dtype)
        if max(self.size, self.seek_cost) > _MOST_BYTES or chunks > _MOST_CHUNKS:
            raise SurgeryError(
                f"{title} claims to be {show_type(self)} in chunks of {list(self.chunk)}, which is "
                "over the limit of 16 TiB or 2**24 chunks for one array. Its metadata is damaged."
            )
        if whole and self.size > 2**30:
            last = array[tuple(n - 1 for n in self.shape)]
            if last.storage_statistics(query_not_stored=True).result().not_stored:
                raise SurgeryError(f"{title} claims to be {show_type(self)}, but lacks its end.")

    def part(self, index: Index) -> np.ndarray[Any, Any]:
        """Some of its values. TensorStore decodes every chunk that they touch."""
        with reading(self._title):
            return np.asarray(self._array[index].read().result())

    def pieces(self) -> Iterator[Piece]:
        """All of its values. A large chunk, as one device saves it, is decoded as a stream."""
        if self.block == self.chunk:
            yield from super().pieces()
            return
        metadata = self._array.spec().to_json()["metadata"]
        codec = _codec(metadata, self._array.chunk_layout)
        for chunk in tiles(self.shape, self.chunk):
            with reading(self._title, zstandard.ZstdError):
                yield from self._streamed(chunk, metadata, codec)

    def _streamed(self, chunk: Index, metadata: Any, codec: str | None) -> Iterator[Piece]:
        place = [str(at.start // n) for at, n in zip(chunk, self.chunk, strict=True)]
        separator = metadata.get("dimension_separator")
        key = separator.join(place) if separator else "/".join(["c", *place])
        stream: Any = _Value(self._array.kvstore, key)
        if codec == "zstd":
            stream = zstandard.ZstdDecompressor().stream_reader(stream, contents.PIECE // 4)
        exists = self._array.kvstore.read(key, byte_range=slice(0, 0)).result().state == "value"
        if not exists and self._whole:
            raise ValueError(f"its chunk {key} is missing.")
        decoded = self.part(chunk) if exists and codec is None else None
        for run in tiles(self.chunk, self.block):
            index = tuple(
                slice(min(c.start + r.start, c.stop), min(c.start + r.stop, c.stop))
                for c, r in zip(chunk, run, strict=True)
            )
            shape = [at.stop - at.start for at in run]
            if decoded is not None:
                piece = decoded[run]
            elif exists:
                data = stream.read(size := byte_size(shape, self.dtype))
                if len(data) < size:
                    raise ValueError(f"its chunk {key} ends early.")
                piece = np.frombuffer(data, self.dtype).reshape(shape)
            else:
                piece = np.full(shape, self._array.fill_value or 0, self.dtype)
            # A chunk at the edge is padded.
            if (piece := piece[tuple(slice(at.stop - at.start) for at in index)]).size:
                yield index, piece


def _codec(metadata: Mapping[str, Any], layout: Any) -> str | None:
    """How a chunk is encoded, "zstd" or "raw", if it is its values in C order. Else None."""
    if "codecs" not in metadata:
        plain = metadata["order"] == "C" and str(metadata["dtype"])[0] != ">"
        name = (metadata["compressor"] or {"id": "raw"})["id"]
        return (
            name if plain and name in ("zstd", "raw") and "int4" not in metadata["dtype"] else None
        )
    codecs = metadata["codecs"]
    if codecs[0]["name"] == "sharding_indexed":
        options = codecs[0]["configuration"]
        alone = layout.read_chunk.shape == layout.write_chunk.shape
        codecs = options["codecs"] if alone and options.get("index_location") != "start" else []
    known = {("bytes",): "raw", ("bytes", "zstd"): "zstd"}
    plain = "'big'" not in str(codecs) and metadata["chunk_key_encoding"] == {"name": "default"}
    return known.get(tuple(codec["name"] for codec in codecs)) if plain else None


class _Value:
    """One value of a store, as a file."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key, self._at = store, key, 0

    def read(self, size: int) -> bytes:
        try:
            found = self._store.read(self._key, byte_range=slice(self._at, self._at + size))
            data: bytes = found.result().value
        except ValueError:
            # A store does not tell a value's length, and refuses a range beyond it.
            data = self._store.read(self._key, byte_range=slice(self._at, None)).result().value
        self._at += len(data)
        return data[:size]


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except SurgeryError:
        raise
    except ValueError as error:
        # TensorStore has no other class for a full disk.
        raise OSError(contents.reason(error)) from error


class Writer:
    """Writes arrays in batches. One batch is encoded and stored while the next is read."""

    def __init__(self, store: Any, progress: Progress, *, ocdbt: bool, zarr3: bool) -> None:
        self._store, self._progress, self._ocdbt, self._zarr3 = store, progress, ocdbt, zarr3
        self._batch, self._size = ts.Transaction(atomic=ocdbt), 0
        self._last: Any = None

    def put(self, name: str, array: Array) -> None:
        """Write an array, in chunks that are its pieces."""
        store, layout = self._store / f"{name}/", list(array.block)
        metadata: dict[str, Any] = {"compressor": {"id": "zstd", "level": 1}}
        if self._zarr3:
            metadata = {"codecs": ["bytes", {"name": "zstd", "configuration": {"level": 1}}]}
        with _writing():
            target = ts.open(
                {
                    "driver": "zarr3" if self._zarr3 else "zarr",
                    "metadata": metadata,
                    "store_data_equal_to_fill_value": True,
                },
                kvstore=store,
                shape=array.shape,
                dtype=array.dtype,
                chunk_layout=ts.ChunkLayout(chunk_shape=layout),
                open=True,
                assume_metadata=True,
            ).result()
            header = json.dumps(target.spec().to_json()["metadata"])
            key = "zarr.json" if self._zarr3 else ".zarray"
            store.with_transaction(self._batch).write(key, header).result()
            for index, piece in array.pieces():
                target.with_transaction(self._batch)[index].write(piece).result()
                self._progress(piece.nbytes)
                self._size += piece.nbytes
                if self._size >= 3 * contents.PIECE:
                    self._commit()

    def _commit(self) -> None:
        if self._last is not None:
            self._last.result()
        self._last = self._batch.commit_async()
        self._batch, self._size = ts.Transaction(atomic=self._ocdbt), 0

    def finish(self) -> None:
        """Wait until all is stored."""
        with _writing():
            self._commit()
            self._last.result()

    def stop(self) -> None:
        """Wait until nothing is being stored, so that the folder can be removed."""
        if self._last is not None:
            self._last.exception()

"""Tell a checkpoint's format from its path, and make a target appear whole or not at all."""

import contextlib
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

from graftax._core.errors import SurgeryError
from graftax.checkpoint.formats.contents import Contents, reading, reason

# Orbax's own mark, so that a manager passes over what is being written.
UNFINISHED = ".orbax-checkpoint-tmp"
INDEX = ".safetensors.index.json"
_EXTRA = {"etils", "msgpack", "orbax", "safetensors", "tensorstore", "tqdm", "zstandard"}


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    """Name the extra when an import of one of its packages fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (name := (error.name or "").partition(".")[0]) not in _EXTRA:
            raise
        raise ModuleNotFoundError(
            f"Checkpoints on disk need {name}. Run: pip install 'graftax[checkpoint]'", name=name
        ) from None


def is_remote(path: Any) -> bool:
    """Whether a path is a URL, such as that of a bucket."""
    return "://" in os.fspath(path)


def opened(path: str | os.PathLike[str]) -> Contents:
    """Read a checkpoint's metadata."""
    with needing_extra(), reading(repr(os.fspath(path))):
        if not is_remote(path):
            local = pathlib.Path(os.path.abspath(os.path.expanduser(path)))
            if not local.exists():
                raise SurgeryError(f"{os.fspath(path)!r} does not exist.")
            if any(UNFINISHED in part for part in local.parts[-3:]):
                raise unfinished(path)
            if found := _in_files(local):
                return found
            path = local
        from graftax.checkpoint.formats.orbax import Orbax

        return Orbax(path)


def _in_files(path: pathlib.Path) -> Contents | None:
    head = b""
    if not path.is_dir():
        with path.open("rb") as file:
            head = file.read(9)
        named = path.name.endswith((".safetensors", INDEX))
    else:
        is_orbax = (path / "_METADATA").exists() or (path / "_CHECKPOINT_METADATA").exists()
        named = not is_orbax and any(path.glob("*.safetensors*"))
    if named or (head[8:] == b"{" and not any(head[4:8])):
        from graftax.checkpoint.formats.safetensors import Safetensors

        return Safetensors(path)
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise SurgeryError(
            f"{str(path)!r} is a pickle, and loading it could run code. If you trust it, load it "
            "yourself, and save it with Orbax, safetensors or today's torch.save."
        )
    # A zip archive.
    if head.startswith(b"PK\x03\x04"):
        from graftax.checkpoint.formats.pytorch import read_pytorch

        return read_pytorch(path)
    # A map of msgpack.
    if head and head[0] in (*range(0x81, 0x90), 0xDE, 0xDF):
        from graftax.checkpoint.formats.flax import read_flax

        return read_flax(path)
    if not path.is_dir():
        raise no_checkpoint(path)
    return None


def unfinished(path: Any) -> SurgeryError:
    """The error for a checkpoint that was not written to its end."""
    return SurgeryError(
        f"{os.fspath(path)!r} is an unfinished checkpoint: it is still being written, or its "
        "writer was stopped. Use a finished one."
    )


def no_checkpoint(path: Any) -> SurgeryError:
    """The error for a path in no known format."""
    return SurgeryError(
        f"{os.fspath(path)!r} is not a checkpoint. Give a folder that Orbax wrote, safetensors (a "
        "file, an index or their folder), or a file that Flax or PyTorch saved."
    )


def check_target(source: Any, target: Any) -> None:
    """Refuse a target that exists, or that lies in the source."""
    ours, theirs = (
        pathlib.PurePath(os.fspath(x) if is_remote(x) else os.path.realpath(x))
        for x in (source, target)
    )
    if theirs.is_relative_to(ours):
        raise SurgeryError(
            f"The target {str(target)!r} {'is' if ours == theirs else 'lies in'} the source, which "
            "is never written. Give a new path beside it."
        )
    if target.exists() or os.path.islink(target):
        raise SurgeryError(f"The target {str(target)!r} exists. Give a new path.")
    if not is_remote(target) and (stage := _stage(target)).exists():
        raise SurgeryError(
            f"{str(stage)!r} exists: another graft is writing it, or was killed. If none is "
            "running, delete it."
        )


def _stage(target: Any) -> Any:
    return target.with_name(target.name + UNFINISHED)


@contextlib.contextmanager
def staged(target: Any) -> Iterator[Any]:
    """A path to write to, which becomes `target` if all goes well and is removed if not.

    A bucket cannot rename a folder. There, Orbax's last file tells a finished checkpoint.
    """
    remote, ours = is_remote(target), False
    stage = target if remote else _stage(target)
    try:
        stage.mkdir(parents=True, exist_ok=False)
        ours = True
        # One level down, no reader takes it for a checkpoint.
        yield (inner := target if remote else stage / f"partial{UNFINISHED}")
        if not remote:
            _flush(os.fspath(stage))
            if target.exists():
                raise SurgeryError(f"The target {str(target)!r} has appeared meanwhile.")
            inner.rename(target)
        ours = not remote
    except SurgeryError:
        raise
    except OSError as error:
        raise SurgeryError(
            f"Cannot write {str(target)!r}, so there is no target: {reason(error)}"
        ) from error
    finally:
        if ours and remote:
            stage.rmtree()
        elif ours:
            shutil.rmtree(stage, ignore_errors=True)


def _flush(folder: str) -> None:
    """After a power cut, the name must not be there without the data."""
    for above, _, names in os.walk(folder):
        for name in names:
            with open(os.path.join(above, name), "r+b") as file:
                os.fsync(file.fileno())

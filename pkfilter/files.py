"""Writing files so that a failure leaves the old one whole, and the envelope of pkfilter's own files."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

from pkfilter.errors import PkfilterError

PathLike: TypeAlias = str | os.PathLike[str]

MAX_BYTES = 2_000_000_000


class FileError(PkfilterError, OSError):
    """A file cannot be written, or is not what it should be."""


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not Path(path).name or "\0" in str(path):
        raise FileError(f"Expected the path of a file, but got {path!r}.")
    return Path(path).expanduser()


@contextmanager
def _draft(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """The file that `path` leads to, and a name beside it that is gone afterwards."""
    try:
        target = as_path(path).resolve()
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise FileError(f"Cannot write {path}: it is {'a folder' if target.is_dir() else 'not a writable file'}.")
        if not target.parent.is_dir():
            raise FileError(f"Cannot write {path}: there is no folder {target.parent}.")
        draft = target.with_name(f".pkfilter-{secrets.token_hex(6)}.tmp")
        draft.touch(exist_ok=False)
        try:
            yield target, draft
        finally:
            draft.unlink(missing_ok=True)
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from None


def check_writable(path: PathLike) -> None:
    """Raises now what `write_text` would raise after the work is done."""
    with _draft(path):
        pass


def write_text(path: PathLike, text: str) -> Path:
    """Replaces the file in one step."""
    with _draft(path) as (target, draft):
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    return as_path(path)


def digest(content: Any) -> str:
    return hashlib.sha256(_compact(content).encode()).hexdigest()


def _compact(content: Any) -> str:
    return json.dumps(content, allow_nan=False, separators=(",", ":"))


def write_document(path: PathLike, kind: str, format: int, content: dict[str, Any]) -> Path:
    header = {"pkfilter": kind, "format": format, "version": version("pkfilter"), "sha256": digest(content)}
    return write_text(path, _compact({**header, "content": content}) + "\n")


@contextmanager
def read_document(path: PathLike, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """The content of a file of `kind`. What goes wrong while the block takes it apart is reported as damage."""
    try:
        with as_path(path).open("rb") as file:
            start = file.read(200)
            if b'"pkfilter":' not in start:
                raise FileError(f"{path} is not a {kind} saved by pkfilter.")
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise FileError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a saved {kind}.")
            document = json.loads(start + file.read())
        if document["pkfilter"] != kind:
            raise FileError(f"{path} holds a {document['pkfilter']!s:.40}, not a {kind}.")
        if document["format"] > newest:
            raise FileError(
                f"{path} has format {document['format']}, from pkfilter {document['version']!s:.40}. This release "
                f"reads formats up to {newest}: upgrade pkfilter to open it."
            )
        if document["sha256"] != digest(document["content"]):
            raise ValueError("its checksum does not match")
        yield document["content"]
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot open {path}: {error.strerror or error}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = "it is cut short or is not valid JSON" if isinstance(error, json.JSONDecodeError) else error
        raise FileError(f"{path} is damaged or was edited ({cause!s:.200}). Restore it from a copy.") from None

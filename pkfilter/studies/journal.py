"""A study's checkpoint: a line of JSON that identifies the study, then a line for each finished replicate.

Lines are only ever appended, so a kill can at worst leave the last one unfinished.
"""

import json
import os
from typing import Any

from pkfilter.files import MAX_BYTES, FileError, PathLike, as_path, check_writable, digest, write_text
from pkfilter.studies.replicates import Record

_KIND = "study checkpoint"


class Journal:
    """`header` is None until the file has one. A file that holds anything else is refused, and left as it is."""

    def __init__(self, path: PathLike) -> None:
        check_writable(path)
        self.path = as_path(path)
        self.header: dict[str, Any] | None = None
        self.records: list[Record] = []
        self._unfinished_from: int | None = None
        if self.path.exists() and self.path.stat().st_size:
            self._read()

    def _read(self) -> None:
        try:
            with self.path.open("rb") as file:
                content = file.read(200)
                if _KIND.encode() not in content or self.path.stat().st_size > MAX_BYTES:
                    raise FileError(f"{self.path} is not a {_KIND}. Choose another name.")
                content += file.read()
        except PermissionError as error:
            raise FileError(f"Cannot open {self.path}: {error.strerror}.") from None
        *lines, unfinished = content.split(b"\n")
        self.header, *self.records = (self._parse(line, n) for n, line in enumerate(lines or [unfinished], start=1))
        if unfinished:
            self._unfinished_from = len(content) - len(unfinished)

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            entry = json.loads(line)
            if entry.pop("check") != digest(entry)[:16]:
                raise ValueError("its checksum does not match")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            mend = "Delete the file" if number == 1 else "Delete that line, and its replicate runs again"
            raise FileError(f"Line {number} of the checkpoint {self.path} is damaged or was edited. {mend}.") from None
        return entry

    def begin(self, identity: dict[str, Any]) -> None:
        """Starts the file, or checks that it belongs to the study with this `identity`."""
        header = {"pkfilter": _KIND, **identity}
        if self.header is not None:
            for part, value in header.items():
                if self.header.get(part) != value:
                    raise FileError(
                        f"The checkpoint {self.path} is from another study: it differs in the {part}. "
                        "Delete it, or choose another name."
                    )
        if not self.records:
            write_text(self.path, _line(header))
        elif self._unfinished_from is not None:
            os.truncate(self.path, self._unfinished_from)

    def add(self, record: Record) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(_line(record).encode())
        except OSError as error:
            raise FileError(f"Cannot write {self.path}: {error.strerror}. The replicates in it are safe.") from None


def _line(entry: dict[str, Any]) -> str:
    return json.dumps({**entry, "check": digest(entry)[:16]}, allow_nan=False) + "\n"

"""The disk cache of compiled code.

An entry is named by a hash of all that went into it and is written by an atomic rename, so processes can share the
folder. A damaged entry is made again, and without a writable folder nothing is kept.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import platformdirs

_PACKAGE = Path(__file__).parent.parent


@cache
def processor() -> tuple[str, str]:
    """The CPU's name and features. Numba's own variables override them, to build for another processor."""
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


@cache
def _version() -> str:
    digest = hashlib.sha256(repr((llvmlite.__version__, np.__version__, processor())).encode())
    for layer in ("model", "kernels", "filters", "gpu"):
        for source in sorted((_PACKAGE / layer).glob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def folder() -> Path:
    """The folder for this version of the code on this processor."""
    return Path(os.environ.get("PKFILTER_CACHE") or platformdirs.user_cache_dir("pkfilter")) / _version()


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    path = folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return content[32:]
    payload = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(hashlib.sha256(payload).digest() + payload)
        os.replace(partial.name, path)
    return payload

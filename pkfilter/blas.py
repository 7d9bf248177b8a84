"""Keeps NumPy's linear algebra on one thread while the library works.

Its matrices are tiny, yet some builds of OpenBLAS wake every core for them, and those then spin beside the filters.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)
_lock = threading.Lock()
_holders: list[Any] = []  # the limit, once for each caller that is at work


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The last caller to leave, in any thread, restores the user's setting."""
    with _lock:
        _holders.append(_holders[0] if _holders else _controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            limit = _holders.pop()
            if not _holders:
                limit.restore_original_limits()

from importlib.util import find_spec

import pytest


@pytest.fixture
def card():
    """A fresh card, which is the simulator unless NUMBA_ENABLE_CUDASIM=0 asks for a real one."""
    if find_spec("numba_cuda") is None:
        pytest.skip("needs numba-cuda")
    from pkfilter.gpu.card import _card, open_card

    _card.cache_clear()
    yield open_card()
    _card.cache_clear()

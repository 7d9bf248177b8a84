import pytest

import pkfilter as pk


@pytest.fixture
def read(tmp_path):
    """Reads text as the file study.csv. A " / " in it stands for a line break."""

    def read(text, *args, **options):
        path = tmp_path / "study.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.replace(" / ", "\n").encode())
        return pk.read_data(path, *args, **options)

    return read

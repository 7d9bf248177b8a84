"""The sizes beyond which data are refused, all far above those of real studies."""

from pkfilter.errors import DataError

MAX_ROWS = 5_000_000
MAX_FILE_BYTES = 1_000_000_000
MAX_ADDL = 100_000
MAX_DOSES = 10_000_000


def check_size(what: str, count: float, limit: int) -> None:
    """Refuse `count` of something, such as "rows in study.csv", when it is over `limit`."""
    if count > limit:
        raise DataError(f"There are {count:,.0f} {what}, and the limit is {limit:,}. Use fewer, or split the data.")

"""Keys that a state holds as hashes, so that intervals can allow for them once states are merged.

One day's rows cannot show whether an id recurs. Its sums are saved in case it does, by a bounded
number of buckets. The labels are hashed here, so that every engine gives the same buckets.
"""

from collections.abc import Sequence
from zlib import crc32

import polars as pl

from polars_regmetrics._core.columns import to_expr

BUCKET_COUNT = 32
"""With so many clusters, a t-test has 0.95 of the power that it has with any number."""
MAX_EXACT_COUNT = 100


def build_label(names: Sequence[str]) -> pl.Expr:
    """Return the text of the columns in `names`."""
    return pl.concat_str((to_expr(n).cast(pl.String).fill_null("") for n in names), separator="\t")


def hash_labels(labels: pl.Series) -> pl.Series:
    """Return the CRC-32 of each of `labels`."""
    return pl.Series(list(map(crc32, labels.cast(pl.Binary).to_list())), dtype=pl.UInt32)


def choose_codes(labels: pl.Series) -> pl.Series:
    """Return the hash of each of the distinct `labels` or, of many, the least in its bucket.

    Two states have the same least hash in a bucket about as often as they share their labels.
    """
    code = pl.col("code")
    hashes = hash_labels(labels).to_frame("code")
    is_bucketed = len(labels) > MAX_EXACT_COUNT
    return hashes.select(code.min().over(code % BUCKET_COUNT) if is_bucketed else code).to_series()

"""`graphicl store`: shows the store's disk usage."""

import math

from rich.filesize import decimal

from graphicl.report.terminal import create_plain_table, render_text
from graphicl.store.disk import Store

# Each row's range of days since a chunk was last used. The upper bound is exclusive.
_AGE_RANGES = {
    "in the last day": (0, 1),
    "1 to 7 days ago": (1, 7),
    "7 to 30 days ago": (7, 30),
    "before that": (30, math.inf),
}


def format_store_usage(store: Store) -> str:
    """Return the directory of `store`, and a table of its chunks' number and size by the time of their last use."""
    chunks = [(size, max(age, 0)) for path, size, age in store.list_files() if path.suffix == ".safetensors"]
    sizes_by_row = {
        label: [size for size, age in chunks if min_age <= age < max_age]
        for label, (min_age, max_age) in _AGE_RANGES.items()
    }
    sizes_by_row["total"] = [size for size, _ in chunks]
    table = create_plain_table()
    table.add_column("last used")
    for heading in ("chunks", "size"):
        table.add_column(heading, justify="right")
    for label, sizes in sizes_by_row.items():
        table.add_row(label, f"{len(sizes):,}", decimal(sum(sizes)))
    advice = "Chunks from other code are never used again. --prune=DAYS deletes those not used for so many days."
    return f"{store.directory}\n{render_text(table, '', advice, colour=False)}"

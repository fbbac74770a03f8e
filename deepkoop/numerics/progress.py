"""Progress bars for long computations."""

from collections.abc import Iterable

from tqdm.std import tqdm

# A bar appears only after this time, so that fast calls print nothing.
DELAY_SECONDS = 2.0


def track_progress(items: Iterable[object] | None, label: str, total: int | None = None) -> tqdm:
    """Return a bar over ``items``, or one to update manually. It shows only in a terminal."""
    return tqdm(items, label, total, leave=False, delay=DELAY_SECONDS, disable=None)

"""Takes one offer from each menu, for the least KL in a given number of bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

#: So much multiplies a model's perplexity by about e.
_RUINOUS_KL = 1.0


class Offer(NamedTuple):
    scheme: str
    bytes: int
    kl: float


class Fit(NamedTuple):
    """The fields of `Summary` that tell of the choice."""

    options: tuple[str, ...]
    expected_kl: float

    @property
    def advice(self) -> str | None:
        if self.expected_kl < _RUINOUS_KL:
            return None
        return "This size is likely to ruin the model: give a larger --size"


def allocate(menus: Sequence[Sequence[Offer]], budget: int) -> list[Offer] | None:
    """None if even the smallest offers are too much.

    A greedy choice is nearly the best while steps are small. So each offer of the menu with the
    largest steps, as that of an embedding can be, is tried in turn.
    """
    if not menus:
        return [] if budget >= 0 else None
    at = max(range(len(menus)), key=lambda index: max(offer.bytes for offer in menus[index]))
    choices = (_greedy([*menus[:at], [offer], *menus[at + 1 :]], budget) for offer in menus[at])
    return min(filter(None, choices), key=lambda offers: sum(o.kl for o in offers), default=None)


def _greedy(menus: Sequence[Sequence[Offer]], budget: int) -> list[Offer] | None:
    """From the smallest offers, takes each step that fits and saves the most for its bytes."""
    width = max(map(len, menus))
    ordered = [sorted(menu, key=lambda offer: (offer.bytes, offer.kl)) for menu in menus]
    padded = [[*menu, *menu[:1] * (width - len(menu))] for menu in ordered]
    sizes = np.array([[offer.bytes for offer in menu] for menu in padded], np.int64)
    kls = np.array([[offer.kl for offer in menu] for menu in padded])
    rows, taken = np.arange(len(menus)), np.zeros(len(menus), int)
    while (left := budget - sizes[rows, taken].sum()) >= 0:
        more, saved = sizes - sizes[rows, taken, None], kls[rows, taken, None] - kls
        worth = np.where((more <= left) & (saved > 0), saved / np.maximum(more, 1), 0)
        if not worth.any():
            return [menu[index] for menu, index in zip(ordered, taken, strict=True)]
        row, taken[row] = divmod(int(worth.argmax()), width)
    return None


def check_budget(budget: int, smallest: int) -> None:
    if budget < smallest:
        digits = max(0, len(str(smallest)) - 4)
        enough = -(-smallest // 10**digits) * 10**digits
        unit, name = next(u for u in ((10**9, "GB"), (10**6, "MB"), (1000, "kB")) if enough >= u[0])
        raise ValueError(
            f"{budget:,} bytes are too few: the smallest size that this model can have with these "
            f"options is {enough / unit:g}{name}"
        )

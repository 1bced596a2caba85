"""What is logged of a step: means that are built up a piece at a time, and over every rank."""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

from ..device.ranks import Ranks


class Means:
    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[float | Tensor, int]]] = defaultdict(list)

    def add(self, name: str, total: float | Tensor, count: int) -> None:
        """A tensor stays on its device until the means are asked for."""
        self._parts[name].append((total.detach() if isinstance(total, Tensor) else total, count))

    def extend(self, name: str, values: Iterable[float]) -> None:
        self._parts[name] += [(value, 1) for value in values]

    def take(self, ranks: Ranks) -> dict[str, float]:
        """The means so far, after which it starts again. Every rank must call this together."""
        own = {
            name: (float(sum(total for total, _ in parts)), sum(count for _, count in parts))
            for name, parts in self._parts.items()
        }
        self._parts.clear()
        sums: dict[str, tuple[float, int]] = defaultdict(lambda: (0.0, 0))
        for name, (total, count) in (item for theirs in ranks.gather(own) for item in theirs.items()):
            sums[name] = (sums[name][0] + total, sums[name][1] + count)
        return {name: total / count for name, (total, count) in sums.items() if count}

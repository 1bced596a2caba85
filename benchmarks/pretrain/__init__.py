"""Measure how much sooner Kindling reaches the held-out loss of two tuned baselines.

Each baseline is swept on this text and this machine, at its full time, and its best run counts. Kindling is not swept.
It gets less and less time until it no longer reaches that loss, so a speedup is a real run, and not an interpolation.
"""

import logging
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ...trainer.settings import SIZES
from ..report import Report
from ..settings import BenchSettings
from .race import Race, Result
from .sweep import Axis, Trial, hill_climb, scaled_batch_size, scaled_learning_rate, shifted_preset

log = logging.getLogger(__name__)

SPEEDUPS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 8, 10, 12, 16)  # Kindling's time is the baseline's over one.
FIRST_SPEEDUP: float = 4


class Peer(NamedTuple):
    name: str
    packs: bool
    figure_prefix: str
    learning_rate_scale: float  # Its sweep starts at this multiple of the default. Warmup allows a higher rate.


PEERS = {"plain": Peer("plain recipe", False, "", 1), "packed": Peer("packed recipe", True, "packed_", 2)}


def bench_pretrain(settings: BenchSettings) -> Report:
    peers = [peer for name, peer in PEERS.items() if settings.peer in (name, "both")]
    with tempfile.TemporaryDirectory() as temporary:
        race = Race(settings, Path(temporary))
        baselines = [_sweep(race, peer, settings) for peer in peers]
        targets = [baseline.bits_per_byte for baseline in baselines]
        runs = search_speedups(lambda speedup: race.run_kindling(settings.minutes / speedup), targets)
    figures: dict[str, float | None] = {}
    verdicts = []
    for peer, baseline in zip(peers, baselines, strict=True):
        speedup, memory_ratio = _compare(baseline, runs)
        figures |= {f"{peer.figure_prefix}speedup": speedup, f"{peer.figure_prefix}memory_ratio": memory_ratio}
        verdicts.append(_verdict(peer, speedup, memory_ratio))
    first, *others = baselines  # Programs expect Kindling's rows directly after the first.
    return Report(race.setup, [run._asdict() for run in (first, *runs, *others)], figures, "\n".join(verdicts))


def search_speedups(run: Callable[[float], Result], targets: Sequence[float]) -> list[Result]:
    """For each target loss, run with less time while it is reached, or with more until it is. Return every run."""
    results = {FIRST_SPEEDUP: run(FIRST_SPEEDUP)}
    for target in targets:
        reached = [speedup for speedup, result in results.items() if result.bits_per_byte <= target]
        index = SPEEDUPS.index(max(reached) if reached else min(results))
        for speedup in SPEEDUPS[index + 1 :] if reached else SPEEDUPS[:index][::-1]:
            if speedup not in results:
                results[speedup] = run(speedup)
            if (results[speedup].bits_per_byte <= target) != bool(reached):
                break
    return [results[speedup] for speedup in sorted(results)]


def _sweep(race: Race, peer: Peer, settings: BenchSettings) -> Result:
    """Return the peer's best run. A setting that the user gave is not swept."""
    axes: dict[str, Axis] = {"peer_learning_rate": scaled_learning_rate, "peer_batch_size": scaled_batch_size}
    swept = [axis for flag, axis in axes.items() if flag not in settings.given()]
    preset = settings.preset
    if settings.own_size:
        swept.append(shifted_preset)
        preset = SIZES[0]
    run = cache(partial(race.run_peer, peer.name, peer.packs))
    scale = peer.learning_rate_scale if scaled_learning_rate in swept else 1
    first = Trial(preset, settings.peer_batch_size, settings.peer_learning_rate * scale)
    if not swept:
        return run(first)
    best = hill_climb(first, swept, lambda trial: run(trial).bits_per_byte)
    log.info(f"The best of the {peer.name}'s {run.cache_info().currsize} runs has {best}.")
    return run(best)


def _compare(baseline: Result, runs: Sequence[Result]) -> tuple[float | None, float | None]:
    """Return the speedup and the memory ratio of the shortest run that reached the baseline's loss."""
    successful = [run for run in runs if run.bits_per_byte <= baseline.bits_per_byte]
    if not successful:
        return None, None
    fastest = min(successful, key=lambda run: run.seconds)
    memory_ratio = fastest.peak_MB / baseline.peak_MB if fastest.peak_MB and baseline.peak_MB else None
    return baseline.seconds / fastest.seconds, memory_ratio


def _verdict(peer: Peer, speedup: float | None, memory_ratio: float | None) -> str:
    if speedup is None:
        return f"Kindling did not reach the {peer.name}'s loss."
    memory = f", with {memory_ratio:.2f} times its memory" if memory_ratio else ""
    return f"Kindling reached the {peer.name}'s loss {speedup:.1f} times sooner{memory}."

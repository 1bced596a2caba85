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

from ....trainer.planning.shape import SIZES
from ..report import Report
from ..settings import BenchSettings
from .sweep import Axis, PeerChoice, hill_climb, scaled_batch_size, scaled_learning_rate, shifted_preset
from .track import Result, Track

log = logging.getLogger(__name__)

SPEEDUPS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 8, 10, 12, 16)  # Kindling's time is the baseline's over one.


class Peer(NamedTuple):
    name: str
    packs: bool
    figure_prefix: str
    first_speedup: float  # The search for Kindling's time starts here.


PEERS = (Peer("plain recipe", False, "", 3), Peer("packed recipe", True, "packed_", 2))


def bench_pretrain(settings: BenchSettings) -> Report:
    with tempfile.TemporaryDirectory() as temporary:
        track = Track(settings, Path(temporary))
        baselines = [_sweep(track, peer, settings) for peer in PEERS]
        ours: dict[float, Result] = {}

        def run_kindling(speedup: float) -> Result:
            if speedup not in ours:
                ours[speedup] = track.run_kindling(settings.minutes / speedup)
            return ours[speedup]

        for peer, baseline in zip(PEERS, baselines, strict=True):
            search_speedups(run_kindling, baseline.bits_per_byte, peer.first_speedup)
    runs = [ours[speedup] for speedup in sorted(ours)]
    figures: dict[str, float | None] = {}
    verdicts = []
    for peer, baseline in zip(PEERS, baselines, strict=True):
        speedup, memory_ratio = _compare(baseline, runs)
        figures |= {f"{peer.figure_prefix}speedup": speedup, f"{peer.figure_prefix}memory_ratio": memory_ratio}
        verdicts.append(_verdict(peer, speedup, memory_ratio))
    return Report(track.setup, [run._asdict() for run in (*baselines, *runs)], figures, "\n".join(verdicts))


def search_speedups(run: Callable[[float], Result], target_bits_per_byte: float, first_speedup: float) -> None:
    """Run with less time while the target is reached, or with more time until it is."""
    index = SPEEDUPS.index(first_speedup)
    reached_at_first = run(first_speedup).bits_per_byte <= target_bits_per_byte
    for speedup in SPEEDUPS[index + 1 :] if reached_at_first else SPEEDUPS[:index][::-1]:
        if (run(speedup).bits_per_byte <= target_bits_per_byte) != reached_at_first:
            return


def _sweep(track: Track, peer: Peer, settings: BenchSettings) -> Result:
    """Return the peer's best run. A setting that the user gave is not swept."""
    axes: dict[str, Axis] = {"peer_learning_rate": scaled_learning_rate, "peer_batch_size": scaled_batch_size}
    swept = [axis for flag, axis in axes.items() if flag not in settings.given()]
    preset = settings.preset
    if settings.own_size:
        swept.append(shifted_preset)
        preset = SIZES[0]
    run = cache(partial(track.run_peer, peer.name, peer.packs))
    first = PeerChoice(preset, settings.peer_batch_size, settings.peer_learning_rate)
    best = hill_climb(first, swept, lambda choice: run(choice).bits_per_byte)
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

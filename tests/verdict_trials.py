"""Count how often seeded runs of a tiny model are called improved, when nothing can be learned and when something can.

python tests/verdict_trials.py 100
"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np

from kindling.eval.significance import compare
from support import TINY, exchange, kindling, read_run, stories, tokenizer, write_rows

WORDS = sorted(set(" ".join(stories(20)).split()))


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=5))


def outcome(command, rows, seed, **flags):
    flags = {"from_weight": "chat", "val_fraction": 0.25, "max_steps": 8, "overwrite": 1, "seed": seed} | flags
    kindling(command, data_path=write_rows(Path("rows.jsonl"), rows), save_weight="trial", **flags)
    return read_run(Path("out/trial"))["verdict"]["outcome"]


def random_labels(rng, seed):
    return outcome("sft", [{"text": sentence(rng), "label": rng.choice(["yes", "no"])} for _ in range(200)], seed)


def coin(rng, seed):
    Path("coin.py").write_text(
        f"import random\nrng = random.Random({seed})\ndef toss(reply):\n    return rng.random() < 0.5\n"
    )
    flags = {"reward": "coin.py:toss", "max_gen_len": 2, "num_generations": 4, "max_steps": 2}
    return outcome("grpo", [{"prompt": sentence(rng)} for _ in range(200)], seed, **flags)


def random_pairs(rng, seed):
    rows = [{name: sentence(rng) for name in ("prompt", "chosen", "rejected")} for _ in range(200)]
    return outcome("dpo", rows, seed, max_steps=4)


def ten_points(rng, seed):
    """Scores on 400 rows. Half are right before. Tuning spoils a fifth of those, and mends two fifths of the rest."""
    before = [rng.random() < 0.5 for _ in range(400)]
    after = [rng.random() < (0.8 if was_right else 0.4) for was_right in before]
    return compare("exact_match", before, after, np.ones(400)).outcome


def ten_points_unrelated(rng, seed):
    """The hardest case, in which a row's two results have nothing to do with each other."""
    before, after = ([rng.random() < share for _ in range(400)] for share in (0.45, 0.55))
    return compare("exact_match", before, after, np.ones(400)).outcome


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        tokenizer().save(Path("tokenizer"))
        chats = write_rows(
            Path("chats.jsonl"), [{"messages": exchange(text[:20], text[20:50])} for text in stories(99)]
        )
        kindling(
            "sft", **TINY, from_weight="none", tokenizer="tokenizer", data_path=chats, max_steps=30, save_weight="chat"
        )
        for trial in (ten_points, ten_points_unrelated, random_labels, coin, random_pairs):
            outcomes = Counter(trial(Random(seed), seed) for seed in range(int(sys.argv[1])))
            print(trial.__name__, dict(outcomes), flush=True)

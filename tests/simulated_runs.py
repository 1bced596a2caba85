"""Run one training command in plain float32 and on each simulated device, and compare the losses.

    python tests/simulated_runs.py pretrain --data_path my_books/ --preset 1m --max_steps 8 --batch_size 2

Give --batch_size, since by default each device chooses its own.
"""

import argparse
import json
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch.nn.functional as F

from kindling.model import Sampling
from kindling.model.inference import decode
from kindling.trainer import algorithm
from kindling.trainer.rl import on_policy
from simulated import DEVICES, simulate
from support import kindling, read_rows, read_run


@contextmanager
def rollouts_from(tape):
    """Record the tokens that RL samples in an empty `tape`, or make it choose those of a full one.

    Rounding would otherwise change a token, and two runs would train on different episodes. The sampler still runs, and
    the log-probabilities are its own.
    """
    next_tokens, sample_episodes = decode.next_tokens, on_policy.sample_episodes
    recorded = iter(list(tape)) if tape else None

    def choose(*arguments):
        tokens = next_tokens(*arguments)
        if recorded is None:
            tape.append(tokens)
            return tokens
        earlier = next(recorded)
        return F.pad(earlier, (0, len(tokens) - len(earlier)))  # An accelerator adds rows of padding.

    def sample(*arguments):
        with patch.object(decode, "next_tokens", choose):
            return sample_episodes(*arguments)

    with patch.object(on_policy, "sample_episodes", sample):
        yield


def train_on(name, command, folder, tape, **flags):
    """Train into `folder` on a simulated device, or on the plain CPU if `name` is None. Return every step's loss."""
    flags |= {"save_dir": folder.parent, "save_weight": folder.name, "log_interval": 1, "use_compile": 0}
    short_sample = patch.object(algorithm, "Sampling", lambda **_: Sampling(max_new_tokens=1))  # Nobody reads it.
    with simulate(name) if name else nullcontext(), rollouts_from(tape), short_sample:
        said = kindling(command, **flags | {"device": "cpu", "dtype": "auto" if name else "float32"}).err
    assert "Going on without" not in said, said
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


def chat_on(name, folder, prompt, max_new_tokens):
    with simulate(name) if name else nullcontext():
        flags = {"prompt": prompt, "max_new_tokens": max_new_tokens, "temperature": 0, "device": "cpu"}
        return kindling("chat", load_from=folder, **flags).out.strip()


def largest_difference(losses, expected):
    return max(abs(one - other) for one, other in zip(losses, expected, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--devices", default=",".join(DEVICES), help="separated by commas")
    parser.add_argument("--prompt", default="Who are you?", help="what each trained model is asked")
    own, words = parser.parse_known_args()
    tape, expected = [], None
    for name in [None, *own.devices.split(",")]:
        with tempfile.TemporaryDirectory() as root:
            folder = Path(root, "run")
            losses = train_on(name, " ".join(words), folder, tape)
            expected = expected or losses
            row = {
                "device": f"simulated {name}" if name else "plain CPU",
                "dtype": read_run(folder)["settings"]["dtype"],
                "largest difference": float(f"{largest_difference(losses, expected):.2g}"),
                "losses": [round(loss, 5) for loss in losses],
                "reply": chat_on(name, folder, own.prompt, max_new_tokens=10),
            }
        print(json.dumps(row, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()

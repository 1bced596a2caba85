"""Store votes. One between two whole replies is a preference pair, which `kindling dpo` can train on."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....eval.significance import RELATIONS, compare
from ....text.messages import with_default_system
from .transcript import Turn

PAIRS_FILE = "preferences.jsonl"
OTHER_VOTES_FILE = "other_votes.jsonl"  # These count in the tally, and are not trained on.


def save_vote(root: Path, winner: Turn, loser: Turn) -> str | None:
    """Store a vote. Return why it is not a preference pair, or None if it is one."""
    models = {"chosen_model": winner.model, "rejected_model": loser.model}
    if flaw := _flaw(winner, loser):
        _append_row(root / OTHER_VOTES_FILE, models)
        return flaw
    # If each model had its own system prompt, the pair has none. DPO then adds that of the model that it trains.
    system = winner.system if winner.system == loser.system else None
    prompt = with_default_system([{"role": "user", "content": winner.asked}], system)
    row: dict[str, Any] = {"prompt": prompt, "chosen": winner.messages, "rejected": loser.messages}
    if tools := winner.tools + [schema for schema in loser.tools if schema not in winner.tools]:
        row["tools"] = tools
    _append_row(root / PAIRS_FILE, row | models)
    return None


def _flaw(winner: Turn, loser: Turn) -> str | None:
    if not (winner.is_whole and loser.is_whole):
        return "a reply was cut off, and training would teach a model to stop there"
    if not (winner.messages[-1]["content"].strip() and loser.messages[-1]["content"].strip()):
        return "a reply is empty"
    if winner.asked != loser.asked:
        return "the models were given different passages"
    return "the replies are the same" if winner.messages == loser.messages else None


def count_pairs(root: Path) -> int:
    return sum(1 for _ in _rows(root / PAIRS_FILE))


def tally(root: Path) -> list[dict[str, Any]]:
    """Return each model's wins and losses against the others, with the most wins first."""
    votes = [*_rows(root / PAIRS_FILE), *_rows(root / OTHER_VOTES_FILE)]
    votes = [vote for vote in votes if vote.get("chosen_model") != vote.get("rejected_model")]
    wins = Counter(str(vote.get("chosen_model")) for vote in votes)
    losses = Counter(str(vote.get("rejected_model")) for vote in votes)
    models = sorted(wins | losses, key=lambda model: (-wins[model], losses[model]))
    return [
        {"model": model, "wins": wins[model], "losses": losses[model], "verdict": _judge(wins[model], losses[model])}
        for model in models
    ]


def _judge(wins: int, losses: int) -> str:
    won = [1] * wins + [0] * losses
    difference = compare("wins", [1 - each for each in won], won, [1] * len(won))
    relation = f"It {RELATIONS[difference.outcome]} its rivals."
    return f"{relation} {difference.describe_shortage(len(won), 'vote')}".strip()


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the votes that can be read. The file is the user's to edit, and training reports a damaged line."""
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict):
                yield row


def _append_row(path: Path, row: dict[str, Any]) -> None:
    """Append a line to a file, even if an editor has removed the file's final line break."""
    line = json.dumps(row, ensure_ascii=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n"):
        line = "\n" + line
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.write(line + "\n")

"""Have a judge say which of two replies is better: a reward model, or a chat model that is asked in both orders."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..base.errors import UserError
from ..base.files import read_json
from ..base.wording import plural
from ..dataset.records import Conversation
from ..device.settings import DeviceSettings
from ..formats.lookup import locate_config, open_model
from ..model.inference.sampling import Sampling
from ..text.messages import Message, excerpt
from .client import TIMEOUT_SECONDS, is_url, open_teacher
from .reward_model import RewardModel
from .statistics import wins
from .trained_on import read_trained_on

log = logging.getLogger(__name__)

REQUEST = (
    "Here are a conversation and two replies to it. Which reply is better: more correct, more helpful, and closer to "
    'what was asked? Length is no merit. Answer in JSON, with "better" set to "A", "B" or "tie".'
)
SHARE_OF_B = {"A": 0.0, "tie": 0.5, "B": 1.0}
SCHEMA = {
    "type": "object",
    "properties": {"better": {"type": "string", "enum": list(SHARE_OF_B)}},
    "required": ["better"],
    "additionalProperties": False,
}


class Contest(NamedTuple):
    prompt: list[Message]
    first: str
    second: str


class Judge:
    """Creating one checks it. It is loaded only when it is first asked."""

    def __init__(self, name: str, save_dir: Path, hardware: DeviceSettings, api_key: str | None) -> None:
        self.name, self._save_dir, self._hardware, self._api_key = name, save_dir, hardware, api_key
        self._reward_model = None if is_url(name) or _writes_text(name, save_dir) else RewardModel(name, save_dir)
        saved = self._reward_model and self._reward_model.saved
        self.trained_on = read_trained_on(saved.path) if saved else None

    def second_wins(self, contests: Sequence[Contest]) -> list[float]:
        """Return 1 where the second reply is better, 0 where the first is, and a half for a tie."""
        differing = [each for each in contests if each.first.strip() != each.second.strip()]
        found = iter((self._by_score if self._reward_model else self._by_asking)(differing) if differing else ())
        return [next(found) if each.first.strip() != each.second.strip() else 0.5 for each in contests]

    def _by_score(self, contests: Sequence[Contest]) -> list[float]:
        assert self._reward_model
        replies = [(prompt, reply) for prompt, *both in contests for reply in both]
        scores = self._reward_model.score(replies, self._hardware.runtime())
        return wins([second - first for first, second in zip(scores[::2], scores[1::2], strict=True)])

    def _by_asking(self, contests: Sequence[Contest]) -> list[float]:
        """A judge that picks the same position in both orders has given a tie (Zheng et al. 2023)."""
        client = open_teacher(self.name, self._save_dir, self._hardware, self._api_key, TIMEOUT_SECONDS)
        chats = [_question(prompt, *order) for prompt, *both in contests for order in (both, both[::-1])]
        sampling = Sampling(temperature=0, max_new_tokens=32, seed=0)
        replies = [response.message["content"] for response in client.respond(chats, sampling, SCHEMA)]
        verdicts = list(map(_share_of_b, replies))
        if unread := [reply for reply, verdict in zip(replies, verdicts, strict=True) if verdict is None]:
            problem = f"{self.name} gave no verdict in {len(unread):,} of {plural(len(replies), 'reply', 'replies')}"
            if 2 * len(unread) > len(replies):
                raise UserError(f"{problem}, such as {excerpt(unread[0])}. Choose another --judge.")
            log.warning(f"{problem}, which count as ties.")
        shares = [0.5 if verdict is None else verdict for verdict in verdicts]
        return wins([forward - backward for forward, backward in zip(shares[::2], shares[1::2], strict=True)])


def _writes_text(name: str, save_dir: Path) -> bool:
    config = locate_config(name, save_dir)[0] / "config.json"
    if config.is_file():
        return "Classification" not in str(read_json(config).get("architectures"))
    return open_model(name, save_dir).config.task == "text"


def _question(prompt: list[Message], first: str, second: str) -> Conversation:
    """The texts are quoted as JSON, so that a reply cannot pass for a part of the request."""
    turns = [{"role": turn["role"], "content": turn["content"]} for turn in prompt]
    shown = json.dumps({"conversation": turns, "A": first, "B": second}, ensure_ascii=False, indent=1)
    return Conversation([{"role": "user", "content": f"{REQUEST}\n\n{shown}"}])


def _share_of_b(reply: str) -> float | None:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return SHARE_OF_B[json.loads(reply.strip().removeprefix("```json").strip("` \n"))["better"]]
    return None

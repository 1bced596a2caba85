"""Prefill reads prompts into the KV cache: in chunks, several at once, and never what another sequence has read."""

from ..language_model import LanguageModel
from ..runner import ModelRunner
from .completion import Completion

PREFILL_CHUNK = 512  # A long prompt is prefilled this many tokens at a time, which bounds its attention's memory.
PREFILL_TOKENS = 2048  # Short prompts are prefilled together, up to this many tokens.
MIN_CHECKPOINT_TOKENS = 64  # Fewer tokens are read again, which costs less than keeping a copy of the whole row.
# The next turn may write the last tokens of a prompt differently, as it does an empty <think> block. A recurrent state
# cannot be rewound to drop them, so it is kept from this many tokens earlier.
RECURRENT_MARGIN = 16


class Prefiller:
    """`running[i]` owns row i of the KV cache. A prompt's last token is left for the first decoding step."""

    def __init__(self, model: LanguageModel, runner: ModelRunner, running: list[Completion]) -> None:
        self._runtime = model.runtime
        self._runner = runner
        self._running = running
        self.prefix_cache = model.prefix_cache if runner.can_resume else None

    def sources(self) -> dict[int, int]:
        """Return each row that has unread tokens, with the row that computes them. A repeated prompt is read once."""
        running = self._running
        unread = [row for row, completion in enumerate(running) if completion.unread]
        if not unread:
            return {}
        row_of_prompt: dict[tuple[int, ...], int] = {}
        for row in sorted(range(len(running)), key=lambda row: -running[row].cached):
            if self._runner.can_rewind or not running[row].ids:
                row_of_prompt.setdefault(tuple(running[row].prompt), row)
        return {row: row_of_prompt[tuple(running[row].prompt)] for row in unread}

    def longest_rows(self, rows: list[int]) -> list[int]:
        """Return the row that has the most tokens left, and those with nearly as many, which need little padding."""
        rows = sorted(rows, key=lambda row: -self._running[row].unread)
        longest = min(self._running[rows[0]].unread, PREFILL_CHUNK)
        max_rows = PREFILL_TOKENS // self._runtime.round_up(longest)
        return [row for row in rows if 2 * self._running[row].unread > longest][:max_rows]

    def read(self, rows: list[int], max_tokens: int) -> int:
        """Read the next chunk of each row's prompt, in one pass. Return how many tokens were computed."""
        for row in rows:
            self._resume(row)
        chunks = {row: chunk for row in rows if (chunk := _next_chunk(self._running[row], max_tokens))}
        if chunks:
            self._runner.prefill(list(chunks), list(chunks.values()), [self._running[row].cached for row in chunks])
        for row, chunk in chunks.items():
            self._running[row].cached += len(chunk)
            self.keep(row)
        return sum(map(len, chunks.values()))

    def copy_prompt(self, source: int, row: int) -> None:
        completion = self._running[row]
        completion.cached = completion.reused = len(completion.prompt) - 1
        self._runner.copy_row(source, row, completion.cached)

    def keep(self, row: int) -> None:
        """Add the row to the prefix cache, if it has finished or has reached one of its checkpoints."""
        completion = self._running[row]
        if not self.prefix_cache or not (completion.finish or completion.cached in completion.checkpoints):
            return
        length = min(completion.cached, self.prefix_cache.max_bytes // self._runner.cache.bytes_per_token)
        if length == completion.cached or self._runner.can_rewind:
            ids = completion.prompt + completion.ids
            self.prefix_cache.add(ids[:length], self._runner.save_row(row, length))

    def _resume(self, row: int) -> None:
        """Fill the row from the prefix cache if that has more of its prompt, and choose where to keep the row."""
        if not self.prefix_cache:
            return
        completion = self._running[row]
        wanted = completion.prompt[:-1]
        hit = self.prefix_cache.find(wanted)
        if hit and hit.length > completion.cached:
            self._runner.load_row(row, hit.state, hit.length)
            completion.reused += hit.length - completion.cached
            completion.cached = hit.length
        # The prompt is kept before its reply ends, for requests that come meanwhile, and in case the reply is stopped.
        places = {len(wanted)}
        if not self._runner.can_rewind:  # Where two prompts part, as after a system prompt, others are likely to.
            places = {len(wanted) - RECURRENT_MARGIN, self.prefix_cache.shared_length(wanted)}
        completion.checkpoints |= {place for place in places if place - completion.cached >= MIN_CHECKPOINT_TOKENS}


def _next_chunk(completion: Completion, max_tokens: int) -> list[int]:
    """Return the prompt's next tokens, up to its next checkpoint."""
    start = completion.cached
    checkpoints = [place for place in completion.checkpoints if place > start]
    end = min([start + max_tokens, start + completion.unread, *checkpoints])
    return completion.prompt[start:end]

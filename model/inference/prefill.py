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

    def prefill_all(self) -> None:
        """Read every new prompt. One that is repeated is computed once, and then copied."""
        running = self._running
        new_rows = [row for row, completion in enumerate(running) if completion.unread]
        if not new_rows:
            return
        self._runner.reserve(len(running), max(completion.length for completion in running))
        row_of_prompt: dict[tuple[int, ...], int] = {}
        candidates = range(len(running)) if self._runner.can_rewind else new_rows
        for row in sorted(candidates, key=lambda row: -running[row].cached):
            row_of_prompt.setdefault(tuple(running[row].prompt), row)
        sources = {row: row_of_prompt[tuple(running[row].prompt)] for row in new_rows}
        own_rows = [row for row in new_rows if sources[row] == row]
        for row in own_rows:
            self._resume(row)
        while rows := [row for row in own_rows if running[row].unread]:
            self._read_together(sorted(rows, key=lambda row: -running[row].unread))
        for row, source in sources.items():
            if source != row:
                self._copy_prompt(source, row)

    def prefill_chunk(self, row: int, max_tokens: int) -> int:
        """Read some more of one prompt, and return how many tokens were computed."""
        completion = self._running[row]
        for source, other in enumerate(self._running):
            if self._runner.can_rewind and not other.unread and other.prompt == completion.prompt:
                self._copy_prompt(source, row)
                return 0
        self._resume(row)
        start = completion.cached
        if completion.unread:
            self._read([row], max_tokens if self._runner.can_resume else completion.unread)
        return completion.cached - start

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

    def _copy_prompt(self, source: int, row: int) -> None:
        completion = self._running[row]
        completion.cached = len(completion.prompt) - 1
        completion.reused = completion.cached
        self._runner.copy_row(source, row, completion.cached)

    def _read_together(self, rows: list[int]) -> None:
        """Read a chunk of the first row, which has the most tokens left, and of the rows with nearly as many."""
        longest = min(self._running[rows[0]].unread, PREFILL_CHUNK)
        max_rows = PREFILL_TOKENS // self._runtime.round_up(longest)
        self._read([row for row in rows if 2 * self._running[row].unread > longest][:max_rows], longest)

    def _read(self, rows: list[int], max_tokens: int) -> None:
        completions = [self._running[row] for row in rows]
        chunks = [_next_chunk(completion, max_tokens) for completion in completions]
        self._runner.prefill(rows, chunks, [completion.cached for completion in completions])
        for row, completion, chunk in zip(rows, completions, chunks, strict=True):
            completion.cached += len(chunk)
            self.keep(row)


def _next_chunk(completion: Completion, max_tokens: int) -> list[int]:
    """Return the prompt's next tokens, up to its next checkpoint."""
    start = completion.cached
    checkpoints = [place for place in completion.checkpoints if place > start]
    end = min([start + max_tokens, start + completion.unread, *checkpoints])
    return completion.prompt[start:end]

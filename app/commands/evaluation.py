"""`kindling eval` evaluates one or more models on one task, and prints the scores. The tasks are in `eval/`."""

import csv
import json
import logging
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import UserError
from ...base.files import atomic_write, temporary_path
from ...base.settings import Settings, setting
from ...dataset.documents.search.meanings import Meanings
from ...dataset.files.file_types import is_table
from ...dataset.files.paths import find_files, split_weight
from ...dataset.layouts.labels import LABEL_LAYOUT
from ...dataset.reader import Reader
from ...dataset.records import Conversation
from ...dataset.settings import DataSettings, SplitSettings
from ...dataset.starter import starter_eval_set
from ...eval.client import Client, is_url
from ...eval.comparison import put_in_context
from ...eval.episodes.settings import EpisodeSettings
from ...eval.evaluation import Evaluation, TaskSettings
from ...eval.judge import Judge
from ...eval.pairwise import judge_models
from ...eval.search import FaqSearch, NearestRow
from ...eval.statistics import Score
from ...eval.tasks import TASKS
from ...formats.saved_model import SavedModel
from ...model.inference.sampling import Sampling
from ..cli.console import print_table, printable
from ..inference_settings import AssistantSettings, DocumentSettings, LookupSettings, SourceSettings
from .chat import ChatSettings, responder

log = logging.getLogger(__name__)

DATA_FLAGS = {*DataSettings.flags(), "limit", "json"}
REPLY_FLAGS = {*Sampling.flags(), *DocumentSettings.flags()}
MATCH_FLAGS = {*DATA_FLAGS, *REPLY_FLAGS, "held_out", "api_key", "output", "overwrite"}
TASK_FLAGS = {
    None: {*REPLY_FLAGS, "system", "tools", "open_thinking"},
    "bpb": {*DATA_FLAGS, "held_out", "max_seq_len"},
    "choice": DATA_FLAGS - {"system"},
    "match": MATCH_FLAGS,
    "qa": MATCH_FLAGS,
    "math": {*DATA_FLAGS, *Sampling.flags(), "tools", "samples", "prm"},
    "reward": {*DATA_FLAGS, *Sampling.flags(), *EpisodeSettings.flags(), "tools", "output", "overwrite"},
    "judge": {*DATA_FLAGS, *Sampling.flags(), "judge", "api_key", "output", "overwrite"},
    "toolcall": {*DATA_FLAGS, *Sampling.flags(), "api_key"},
    "preference": {*DATA_FLAGS, "held_out", "max_seq_len", "reference"},
    "steps": {*DATA_FLAGS, "held_out", "max_seq_len"},
}
REMOTE_TASKS = [str(task) for task, flags in TASK_FLAGS.items() if "api_key" in flags]
CHAT_PROMPTS = [
    "Who are you?",
    "What is the capital of France?",
    "What is 318 times 27?",
    "Why is the sky blue?",
    "Tell me a story about a fox.",
]
COMPLETION_PROMPTS = ["Once upon a time", "The capital of France is", "She opened the door and"]
MAX_CELL_CHARS = 70
MAX_REPLY_CHARS = 300
JUDGED_SHOWN = 3  # Of the losses, and of the wins.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(Settings):
    TITLE = "Tasks"
    ALIASES = {"load_from": "weight"}

    load_from: tuple[str, ...] = setting(
        ("full_sft",),
        "one or more models to evaluate; --task match, qa, toolcall and judge also take http://HOST/v1#NAME, "
        "and match and qa a table, which is searched",
    )
    task: str | None = setting(
        None, "what to evaluate; without it, show replies to a few sample prompts", choices=(*TASKS, "judge")
    )
    json: bool = setting(False, "print one JSON object for each model, instead of a table")
    output: str | None = setting(None, "match, qa, reward, judge: a .csv or .jsonl file, for each reply with its score")
    overwrite: bool = setting(False, "replace the --output file if it exists")
    open_thinking: bool | None = setting(None, "without --task: start each reply with <think>")
    measuring: TaskSettings = TaskSettings()
    lookup: LookupSettings = LookupSettings()
    search: DocumentSettings = DocumentSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task is None and self.measuring.episodes.environment:
            object.__setattr__(self, "task", "reward")

    def check_flags(self) -> None:
        """Raise `UserError` for a flag that the chosen task would ignore."""
        inapplicable = set.union(*TASK_FLAGS.values()) - TASK_FLAGS[self.task]
        if ignored := self.given().keys() & inapplicable:
            where = f"to --task {self.task}" if self.task else "without a --task"
            raise UserError(f"--{min(ignored)} does not apply {where}. Leave it out.")
        self.search.check_flags(("decline", "embedding_model") if any(map(is_table, self.load_from)) else ())
        if any(split_weight(path)[1] for path in self.measuring.data.data_path):
            raise UserError("A weight in --data_path is for training; evaluation uses all of the data. Leave it out.")
        if self.overwrite and self.output is None:
            raise UserError("--overwrite applies to the file that --output names. Give one, or leave it out.")
        if self.task == "judge" and not (
            self.measuring.judge and self.measuring.data.data_path and len(self.load_from) == 2
        ):
            raise UserError("--task judge needs a --judge, a --data_path of prompts, and two models: --load_from A B")
        if self.measuring.prm and self.measuring.samples == 1:
            raise UserError("--prm picks the best of several replies. Add --samples 8.")

    def open(self, name: str) -> SavedModel | None:
        """Find and check a model. Return None for one at a URL, and for a table."""
        if is_table(name):
            if self.task not in ("match", "qa") or self.search.documents:
                raise UserError(f"Only --task match and qa, with no --documents, can score a search of {name}.")
            find_files([name])
            return None
        if not is_url(name):
            return self.convert(SourceSettings, load_from=name).open()
        if self.task not in REMOTE_TASKS:
            raise UserError(f"Only --task {', '.join(REMOTE_TASKS)} can evaluate a model at a URL, such as {name}.")
        if self.lookup.quantize:
            raise UserError(f"--quantize cannot apply to a model at a URL, such as {name}. Give it to that server.")
        return None


def evaluate(settings: EvalSettings) -> None:
    settings.check_flags()
    for name in settings.load_from:  # Check every name first, so that a typo is reported before any long evaluation.
        settings.open(name)
    if settings.task is None:
        _show_samples(settings)
        return
    output = None if settings.output is None else Path(settings.output).expanduser()
    if output:
        _check_output(output, [file.path for file in settings.measuring.data.files().found], settings.overwrite)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        if settings.task == "judge":
            _judge(settings, Path(temporary), output)
            return
        scores, remarks = _measure(settings, settings.task, Path(temporary))
    if output:
        rows = [{"model": name} | reply._asdict() for name, score in scores.items() for reply in score.replies]
        _write_replies(output, rows)
    if not settings.json:
        _print_tables(scores, remarks)


def _judge(settings: EvalSettings, cache_dir: Path, output: Path | None) -> None:
    """Print the second model's share of wins, and a few of its losses and wins beside the first model's replies."""
    measuring, save_dir = settings.measuring, Path(settings.lookup.save_dir).expanduser()
    judge = Judge(str(measuring.judge), save_dir, measuring.hardware, measuring.api_key)
    first, second = (
        Evaluation(measuring, name, settings.open(name), save_dir, cache_dir) for name in settings.load_from
    )
    fields, conclusion, replies = judge_models(first, second, judge)
    if output:
        _write_replies(output, [reply._asdict() for reply in replies])
    if settings.json:
        print(json.dumps(fields))
        return
    ranked = sorted((reply for reply in replies if reply.first != reply.second), key=lambda reply: reply.second_wins)
    for prompt, *texts, share in dict.fromkeys(ranked[:JUDGED_SHOWN] + ranked[-JUDGED_SHOWN:]):
        print(f"> {_cell(prompt, MAX_REPLY_CHARS)}")
        for name, text, won in zip(settings.load_from, texts, (share == 0, share == 1), strict=True):
            print(f"  {printable(name)}{' (wins)' * won}: {_cell(text, MAX_REPLY_CHARS)}")
    interval = "" if fields["low"] is None else f"{fields['low']:.3f} to {fields['high']:.3f}"
    row = {"model": second.name, "n": f"{fields['n']:,}", "wins": f"{fields['score']:.3f}", "95% interval": interval}
    row |= {"ties": f"{fields['ties']:,}", "wins if the longer reply won": f"{fields['baseline']['score']:.3f}"}
    print_table([row | {"words": " against ".join(f"{fields['words'][each.name]:.1f}" for each in (second, first))}])
    log.info(conclusion)


def _show_samples(settings: EvalSettings) -> None:
    for name in settings.load_from:
        chat = settings.convert(ChatSettings, load_from=name, max_turns=AssistantSettings().max_turns)
        model = chat.model.load(chat.hardware.runtime())
        for prompt in CHAT_PROMPTS if model.lineage.chats else COMPLETION_PROMPTS:
            print(f"\n{name} > {prompt}", flush=True)
            responder(model, chat, [])(prompt)


def _measure(settings: EvalSettings, task: str, cache_dir: Path) -> tuple[dict[str, Score], list[str]]:
    """Return each model's score, and the remarks on them. With --json, print each as soon as it is known."""
    measuring, save_dir = settings.measuring, Path(settings.lookup.save_dir).expanduser()
    if not (has_data := bool(measuring.data.data_path)):
        if not measuring.episodes.environment:
            log.info("No --data_path: using generated starter data that was not trained on.")
        measuring = measuring.updated(data_path=(str(starter_eval_set(cache_dir, TASKS[task].starter_data)),))
    documents = settings.search.open(settings.lookup.save_dir, measuring.hardware)
    if documents:
        documents.index.wait_for_vectors()
    scores, remarks, first = {}, [], None
    for name in settings.load_from:
        log.info(f"Evaluating {name}")
        search = _open_table(settings, name) if is_table(name) else None
        saved, decline = settings.open(name), settings.search.decline
        evaluation = Evaluation(measuring, name, saved, save_dir, cache_dir, documents, search, decline, has_data)
        scores[name] = score = TASKS[task].measure(evaluation)
        context, remark = put_in_context(evaluation, score, first)
        first = first or (evaluation, score)
        remarks.append(remark)
        if settings.json:
            fields = {"task": task, "model": name, "measure": score.name, **score.estimate()}
            print(json.dumps(fields | context | score.extras | score.details), flush=True)
    return scores, remarks


def _open_table(settings: EvalSettings, name: str) -> Client:
    """An FAQ is searched as --documents does it. In a file from `synthesize`, the user's own rows are searched."""
    data, hardware = SplitSettings(data_path=(name,)), settings.measuring.hardware
    reader, rows = Reader(data.files(), data, "sft", quiet=True), []
    with suppress(UserError):  # A search finds the questions and answers under more names than training does.
        rows = [record for record, *_ in reader if isinstance(record, Conversation)]
    if "generated" not in reader.stats.fields and not any(LABEL_LAYOUT in layout for layout in reader.stats.layouts):
        documents = settings.search.updated(documents=(name,)).open(settings.lookup.save_dir, hardware)
        assert documents
        if not any(passage.row for passage in documents.index.passages()):
            raise UserError(f"{name} has no columns of questions and answers, or of texts and labels. Name them so.")
        documents.index.wait_for_vectors()
        return FaqSearch(documents)
    if not rows:
        raise UserError(f"{name} cannot be read. `kindling inspect --data_path {name}` says why.")
    embedder = settings.search.embedder(hardware)
    return NearestRow([row for row in rows if row.rewords is None] or rows, Meanings(embedder) if embedder else None)


def _print_tables(scores: dict[str, Score], remarks: list[str]) -> None:
    """Print a row for each model, the remarks, and then each model's commonest confusions or its scores by field."""
    main_metric = next(iter(scores.values())).name
    extra_metrics = dict.fromkeys(name for score in scores.values() for name in score.extras if name != main_metric)
    rows = []
    for model, score in scores.items():
        interval = "" if score.low is None else f"{score.low:.3f} to {score.high:.3f}"
        extras = {name: f"{score.extras[name]:.3f}" if name in score.extras else "" for name in extra_metrics}
        row = {"model": model, "n": f"{score.n:,}", main_metric: f"{score.score:.3f}", "95% interval": interval}
        rows.append(row | extras)
    print_table(rows)
    for remark in filter(None, remarks):
        log.info(remark)
    for model, score in scores.items():
        fields = [{"field": name, **counts} for name, counts in score.details.get("fields", {}).items()]
        for title, columns, details in (
            ("the commonest confusions", "expected reply count", score.details.get("confusions")),
            ("by field", "field expected predicted precision recall f1", fields),
        ):
            if details:
                print(f"\n{printable(model)}: {title}")
                print_table([{column: _cell(each[column]) for column in columns.split()} for each in details])


def _cell(value: str | float, limit: int = MAX_CELL_CHARS) -> str:
    if not isinstance(value, str):
        return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
    line = printable(" ".join(value.split())).encode(errors="replace").decode()
    return line[: limit - 3] + "..." if len(line) > limit else line or "(empty)"


def _check_output(path: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise an error now, and not after a long evaluation, if the replies cannot be written there."""
    if path.suffix.lower() not in (".csv", ".jsonl") or path.is_dir():
        raise UserError(f"--output {path} must name a .csv or a .jsonl file, such as replies.csv.")
    if path.exists():
        if any(map(path.samefile, inputs)):
            raise UserError(f"--output {path} is part of the data that is evaluated. Choose another file.")
        if not overwrite:
            raise UserError(f"{path} already exists. Choose another --output, or add --overwrite.")
    with temporary_path(path) as probe:
        probe.touch()


def _write_replies(path: Path, rows: Sequence[dict[str, object]]) -> None:
    is_csv = path.suffix.lower() == ".csv"
    encoding = "utf-8-sig" if is_csv else "utf-8"  # Excel takes a file without a byte order mark for a legacy one.
    with atomic_write(path) as draft, draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        if is_csv:
            csv.writer(file).writerows(
                [_as_text_cell(str(cell)) for cell in row] for row in (rows[0], *(row.values() for row in rows))
            )
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    log.info(f"Wrote the replies to {path}")


def _as_text_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Some trim spaces before they look."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) or text.lstrip().startswith(FORMULA_STARTS) else text

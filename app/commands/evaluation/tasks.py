"""The tasks of `kindling eval`. Each loads its data and its model, and passes them to a metric in `eval/`."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, islice
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple, TypeVar

from ....base.errors import UserError
from ....chat.conversation import Assistant
from ....chat.tools import Toolbox, calculate_math
from ....dataset.corpus import Corpus, read_corpus
from ....dataset.files.reader import Reader
from ....dataset.files.stage_detection import detect_stage
from ....dataset.fingerprints import fingerprint
from ....dataset.labeled import likelihood_group, reward_group, step_labels, steps_group
from ....dataset.packing import ChatRows, Part
from ....dataset.records import Choice, Conversation, Problem, Record
from ....dataset.settings import EVALUATION, SplitSettings
from ....dataset.split import held_out_conversations
from ....dataset.starter import exams
from ....dataset.starter.questions import fact
from ....dataset.tokenizing import TokenizedRecord
from ....device.precision import dtype_name
from ....eval.choice import measure_choices
from ....eval.comparing.trivial import Row, by_answers, by_compression, by_length
from ....eval.likelihood import record_totals
from ....eval.match import is_match, match_problem
from ....eval.math_problems import measure_math
from ....eval.remote import RemoteModel, is_url
from ....eval.statistics import Score, proportion, ratio, roc_auc, wins
from ....eval.toolcalls import find_case, local_responder, measure_tool_calls
from ....formats.lineage import Lineage
from ....model.forward import completion_log_probs, forward_in_batches, labeled_scores
from ....model.language_model import LanguageModel
from ....text.messages import excerpt
from ....text.renderer import Renderer
from .comparison import as_row, training_data
from .matching import match_replies
from .settings import EvalSettings

log = logging.getLogger(__name__)

R = TypeVar("R")
T = TypeVar("T")


class Task(NamedTuple):
    measure: Callable[[EvalSettings, str, Path], Score]  # It takes the settings, a model's name and a cache folder.
    starter_data: Callable[[Random], exams.Rows]  # It generates the data to use if there is no --data_path.


class _TestSplit(SplitSettings):
    """Of data that comes in splits, this reads the test split, where `SplitSettings` reads the training one."""

    DEFAULT_SPLITS = EVALUATION


def bits_per_byte(settings: EvalSettings, name: str, cache_dir: Path) -> Score:
    model = settings.load(name)
    stage = detect_stage(settings.data, ("pretrain", "sft"))
    if stage == "sft":
        settings = _with_system(settings, name)
    corpus, part, length = _tokenize(settings, name, model, stage, cache_dir)
    rows = corpus.pack(part, length, seed=0)
    batch_size = max(1, min(8192, model.runtime.capabilities.micro_batch_tokens) // length)
    nats, num_tokens, text_nats, num_bytes = record_totals(model, rows, batch_size).T
    score = ratio("bits_per_byte", text_nats / math.log(2), num_bytes, loss=float(nats.sum() / num_tokens.sum()))
    order = rows.order if isinstance(rows, ChatRows) else None
    texts = [_scored_bytes(record, model) for record in part.records(order)]
    return score.beside(
        part["text_hash"] if order is None else part["text_hash"][order], by_compression(texts, score.counts)
    )


def _scored_bytes(record: TokenizedRecord, model: LanguageModel) -> bytes:
    ids = compress(record.ids, record.loss_mask) if record.loss_mask else record.ids
    return b"".join(model.tokenizer.token_bytes[token] for token in ids)


def choice(settings: EvalSettings, name: str, _: Path) -> Score:
    questions = _read_records(settings, "choice", Choice, lambda question: question, "question")
    positions = [Row(question.prompt, str(question.gold)) for question in questions]
    return measure_choices(settings.load(name), questions).beside(_keys(questions), by_answers([], positions, is_match))


def match(settings: EvalSettings, name: str, _: Path) -> Score:
    whole_data = _with_system(settings, name).updated(limit=None)
    if settings.held_out:
        conversations = held_out_conversations(_recorded_split(whole_data, name))
        problems = [problem for problem in map(match_problem, conversations) if problem]
        if not problems:
            raise UserError("Training holds out none of this data. Give more data, or leave out --held_out.")
    else:
        problems = _read_records(whole_data, "sft", Conversation, match_problem, "final reply to compare")
    if is_url(name):
        return match_replies(settings, name, RemoteModel(name, settings.api_key, settings.task_sampling), problems)
    if settings.hardware.dtype == "auto":  # A large batch computes as training does, so training's precision suits it.
        runtime = settings.hardware.runtime(training_width=settings.source(name).open().config.hidden_size)
        log.info(f"Device: {runtime}")
        settings = settings.updated(dtype=dtype_name(runtime.dtype))
    return match_replies(settings, name, _chat_model(settings, name), problems)


def math_problems(settings: EvalSettings, name: str, _: Path) -> Score:
    settings = _with_system(settings, name)
    problems = _read_records(settings, "grpo", Problem, lambda problem: problem if problem.answers else None, "answer")
    model = _chat_model(settings, name)
    prm = settings.load_helper(settings.prm, "steps") if settings.prm else None
    use_calculator = "calculate_math" in model.lineage.tools if settings.tools is None else settings.tools
    if use_calculator:
        Renderer(model.tokenizer).require_tools()
    toolbox = Toolbox([calculate_math] if use_calculator else [])
    assistant = Assistant(model, settings.task_sampling, toolbox, max_turns=12)
    trivial = by_answers([], list(map(as_row, problems)), is_match)
    return measure_math(assistant, problems, settings.samples, prm).beside(_keys(problems), trivial)


def tool_calls(settings: EvalSettings, name: str, _: Path) -> Score:
    cases = _read_records(_with_system(settings, name), "sft", Conversation, find_case, "tool call")
    if is_url(name):
        score = measure_tool_calls(RemoteModel(name, settings.api_key, settings.task_sampling), cases)
    else:
        score = measure_tool_calls(local_responder(_chat_model(settings, name), settings.task_sampling), cases)
    calls = [Row("", json.dumps(case.expected["function"], sort_keys=True)) for case in cases]
    return score.beside(_keys(Problem(case.prompt.messages, []) for case in cases), by_answers([], calls, is_match))


def preference(settings: EvalSettings, name: str, cache_dir: Path) -> Score:
    """Return how often the chosen reply beats the rejected one, by reward or by a chat model's log-probability."""
    is_reward_model = settings.source(name).open().config.task == "reward"
    if is_reward_model and settings.reference:
        raise UserError(f"{name} is a reward model, which needs no --reference. Leave it out.")
    model = settings.load(name, "reward" if is_reward_model else "text")
    _, part, length = _tokenize(_with_system(settings, name), name, model, "dpo", cache_dir)
    pairs = part.records()
    renderer = Renderer(model.tokenizer)
    if is_reward_model:
        groups = [reward_group(pair, length, renderer) for pair in pairs]
        scores = forward_in_batches(model, groups, labeled_scores)
    else:
        groups = [likelihood_group(pair, length) for pair in pairs]
        scores = forward_in_batches(model, groups, completion_log_probs)
    if settings.reference:
        reference = settings.load_helper(settings.reference)
        if reference.tokenizer.tokens != model.tokenizer.tokens:
            raise UserError(
                f"{name} was trained with another vocabulary than --reference {settings.reference}. "
                "Give the model that its training started from."
            )
        scores = scores - forward_in_batches(reference, groups, completion_log_probs)
    chosen = scores[::2]
    rejected = scores[1::2]
    return proportion("accuracy", wins(chosen - rejected)).beside(part["text_hash"], by_length(pairs))


def steps(settings: EvalSettings, name: str, cache_dir: Path) -> Score:
    """Return how well a process reward model separates correct steps from wrong ones, as the ROC AUC."""
    model = settings.load(name, "steps")
    _, part, length = _tokenize(_with_system(settings, name), name, model, "prm", cache_dir)
    solutions = part.records()
    scores = forward_in_batches(model, [steps_group(solution, length) for solution in solutions], labeled_scores)
    labels = step_labels(solutions, length).bool()
    auc = roc_auc(scores.numpy(), labels.numpy())
    if auc is None:
        raise UserError("The steps have only one class. Give solutions with both correct and wrong steps.")
    auc.extras["accuracy"] = fmean(wins(scores.where(labels, -scores)))
    return auc.beside(part["text_hash"])


def _keys(records: Iterable[Record]) -> list[int]:
    return [fingerprint(record).text_hash for record in records]


def _recorded_split(settings: EvalSettings, name: str) -> SplitSettings:
    """Return the data with the split that the model's run used, which may have been a file of its own."""
    run = training_data(settings, name)
    if run is None:
        return settings.convert(SplitSettings)
    if run.val_path:
        log.info(f"The run of {name} held out {', '.join(run.val_path)}, so that is what is evaluated.")
    return settings.convert(
        SplitSettings, val_path=run.val_path, val_fraction=run.val_fraction, data_version=run.data_version
    )


def _with_system(settings: EvalSettings, name: str) -> EvalSettings:
    """Return the settings with the system prompt that this model gets: that of --system, or else its own."""
    lineage = Lineage() if is_url(name) else settings.source(name).open().lineage
    system = lineage.choose_system(settings.data.system)
    if system and settings.data.system is None:
        log.info(f"Using the model's system prompt: {excerpt(system)}")
    return settings.updated(system=system)


def _chat_model(settings: EvalSettings, name: str) -> LanguageModel:
    model = settings.load(name)
    if not model.lineage.chats:
        raise UserError(
            f"{name} has not been fine-tuned to chat, which this task needs. Run `kindling sft` on it first."
        )
    return model


def _read_records(
    settings: EvalSettings, stage: str, record_type: type[R], to_item: Callable[[R], T | None], required: str
) -> list[T]:
    """Read up to --limit items. A record for which `to_item` returns None is skipped, as having no `required`."""
    reader = Reader(settings.data.files(), settings.data, stage)

    def usable_items() -> Iterator[T]:
        for record, location, _ in reader:
            assert isinstance(record, record_type)
            item = to_item(record)
            if item is None:
                reader.stats.skip(f"skipped for having no {required}", location)
            else:
                yield item

    items = list(islice(usable_items(), settings.limit))
    reader.stats.log_summary(reader.files, reader.stats.findings)
    return items


def _tokenize(
    settings: EvalSettings, name: str, model: LanguageModel, stage: str, cache_dir: Path
) -> tuple[Corpus, Part, int]:
    """Tokenize the data as `stage` would. Return the corpus, the records to evaluate and the sequence length."""
    split = _recorded_split(settings, name) if settings.held_out else settings.convert(_TestSplit, val_fraction=0)
    corpus = read_corpus(split, model.tokenizer, stage, cache_dir)
    length = settings.max_seq_len or min(corpus.default_seq_len(), model.context)
    if length > model.context:
        raise UserError(f"--max_seq_len is {length}, but the model's context is {model.context}. Lower it.")
    part = corpus.held_out if settings.held_out else corpus.train
    part = corpus.cut(part, length).reachable(length).select(slice(settings.limit))
    if findings := [f"{count:,} {what}" for what, count in corpus.findings(length).items() if count]:
        log.warning(f"In the data: {'; '.join(findings)}.")
    if not len(part):
        raise UserError("No record is left to evaluate. Give more data, or a larger --max_seq_len.")
    return corpus, part, length


def _starter_facts(_: Random) -> exams.Rows:
    return ({"prompt": each.text, "response": each.reply} for each in exams.quiz(fact, exams.EVAL_SET_SIZE))


TASKS = {
    "bpb": Task(bits_per_byte, exams.text),
    "choice": Task(choice, exams.choices),
    "match": Task(match, _starter_facts),
    "qa": Task(match, _starter_facts),
    "math": Task(math_problems, exams.problems),
    "toolcall": Task(tool_calls, exams.tool_calls),
    "preference": Task(preference, exams.pairs),
    "steps": Task(steps, exams.solutions),
}

"""The `match` and `qa` tasks ask for each conversation's last reply, and compare it with the one in the data.

For `match` the two have to be equal. For `qa` the reply only has to hold the answer.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random
from statistics import fmean
from typing import Any

from rich.table import Table

from ....base.errors import UserError
from ....base.wording import plural
from ....chat.reply import ReplyParser
from ....dataset.fingerprints import fingerprint
from ....dataset.records import Conversation, Problem
from ....eval.answers import contains_answer, holds_answer, squad_exact_match, squad_f1
from ....eval.comparing.trivial import by_answers
from ....eval.match import MatchScore, answer_kind, is_match, measure_match, reply_limit, reply_text
from ....eval.remote import RemoteModel
from ....eval.statistics import proportion
from ....model.inference.generation import generate
from ....model.language_model import LanguageModel
from ....text.renderer import Renderer
from ...cli.console import printable
from .comparison import as_row, training_rows
from .replies_file import ReplyRow
from .settings import EvalSettings

log = logging.getLogger(__name__)

MAX_CELL_CHARS = 70
QA_SENTENCE_TOKENS = 32  # This is room for the sentence around an answer.


@dataclass(frozen=True)
class MatchResult(MatchScore):
    rows: list[ReplyRow] = field(default_factory=list)

    def details(self) -> dict[str, Any]:
        """Return what --json adds to the metrics."""
        details: dict[str, Any] = {"kind": self.kind}
        if self.kind == "labels":
            details["confusions"] = [
                {"expected": expected, "reply": reply, "count": times} for expected, reply, times in self.confusions
            ]
        if self.kind == "json":
            details["fields"] = {
                name: counts._asdict() | {"precision": counts.precision, "recall": counts.recall, "f1": counts.f1}
                for name, counts in self.fields.items()
            }
        return details

    def details_table(self) -> Table:
        """Return the commonest confusions, or the scores by field. Other kinds of answer give no rows."""
        if self.kind == "labels":
            table = Table("expected", "reply", "count", box=None, pad_edge=False)
            for expected, reply, times in self.confusions:
                table.add_row(_cell(expected), _cell(reply), f"{times:,}")
        else:
            table = Table("field", "expected", "predicted", "precision", "recall", "f1", box=None, pad_edge=False)
            for name, counts in self.fields.items():
                rates = (f"{rate:.3f}" for rate in (counts.precision, counts.recall, counts.f1))
                table.add_row(_cell(name), f"{counts.expected:,}", f"{counts.predicted:,}", *rates)
        return table


def match_replies(
    settings: EvalSettings, name: str, model: LanguageModel | RemoteModel, problems: Sequence[Problem]
) -> MatchResult:
    """Evaluate all of the problems, or a random sample of --limit, since files are often sorted by label."""
    all_answers = [problem.answers[0] for problem in problems]
    is_qa = settings.task == "qa"
    if answer_kind(all_answers) == "text" and not is_qa:
        log.warning("The expected replies are free text, which a good reply seldom equals. --task bpb suits them.")
    if settings.limit and settings.limit < len(problems):
        sample = Random(settings.sampling.seed).sample(range(len(problems)), settings.limit)
        problems = [problems[index] for index in sorted(sample)]
    questions = [problem.question for problem in problems]
    expected = [problem.answers[0] for problem in problems]
    keys = [fingerprint(problem).text_hash for problem in problems]
    is_right = (lambda answer, reply: holds_answer(reply, answer)) if is_qa else is_match
    trivial = by_answers(training_rows(settings, name, keys), list(map(as_row, problems)), is_right)
    problems, extras = _with_passages(settings, model, problems)
    log.info(f"Answering {plural(len(problems), 'prompt')}")
    if isinstance(model, RemoteModel):
        messages = model([Conversation(problem.prompt, problem.tools) for problem in problems])
        replies = [message["content"] for message in messages]
    else:
        replies = _generate_replies(settings, model, problems, all_answers)
    correct = list(map(holds_answer, replies, expected, questions) if is_qa else map(is_match, expected, replies))
    rows = [ReplyRow(name, *row) for row in zip(questions, expected, replies, correct, strict=True)]
    if is_qa:
        score = proportion(
            "holds_answer",
            correct,
            exact_match=fmean(map(squad_exact_match, replies, expected)),
            f1=fmean(map(squad_f1, replies, expected)),
            reply_words=fmean(len(reply.split()) for reply in replies),
        )
    else:
        score = measure_match(expected, replies, all_answers)
    score.extras.update(extras)
    return MatchResult(**vars(score.beside(keys, trivial)), rows=rows)


def _with_passages(
    settings: EvalSettings, model: LanguageModel | RemoteModel, problems: Sequence[Problem]
) -> tuple[Sequence[Problem], dict[str, float]]:
    """Put the passages of --documents into the problems. Also return how often those hold the answer."""
    documents = settings.search.open(settings.lookup.save_dir)
    if not documents:
        return problems, {}
    local_model = model if isinstance(model, LanguageModel) else None
    grounded = []
    found = []
    for problem in problems:
        prompt, passages = documents.ground(
            problem.prompt, local_model, settings.sampling.max_new_tokens, problem.tools
        )
        grounded.append(replace(problem, prompt=prompt))
        found.append(any(contains_answer(passage.with_heading, problem.answers[0]) for passage in passages))
    return grounded, {"answer_in_passages": fmean(found)}


def _generate_replies(
    settings: EvalSettings, model: LanguageModel, problems: Sequence[Problem], all_answers: Sequence[str]
) -> list[str]:
    """Return the reply to each problem. One that is too long for the model gets an empty reply, which is wrong."""
    renderer = Renderer(model.tokenizer)
    if any(problem.tools for problem in problems):
        renderer.require_tools()
    examples = renderer.encode([renderer.prompt_spans(problem.prompt, problem.tools) for problem in problems])
    prompts = {index: ids for index, (ids, _) in enumerate(examples) if len(ids) < model.context}
    no_room = f"no room for a reply in the model's context of {model.context:,} tokens"
    if not prompts:
        raise UserError(f"Every prompt leaves {no_room}. Shorten them, or the system prompt.")
    if too_long := len(problems) - len(prompts):
        log.warning(f"Counted as wrong: {plural(too_long, 'prompt')} with {no_room}.")

    sampling = settings.task_sampling
    needed = reply_limit(model.tokenizer, all_answers)
    if "max_new_tokens" not in settings.given():
        sampling = replace(sampling, max_new_tokens=needed + (QA_SENTENCE_TOKENS if settings.task == "qa" else 0))
    completions = generate(model, list(prompts.values()), sampling, labels=True)
    if cut_off := [completion for completion in completions if completion.finish == "length"]:
        has_reasoning = any(
            ReplyParser.after(model.tokenizer, completion.prompt).parse(completion.text).reasoning
            for completion in cut_off
        )
        notice = f"Cut off at {plural(sampling.max_new_tokens, 'token')}: {plural(len(cut_off), 'reply', 'replies')}"
        if has_reasoning or sampling.max_new_tokens < needed:
            log.warning(f"{notice}. That may lower the score. Raise --max_new_tokens.")
        else:
            log.info(f"{notice}, longer than any expected one.")
    replies = {index: reply_text(model, completion) for index, completion in zip(prompts, completions, strict=True)}
    return [replies.get(index, "") for index in range(len(problems))]


def _cell(text: str) -> str:
    line = printable(" ".join(text.split())).encode(errors="replace").decode()
    return line[: MAX_CELL_CHARS - 3] + "..." if len(line) > MAX_CELL_CHARS else line or "(empty)"

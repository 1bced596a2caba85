"""The tasks of `kindling eval`. Each scores one model, and the trivial methods on the same records."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from random import Random
from statistics import fmean
from typing import NamedTuple

from ..base.errors import UserError
from ..base.wording import plural
from ..chat.conversation import Assistant
from ..chat.tools import Toolbox, calculate_math
from ..dataset.fingerprints import fingerprint
from ..dataset.labeled import likelihood_group, reward_group, step_labels, steps_group
from ..dataset.packing import ChatRows
from ..dataset.reader import detect_stage
from ..dataset.records import Choice, Conversation, Problem, Record
from ..dataset.split import held_out_conversations
from ..dataset.starter import exams
from ..dataset.starter.questions import fact
from ..device.precision import dtype_name
from ..model.forward import completion_log_probs, forward_in_batches, labeled_scores
from ..text.renderer import Renderer
from .answers import contains_answer, holds_answer, squad_exact_match, squad_f1
from .choice import measure_choices
from .evaluation import Evaluation
from .likelihood import record_totals
from .match import answer_kind, is_match, match_problem, measure_match, reply_limit
from .math_problems import measure_math
from .playing import measure_rewards
from .statistics import Score, ScoredReply, proportion, ratio, roc_auc, wins
from .toolcalls import find_case, measure_tool_calls
from .trivial import Row, by_answers, by_compression, by_length, problem_row

log = logging.getLogger(__name__)

QA_SENTENCE_TOKENS = 32  # This is room for the sentence around an answer.


def bits_per_byte(evaluation: Evaluation) -> Score:
    model = evaluation.load()
    corpus, part, length = evaluation.tokenize(model, detect_stage(evaluation.settings.data, ("pretrain", "sft")))
    rows = corpus.pack(part, length, seed=0)
    batch_size = max(1, min(8192, model.runtime.capabilities.micro_batch_tokens) // length)
    nats, num_tokens, text_nats, num_bytes = record_totals(model, rows, batch_size).T
    score = ratio("bits_per_byte", text_nats / math.log(2), num_bytes, loss=float(nats.sum() / num_tokens.sum()))
    order = rows.order if isinstance(rows, ChatRows) else None
    scored_ids = (compress(each.ids, each.loss_mask) if each.loss_mask else each.ids for each in part.records(order))
    texts = [b"".join(model.tokenizer.token_bytes[token] for token in ids) for ids in scored_ids]
    keys = part["text_hash"] if order is None else part["text_hash"][order]
    return score.beside(keys, by_compression(texts, score.counts))


def choice(evaluation: Evaluation) -> Score:
    questions = evaluation.read("choice", Choice, lambda question: question, "question")
    positions = [Row(question.prompt, str(question.gold)) for question in questions]
    return measure_choices(evaluation.load(), questions).beside(_keys(questions), by_answers([], positions, is_match))


def match(evaluation: Evaluation, is_qa: bool = False) -> Score:
    """Ask for each conversation's last reply. It has to equal the one in the data, or for `qa` only to hold it."""
    problems, all_answers = _sample_problems(evaluation)
    if answer_kind(all_answers) == "text" and not (is_qa or (evaluation.saved and evaluation.saved.lineage.is_greedy)):
        log.warning("The expected replies are free text, which a good reply seldom equals. See f1, or use --task bpb.")
    rows, keys = list(map(problem_row, problems)), _keys(problems)
    questions, expected = zip(*rows, strict=True)
    is_right = (lambda answer, reply: holds_answer(reply, answer)) if is_qa else is_match
    taught = evaluation.training_rows(keys)
    trivial = by_answers(taught, rows, is_right)
    replies, quoted, extras = _answer(evaluation, problems, all_answers, QA_SENTENCE_TOKENS if is_qa else 0)
    if is_qa:
        # A stored answer is the user's own text, so its length, or an "or" in it, is no hedging by the model.
        if evaluation.search or (evaluation.saved and evaluation.saved.lineage.is_greedy):
            quoted |= set(replies) if evaluation.search else {row.answer for row in taught}
        correct = [
            contains_answer(reply, answer) if reply in quoted else holds_answer(reply, answer, question)
            for reply, answer, question in zip(replies, expected, questions, strict=True)
        ]
        score = proportion(
            "holds_answer",
            correct,
            exact_match=fmean(map(squad_exact_match, replies, expected)),
            f1=fmean(map(squad_f1, replies, expected)),
            reply_words=fmean(len(reply.split()) for reply in replies),
        )
        score.details["kind"] = "short"
    else:
        score = measure_match(expected, replies, all_answers)
        if score.details["kind"] == "text":
            extras["f1"] = fmean(map(squad_f1, replies, expected))
    is_uncovered = [answer == evaluation.decline for answer in expected]
    if any(is_uncovered) and not all(is_uncovered):
        extras["of_covered"] = fmean(compress(score.totals, (not each for each in is_uncovered)))
        extras["of_uncovered"] = fmean(compress(score.totals, is_uncovered))
    score.extras.update(extras)
    score.replies.extend(map(ScoredReply, questions, expected, replies, map(bool, score.totals)))
    return score.beside(keys, trivial)


def _sample_problems(evaluation: Evaluation) -> tuple[Sequence[Problem], list[str]]:
    """Return --limit problems and the whole data's answers. They are drawn at random, as files are often sorted."""
    settings = evaluation.settings
    if settings.held_out:
        problems = list(filter(None, map(match_problem, held_out_conversations(evaluation.recorded_split("sft")))))
        if not problems:
            raise UserError("Training holds out none of this data. Give more data, or leave out --held_out.")
    else:
        problems = evaluation.read("sft", Conversation, match_problem, "final reply to compare", whole=True)
    sample = Random(settings.sampling.seed).sample(
        range(len(problems)), min(len(problems), settings.limit or len(problems))
    )
    return [problems[index] for index in sorted(sample)], [problem.answers[0] for problem in problems]


def _answer(
    evaluation: Evaluation, problems: Sequence[Problem], all_answers: Sequence[str], extra_tokens: int
) -> tuple[list[str], set[str], dict[str, float]]:
    """Return each problem's reply. With --documents, also return the stored answers among those, and some figures."""
    settings, sampling, documents = evaluation.settings, evaluation.sampling, evaluation.documents
    if evaluation.saved and settings.hardware.dtype == "auto":
        # A large batch computes as training does, so training's precision suits it.
        runtime = settings.hardware.runtime(training_width=evaluation.saved.config.hidden_size)
        log.info(f"Device: {runtime}")
        evaluation = replace(evaluation, settings=settings.updated(dtype=dtype_name(runtime.dtype)))
    client = evaluation.client()
    chats, found = [], []
    given: list[str | None] = []  # The replies that the documents give by themselves.
    for problem in problems:
        prompt, reply = problem.prompt, None
        if documents:
            any_text = not (client.model and client.model.lineage.labels)
            grounded = documents.ground(prompt, client.model, sampling.max_new_tokens, problem.tools, any_text)
            prompt, passages, reply = grounded
            found.append(any(contains_answer(passage.with_heading, problem.answers[0]) for passage in passages))
        given.append(reply)
        if reply is None:
            chats.append(Conversation(prompt, problem.tools))
    needed = reply_limit(client.model.tokenizer, all_answers) if client.model else None
    if needed and "max_new_tokens" not in sampling.given():
        sampling = replace(sampling, max_new_tokens=needed + extra_tokens)
    log.info(f"Answering {plural(len(problems), 'prompt')}")
    written = iter(client.ask(chats, sampling, needed) if chats else ())
    replies = [reply or next(written)["content"] for reply in given]
    if not documents:
        return replies, set(), {}
    quoted = {reply for reply in given if reply and reply != documents.decline}
    return (
        replies,
        quoted,
        {"answer_in_passages": fmean(found), "declined": given.count(documents.decline) / len(given)},
    )


def math_problems(evaluation: Evaluation) -> Score:
    settings = evaluation.settings
    problems = evaluation.read("grpo", Problem, lambda problem: problem if problem.answers else None, "answer")
    model = evaluation.load_chat_model()
    prm = evaluation.load_other(settings.prm, "steps") if settings.prm else None
    use_calculator = "calculate_math" in model.lineage.tools if settings.tools is None else settings.tools
    if use_calculator:
        Renderer(model.tokenizer).require_tools()
    assistant = Assistant(model, evaluation.sampling, Toolbox([calculate_math] if use_calculator else []), max_turns=12)
    trivial = by_answers([], list(map(problem_row, problems)), is_match)
    return measure_math(assistant, problems, settings.samples, prm).beside(_keys(problems), trivial)


def tool_calls(evaluation: Evaluation) -> Score:
    cases = evaluation.read("sft", Conversation, find_case, "tool call")
    score = measure_tool_calls(evaluation.client(), evaluation.sampling, cases)
    calls = [Row("", json.dumps(case.expected["function"], sort_keys=True)) for case in cases]
    return score.beside(_keys(Problem(case.prompt.messages, []) for case in cases), by_answers([], calls, is_match))


def preference(evaluation: Evaluation) -> Score:
    """Return how often the chosen reply beats the rejected one, by reward or by a chat model's log-probability."""
    name, reference_name = evaluation.name, evaluation.settings.reference
    is_reward_model = evaluation.saved and evaluation.saved.config.task == "reward"
    if is_reward_model and reference_name:
        raise UserError(f"{name} is a reward model, which needs no --reference. Leave it out.")
    model = evaluation.load("reward" if is_reward_model else "text")
    _, part, length = evaluation.tokenize(model, "dpo")
    pairs = part.records()
    renderer = Renderer(model.tokenizer)
    if is_reward_model:
        groups = [reward_group(pair, length, renderer) for pair in pairs]
        scores = forward_in_batches(model, groups, labeled_scores)
    else:
        groups = [likelihood_group(pair, length) for pair in pairs]
        scores = forward_in_batches(model, groups, completion_log_probs)
    if reference_name:
        reference = evaluation.load_other(reference_name)
        if reference.tokenizer.tokens != model.tokenizer.tokens:
            raise UserError(
                f"{name} was trained with another vocabulary than --reference {reference_name}. "
                "Give the model that its training started from."
            )
        scores = scores - forward_in_batches(reference, groups, completion_log_probs)
    chosen, rejected = scores[::2], scores[1::2]
    return proportion("accuracy", wins(chosen - rejected)).beside(part["text_hash"], by_length(pairs))


def steps(evaluation: Evaluation) -> Score:
    """Return how well a process reward model separates correct steps from wrong ones, as the ROC AUC."""
    model = evaluation.load("steps")
    _, part, length = evaluation.tokenize(model, "prm")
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


def _starter_facts(_: Random) -> exams.Rows:
    return ({"prompt": each.text, "response": each.reply} for each in exams.quiz(fact, exams.EVAL_SET_SIZE))


class Task(NamedTuple):
    measure: Callable[[Evaluation], Score]
    starter_data: Callable[[Random], exams.Rows]  # It generates the data to use if there is no --data_path.


TASKS = {
    "bpb": Task(bits_per_byte, exams.text),
    "choice": Task(choice, exams.choices),
    "match": Task(match, _starter_facts),
    "qa": Task(partial(match, is_qa=True), _starter_facts),
    "math": Task(math_problems, exams.problems),
    "reward": Task(measure_rewards, exams.readings),
    "toolcall": Task(tool_calls, exams.tool_calls),
    "preference": Task(preference, exams.pairs),
    "steps": Task(steps, exams.solutions),
}

"""Ask a model starter questions that it was not trained on, and check its answers."""

from collections.abc import Sequence

from ..chat.conversation import Assistant, Exchange
from ..chat.tools import Toolbox, calculate_math
from ..dataset.starter.questions import Question
from ..model.inference.sampling import Sampling
from ..model.language_model import LanguageModel


def answer_questions(model: LanguageModel, questions: Sequence[Question]) -> list[Exchange]:
    """Answer each question with greedy decoding, and with the calculator available."""
    assistant = Assistant(model, Sampling(temperature=0, max_new_tokens=96), Toolbox([calculate_math]))
    return assistant.answer_all([[{"role": "user", "content": question.text}] for question in questions])


def is_correct(question: Question, answer: Exchange) -> bool:
    """Return whether the reply is exactly the expected one, and any arithmetic was done with the calculator."""
    used_calculator = {"role": "tool", "content": question.answer} in answer.messages
    return answer.text == question.reply and (used_calculator or question.expression is None)

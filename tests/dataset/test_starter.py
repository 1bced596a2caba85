import json
from random import Random

from kindling.chat.tools import Toolbox, calculate_math
from kindling.dataset.starter import QUIZ_KINDS, starter_chats
from kindling.dataset.starter.conversations import conversation
from kindling.dataset.starter.exams import quiz
from kindling.text.messages import CALCULATOR
from support import read_rows


def test_no_quiz_question_is_trained_on(tmp_path):
    def plain(text):
        return text.lower().rstrip("?.!")

    rows = read_rows(starter_chats(tmp_path))
    trained = {plain(turn["content"]) for row in rows for turn in row["messages"] if turn["role"] == "user"}
    assert "what is the capital of" in json.dumps(sorted(trained))
    for kind in QUIZ_KINDS.values():
        asked = {plain(question.text) for question in quiz(kind, 200)}
        assert len(asked) > 50
        assert not asked & trained


def test_the_starter_data_teaches_the_real_calculator():
    toolbox, rng, calls = Toolbox([calculate_math]), Random(0), 0
    assert toolbox.schemas == [CALCULATOR]
    for messages in (conversation(rng).messages for _ in range(500)):
        for index, message in enumerate(messages):
            for call in message.get("tool_calls", []):
                assert toolbox.run(call) == messages[index + 1]["content"]
                calls += 1
    assert calls > 200

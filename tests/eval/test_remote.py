"""A served model that thinks is scored as a local one is."""

import json
from pathlib import Path

import pytest

from kindling.eval.client import PassingFailure, RemoteClient
from support import kindling, write_rows


@pytest.mark.parametrize(
    ("message", "finish_reason", "score"),
    [
        ({"content": None, "reasoning_content": "It may be Paris"}, "length", 0),
        ({"content": "<think>Paris"}, "length", 0),
        ({"content": "<think>Rome, Bonn or Bern?</think>\n\nParis"}, "stop", 1),
    ],
)
def test_thinking_is_not_scored_and_replies_that_it_used_up_are_counted(message, finish_reason, score, monkeypatch):
    response = {"choices": [{"message": message, "finish_reason": finish_reason}]}
    monkeypatch.setattr(RemoteClient, "_call_once", lambda *_: response)
    rows = write_rows(Path("q.jsonl"), [{"question": f"Capital {number}?", "answer": "Paris"} for number in range(3)])
    outcome = kindling("eval --json", task="qa", load_from="http://stand-in.invalid/v1#m", data_path=rows)
    assert json.loads(outcome.out)["score"] == score
    for words in ("3 replies, 3 of them with no answer yet", "Raise --max_new_tokens"):
        assert (words in outcome.err) == (finish_reason == "length")


def test_a_busy_server_is_asked_again_and_is_sent_no_empty_list_of_tools(monkeypatch):
    requests = []

    def call_once(client, route, body):
        requests.append(body)
        if len(requests) == 1:
            raise PassingFailure("It answered 429.", retry_after="0")
        return {"choices": [{"message": {"content": "Paris"}}]}

    monkeypatch.setattr(RemoteClient, "_call_once", call_once)
    rows = write_rows(Path("q.jsonl"), [{"question": "Capital?", "answer": "Paris"}])
    outcome = kindling("eval --json", task="qa", load_from="http://stand-in.invalid/v1#m", data_path=rows)
    assert (json.loads(outcome.out)["score"], ["tools" in body for body in requests]) == (1, [False, False])

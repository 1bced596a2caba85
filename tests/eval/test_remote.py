"""A served model that thinks is scored as a local one is."""

import json
from pathlib import Path

import pytest

from kindling.dataset.records import Conversation
from kindling.eval.client import BadRequest, PassingFailure, RemoteClient, is_url
from kindling.model import Sampling
from support import exchange, kindling, write_rows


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


def test_thinking_is_turned_off_in_the_words_that_the_server_takes(monkeypatch):
    requests = []

    def call_once(client, route, body):
        requests.append(body)
        if "chat_template_kwargs" in body:
            raise BadRequest("Unknown parameter: 'chat_template_kwargs'.")
        if "max_tokens" in body:
            raise BadRequest("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        if body["temperature"] == 2:
            raise BadRequest("The temperature is too high.")
        return {"choices": [{"message": {"content": "{}"}}]}

    monkeypatch.setattr(RemoteClient, "_call_once", call_once)
    client, chats = RemoteClient("http://stand-in.invalid/v1#m", None), [Conversation(exchange("?"))]
    for _ in range(2):
        assert len(list(client.respond(chats, Sampling(), {"type": "object"}))) == 1
    assert len(requests) == 4 and requests[-1]["reasoning_effort"] == "none" and requests[-1]["max_completion_tokens"]
    with pytest.raises(BadRequest, match="too high"):
        list(client.respond(chats, Sampling(temperature=2)))


def test_a_models_page_is_no_server():
    assert is_url("https://router.huggingface.co/v1#a/b") and not is_url("https://huggingface.co/a/b")

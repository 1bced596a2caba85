"""`kindling eval --task judge`. The models and the chat judge are a stand-in server, which goes by their names."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from kindling.device.settings import DeviceSettings
from kindling.eval.judge import REQUEST, Contest, Judge
from kindling.eval.reward_model import score_replies
from kindling.model.loading import save
from support import exchange, kindling, random_model, read_rows, refusal, write_rows


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name, asked = request["model"], request["messages"][-1]["content"]
        if name in ("fair", "biased"):
            shown = json.loads(asked.removeprefix(REQUEST))
            reply = json.dumps({"better": "B" if name == "fair" and "please" in shown["B"] else "A"})
        else:  # The polite model is like the plain one for every fourth prompt.
            reply = "Sit down, please." if name == "polite" and int(asked.split()[-1]) % 4 else "Sit."
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    pairs = [{"prompt": f"Seat {number}", "chosen": "Do, please.", "rejected": "No."} for number in range(40)]
    write_rows(Path("pairs.jsonl"), pairs)
    write_rows(Path("prompts.jsonl"), [{"prompt": pair["prompt"]} for pair in pairs])

    def flags(judge, models=("plain", "polite"), data="pairs.jsonl"):
        url = f"http://127.0.0.1:{server.server_port}/v1#"
        return {"task": "judge", "judge": url + judge, "load_from": [url + name for name in models], "data_path": data}

    yield flags
    server.shutdown()
    server.server_close()


def judged(**flags):
    return json.loads(kindling("eval --json", **flags).out)


def test_the_score_is_the_second_models_share_of_wins_with_a_tie_as_half(served):
    found = judged(**served("fair"), output="replies.jsonl")
    assert (found["score"], found["ties"], found["outcome"]) == (0.875, 10, "improved")
    assert 0.5 < found["low"] < 0.875 < found["high"] <= 1
    assert found["agreement"]["score"] == 1 and list(found["words"].values()) == [1, 2.5]
    row = {"prompt": "Seat 1", "first": "Sit.", "second": "Sit down, please.", "second_wins": 1}
    assert read_rows(Path("replies.jsonl"))[1] == row
    assert judged(**served("fair", ("polite", "plain")))["outcome"] == "worse"


def test_a_judge_that_goes_by_position_gives_ties_and_no_conclusion(served):
    found = judged(**served("biased"))
    assert (found["score"], found["agreement"]["score"], found["outcome"]) == (0.5, 0.5, "not_measured")
    said = kindling("eval", **served("biased")).err
    assert said.index("The judge agrees with 50%") < said.index("is answering") < said.index("No conclusion")


def test_replies_are_shown_side_by_side_and_an_unchecked_judge_is_called_so(served):
    said = kindling("eval", **served("fair", data="prompts.jsonl"), limit=8)
    assert "#plain: Sit.\n" in said.out and "#polite (wins): Sit down, please." in said.out
    assert "The judge itself was not checked" in said.err


def test_what_cannot_be_judged_is_refused(served):
    assert "gave no verdict" in refusal(
        "eval", **served("plain", data="prompts.jsonl") | {"judge": served("x")["judge"]}
    )
    assert "two models" in refusal("eval", **served("fair", ["plain"]))


def test_a_reward_model_judges_by_its_scores_and_a_chat_model_by_its_words(parrot, tmp_path):
    model = random_model(task="reward")
    save(model, tmp_path / "scorer")
    contests = [Contest(exchange("Hi"), *order) for order in (("Yes", "Go away"), ("Go away", "Yes"), ("Yes", "Yes"))]
    yes, away = score_replies(model, [(exchange("Hi"), "Yes"), (exchange("Hi"), "Go away")])
    assert Judge("scorer", tmp_path, DeviceSettings(), None).second_wins(contests) == [away > yes, yes > away, 0.5]
    forward, backward, same = Judge(str(parrot), tmp_path, DeviceSettings(), None).second_wins(contests)
    assert forward + backward == 1 and same == 0.5


def test_prompts_that_a_model_was_trained_on_are_left_out(tuned, parrot, files, served):
    flags = served("biased") | {"load_from": [tuned, parrot], "data_path": [files / "chats.jsonl", "prompts.jsonl"]}
    found = judged(**flags, max_new_tokens=4)
    assert (
        found["trained_on"] > 0 and 40 <= found["n"] <= 40 + len(read_rows(files / "chats.jsonl")) - found["trained_on"]
    )

import json
import shutil
import socket

import pytest
import torch
from huggingface_hub import constants

from kindling.model import load
from support import kindling, logits, random_ids, read_run, refusal


@pytest.fixture
def empty_hub(hub, tmp_path, monkeypatch):
    """The stand-in, for commands in this process. No other address can be reached."""
    resolve = socket.getaddrinfo

    def only_the_stand_in(host, port, *arguments, **options):
        assert (host, port) == hub.server_address
        return resolve(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "writer")
    hub.exists = False
    return hub


@pytest.fixture
def push(tuned, empty_hub):
    return {"load_from": tuned, "output": "mine", "push_to_hub": "someone/name"}


def test_a_pushed_folder_is_private_whole_and_loads(push, empty_hub, tmp_path):
    assert "someone/name, which is private" in kindling("export", **push).err
    assert (empty_hub.private, empty_hub.commits) == (True, 1)
    assert empty_hub.files == {path.name: path.read_bytes() for path in (tmp_path / "mine").iterdir()}
    assert torch.equal(logits(load("mine"), random_ids()), logits(load(push["load_from"]), random_ids()))


@pytest.mark.parametrize("output", ["made/folder", "made/model.gguf"])
def test_nothing_of_the_training_data_leaves(output, push, empty_hub, tmp_path):
    private = shutil.copytree(push["load_from"], tmp_path / "private")
    assert (private / "data_sample.jsonl").exists()
    for name in ("data_sample.jsonl", "trained_on.npy"):
        (private / name).write_text("CONFIDENTIAL")
    by_record = {"records": [{"reply": "CONFIDENTIAL", "score": 1}]}
    (private / "run.json").write_text(json.dumps(read_run(private) | by_record | {"verdict": by_record}))
    kindling("export", **push | {"load_from": private, "output": output, "verify": 0})
    written = [path.read_bytes() for path in (tmp_path / "made").rglob("*") if path.is_file()]
    assert len(written) == len(empty_hub.files) > 1
    assert not any(b"CONFIDENTIAL" in content for content in [*written, *empty_hub.files.values()])


def test_a_gguf_file_is_published_only_when_asked_and_other_precisions_join_it(push, empty_hub, tmp_path):
    push |= {"verify": 0, "private": 0, "push_to_hub": "team/name"}
    del push["output"]
    kindling("export", **push)
    kindling("export", **push, quant="f16")
    assert not empty_hub.private
    assert empty_hub.files == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert len([name for name in empty_hub.files if name.endswith(".gguf")]) == 2


def test_overwriting_removes_the_old_model_and_uploads_none_of_the_users_files(push, empty_hub, tmp_path):
    kindling("export", **push)
    (tmp_path / "mine/diary.txt").write_text("Not for the Hub.")
    empty_hub.files |= {"model-00001-of-00002.safetensors": b"old", "LICENSE": b"mine"}
    assert "already has" in refusal("export", **push | {"output": "other"})
    kindling("export", **push, overwrite=1)
    assert {"diary.txt", "model-00001-of-00002.safetensors", "LICENSE"} & empty_hub.files.keys() == {"LICENSE"}


def test_a_repository_keeps_its_own_model_card(push, empty_hub):
    empty_hub.exists, empty_hub.private, empty_hub.files = True, True, {"README.md": b"My words."}
    kindling("export", **push)
    assert empty_hub.files["README.md"] == b"My words."
    assert "config.json" in empty_hub.files


@pytest.mark.parametrize(
    ("token", "flags", "state", "message"),
    [
        ("", {}, {}, "hf auth login"),
        ("expired", {}, {}, "status 401"),
        ("reader", {}, {}, "may only read"),
        ("writer", {"push_to_hub": "name"}, {}, "Give owner/name"),
        ("writer", {"push_to_hub": "someone/a b"}, {}, "Give owner/name"),
        ("writer", {"push_to_hub": "stranger/name"}, {}, "someone, team"),
        ("writer", {}, {"exists": True}, "is public"),
        ("writer", {"private": 0}, {"exists": True, "private": True}, "is private"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_export(
    token, flags, state, message, push, empty_hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", token)
    vars(empty_hub).update(state)
    assert message in refusal("export", **push | flags)
    assert not (tmp_path / "mine").exists()
    assert not empty_hub.commits


def test_a_failed_upload_keeps_the_export(push, empty_hub, tmp_path):
    empty_hub.commit_status = 403
    assert "The export is in mine" in refusal("export", **push)
    assert (tmp_path / "mine/config.json").is_file()
    assert not empty_hub.files
    empty_hub.close()
    assert "connection to Hugging Face failed" in refusal("export", **push, overwrite=1)


def test_private_needs_a_repository(tuned):
    assert "--private is for --push_to_hub" in refusal("export", load_from=tuned, private=1)

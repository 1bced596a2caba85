"""What users have stored must go on opening. `stored/vN` was written in format N, and is never written again.

For a new format, run this file: it adds that format's folder.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kindling.app.api import chat
from kindling.formats.run import FORMAT_VERSION, read_training_run
from kindling.model import load
from support import exchange, interrupted, kindling, logits, read_rows, read_run, refusal, stories, write_rows

STORED = Path(__file__).parent / "stored"
MODELS = ("full_sft", "lora", "reward", "stopped/checkpoints/step-000000003")
RECIPE = """data_path = "chats.jsonl"

[sft]
from_weight = "none"
hidden_size = 16
num_hidden_layers = 1
vocab_size = 280
max_steps = 60

[lora]
lora_rank = 2
max_steps = 5

[reward]
data_path = "pairs.jsonl"
max_steps = 5

[export]
verify = false
"""


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    shutil.copytree(STORED / f"v{request.param}", tmp_path, dirs_exist_ok=True)
    return load_file("expected.safetensors")


def outputs(name):
    model, ids = load(f"runs/{name}"), torch.arange(8, 16)[None]
    if name == "reward":
        return model.backbone.scores(model.backbone(ids).hidden).detach()
    return logits(model, ids)[0, -1]


def resumed():
    kindling("sft", save_dir="runs", save_weight="stopped", from_resume=1)
    return torch.tensor([row["loss"] for row in read_rows(Path("runs/stopped/metrics.jsonl"))])


@pytest.mark.parametrize("name", MODELS)
def test_each_model_computes_what_it_did(name, stored):
    torch.testing.assert_close(outputs(name), stored[name], atol=1e-4, rtol=0)


def test_the_checkpoint_resumes_to_the_same_losses(stored):
    torch.testing.assert_close(resumed(), stored["losses"], atol=1e-4, rtol=0)


def test_the_run_files_are_reported_and_the_recipe_is_known_to_be_done(stored):
    kindling("report runs")
    assert all(name in Path("runs/report.html").read_text(encoding="utf-8") for name in ("full_sft", "lora", "stopped"))
    assert kindling("quickstart", config="recipe.toml", save_dir="runs").err.count("Done before") == 4
    assert chat(load("runs/lora"), "Hello", max_new_tokens=2).messages[-1]["role"] == "assistant"


@pytest.mark.parametrize("name", MODELS)
def test_a_newer_format_is_refused(name, stored):
    path = Path(f"runs/{name}/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    assert "Upgrade Kindling" in refusal("export", load_from=path.parent, format="transformers")


def store(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    os.environ["KINDLING_DEVICE"] = "cpu"
    chats = [exchange(text[:20], text[20:50]) for text in stories(8)]
    write_rows(Path("chats.jsonl"), [{"messages": turns} for turns in chats])
    write_rows(
        Path("pairs.jsonl"), [{"prompt": a["content"], "chosen": b["content"], "rejected": "No."} for a, b in chats]
    )
    Path("recipe.toml").write_text(RECIPE)
    kindling("quickstart", config="recipe.toml", save_dir="runs")
    flags = {"data_path": "chats.jsonl", "from_weight": "full_sft", "max_steps": 8, "log_interval": 1}
    interrupted(pytest.MonkeyPatch(), "sft", 3, **flags, save_dir="runs", save_weight="stopped")
    for extra in (*Path("runs").glob("[!s]*/checkpoints"), *Path("runs").glob(".*")):
        shutil.rmtree(extra) if extra.is_dir() else extra.unlink()
    config = Path("runs/lora/adapter_config.json")  # It names its base by an absolute path, which is then out of date.
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/moved/full_sft"}, indent=2)
    )

    os.chdir(shutil.copytree(folder, Path(tempfile.mkdtemp(), "copy")))
    save_file({name: outputs(name) for name in MODELS} | {"losses": resumed()}, folder / "expected.safetensors")


if __name__ == "__main__":
    store(STORED.resolve() / f"v{FORMAT_VERSION}")


def test_a_run_from_before_splits_were_known_resumes_on_all_of_them(pretraining, tmp_path):
    (tmp_path / "data").mkdir()
    for seed, name in enumerate(("train", "valid", "test")):
        write_rows(tmp_path / f"data/{name}.jsonl", [{"text": text} for text in stories(5, seed)])
    kindling("pretrain", **pretraining | {"data_path": "data"}, split="all", max_steps=1)
    for path in (tmp_path / "out").rglob("run.json"):
        run = read_run(path.parent)
        del run["settings"]["split"]
        path.write_text(json.dumps(run), encoding="utf-8")
    assert "Resuming from step 1" in kindling("pretrain", from_resume=1, max_steps=2).err


def test_a_record_is_written_with_the_keys_and_values_that_it_was_read_with(tuned, tmp_path):
    for path in tuned.rglob("run.json"):
        read_training_run(path.parent).write(tmp_path)
        assert read_run(tmp_path) == read_run(path.parent)

"""A folder that was copied, pruned, damaged or left half replaced is never mistaken for another model, or lost."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from kindling.formats import replacement
from kindling.model import load
from support import kindling, read_run, refusal, snapshot

MODEL = Path("out/full_sft")


@pytest.fixture(autouse=True)
def own_copy(tuned, on_the_cpu_in_an_empty_folder):
    shutil.copytree(tuned, MODEL)


def rewrite_run(folder, run):
    (folder / "run.json").write_text(json.dumps(run))


def test_resuming_does_not_replace_a_copy_of_a_checkpoint(files):
    kept = shutil.copytree(next(MODEL.glob("checkpoints/step-*")), Path("out/kept"))
    before = snapshot(kept)
    assert "cannot be resumed" in refusal("sft", save_weight="kept", from_resume=1)
    assert snapshot(kept) == before


def test_the_last_weights_are_not_passed_off_as_a_best_that_was_removed():
    run = read_run(MODEL)
    shutil.rmtree(MODEL / "best", ignore_errors=True)
    rewrite_run(MODEL, run | {"best": run["best"] | {"step": 1}})
    assert "has been removed" in refusal("chat", load_from="full_sft/best", prompt="a")


def test_bare_chat_reports_its_own_models_damage_and_not_anothers():
    other = shutil.copytree(MODEL, Path("out/other"), copy_function=shutil.copyfile)
    (other / "run.json").write_text("{")
    kindling("chat", prompt="a", max_new_tokens=1)
    shutil.copy(MODEL / "run.json", other)
    (MODEL / "run.json").write_text("{")
    assert "not valid JSON" in refusal("chat", prompt="a")


@pytest.mark.parametrize("key", ["settings", "position", "data", "rows_per_step"])
def test_resuming_from_a_run_file_without_a_key_gets_a_message(key):
    rewrite_run(MODEL, {name: value for name, value in read_run(MODEL).items() if name != key})
    assert f"it has no {key}" in refusal("sft", from_resume=1, max_steps=20)


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_a_half_replaced_folder_is_completed_through_a_link_and_waits_if_its_rest_is_away(monkeypatch):
    staging = shutil.copytree(MODEL, replacement.staging_folder(MODEL))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            replacement.commit_replacement(MODEL)
    staging.rename("away")
    assert "half replaced" in refusal("chat", load_from=MODEL, prompt="a")
    Path("away").rename(staging)
    Path("latest").symlink_to(MODEL)
    assert load("latest").lineage.chats
    assert not staging.exists()


@pytest.mark.parametrize("key", ["position", "rows_per_step", "best"])
def test_a_value_of_the_wrong_type_gets_a_message(key):
    rewrite_run(MODEL, read_run(MODEL) | {key: "many"})
    assert f"its {key} has the wrong type" in refusal("report")

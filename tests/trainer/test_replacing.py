"""Kindling replaces only what it wrote, only once the replacement is whole, and never what something else needs."""

import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count, product
from pathlib import Path

import pytest
import torch
from gguf import GGUFWriter

from kindling.base.errors import UserError
from kindling.formats import replacement
from kindling.model import load
from kindling.trainer.loop import Loop
from kindling.trainer.run.folder import delete_run
from support import attempt, interrupted, kindling, program, read_run, refusal, sampled, snapshot, spawn, write_rows

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
OUT = Path("out")


@pytest.fixture(autouse=True)
def hang_ups_are_delivered():
    """Under nohup, the tests and every process that they start would ignore a hang-up."""
    if sys.platform == "win32":
        yield
        return
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.fixture
def quick(pretraining):
    return pretraining | {"max_steps": 2, "batch_size": 2}


@pytest.fixture
def own_copy(tuned):
    shutil.copytree(tuned, OUT / "full_sft")
    return OUT / "full_sft"


@pytest.fixture
def pairs(tmp_path):
    rows = [{"prompt": f"Say {number}.", "chosen": str(number), "rejected": "No."} for number in range(24)]
    return write_rows(tmp_path / "pairs.jsonl", rows)


def published_gguf(path, *add_keys):
    writer = GGUFWriter(path, "llama")
    for add_key in add_keys:
        add_key(writer)
    writer.add_file_type(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def identity(folder):
    """Load a model, and return what tells it from another: its weights and its record."""
    weights = load(folder).backbone.state_dict().values()
    return float(sum(weight.double().sum() for weight in weights)), json.dumps(read_run(Path(folder))["lineage"])


@contextmanager
def before_every_write(action):
    """Call `action` before each change to a file or a folder under out/."""
    is_acting = False

    def hooked(original):
        def call(path, *arguments, **options):
            nonlocal is_acting
            is_read = original is real_open and not set(arguments[0] if arguments else options.get("mode", "")) & {
                *"wa"
            }
            is_ours = "dir_fd" in options or ("out" in Path(str(path)).parts and ".cache" not in str(path))
            is_no_change = original is real_mkdir and Path(path).is_dir()
            if is_ours and not (is_read or is_no_change or is_acting):
                is_acting = True
                try:
                    action()
                finally:
                    is_acting = False
            return original(path, *arguments, **options)

        return call

    real_open, real_mkdir = io.open, os.mkdir
    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "mkdir", "chmod"):
            patch.setattr(os, name, hooked(getattr(os, name)))
        patch.setattr(io, "open", hooked(io.open))
        yield


def states_after_a_kill(command, flags):
    """A kill leaves the files as they are at that moment, so one run gives every state that a kill could leave."""
    states = []

    def copy():
        states.append(Path(f"killed-{len(states)}"))
        shutil.copytree(OUT, states[-1], ignore=shutil.ignore_patterns(".cache"))

    with before_every_write(copy):
        kindling(command, **flags)
    return states


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def outcomes_of_a_fault_at_each_write(fault, command, flags):
    """Yield each attempt's outcome while its files are there. Every attempt starts from the same files."""
    shutil.copytree(OUT, "before")
    for faulty_write in count():
        shutil.rmtree(OUT)
        shutil.copytree("before", OUT)
        writes = count()
        with before_every_write(lambda: next(writes) == faulty_write and fault()):  # noqa: B023
            outcome = attempt(command, **flags)
        if next(writes) <= faulty_write:
            return
        yield outcome


def run_over_an_old_one(quick, own_copy):
    kindling("pretrain", **quick)
    return "pretrain", quick | {"seed": 1, "overwrite": 1}, "pretrain"


def extension(quick, own_copy):
    kindling("pretrain", **quick)
    return "pretrain", {"from_resume": 1, "max_steps": 3}, "pretrain"


def hang_up():
    signal.raise_signal(signal.SIGHUP)


def export_over_an_old_one(quick, own_copy):
    kindling("pretrain", **quick)
    flags = {"format": "transformers", "output": OUT / "shared"}
    kindling("export", **flags, load_from="pretrain")
    return "export", flags | {"overwrite": 1}, "shared"


@pytest.mark.parametrize("scenario", [run_over_an_old_one, extension, export_over_an_old_one])
@pytest.mark.slow
def test_after_a_kill_at_any_write_the_old_model_or_the_new_one_loads(scenario, quick, own_copy):
    command, flags, name = scenario(quick, own_copy)
    old = identity(OUT / name)
    states = states_after_a_kill(command, flags)
    new = identity(OUT / name)
    found = [identity(state / name) for state in states]
    assert len(found) > 15
    assert found == [old] * found.count(old) + [new] * found.count(new)
    assert {old, new} == set(found)
    assert old != new


@pytest.mark.slow
def test_without_the_journal_a_kill_would_lose_the_model(quick, own_copy):
    command, flags, name = run_over_an_old_one(quick, own_copy)
    states = [state for state in states_after_a_kill(command, flags) if (state / name / replacement.JOURNAL).exists()]
    halfway = states[len(states) // 2] / name
    (halfway / replacement.JOURNAL).unlink()
    assert attempt("chat", load_from=halfway, prompt="a").status == 2


@pytest.mark.slow
def test_a_killed_replacement_is_resumed_to_the_same_model(quick, own_copy):
    command, flags, name = run_over_an_old_one(quick, own_copy)
    states = [
        state for state in states_after_a_kill(command, flags) if (state / "pretrain.replacement/run.json").exists()
    ]
    for state in states[::5]:
        kindling("pretrain", from_resume=1, save_dir=state)
        assert identity(state / name)[0] == identity(OUT / name)[0]
        assert not (state / "pretrain.replacement").exists()


@POSIX
@pytest.mark.parametrize(
    ("scenario", "fault"),
    sampled(
        product([run_over_an_old_one, export_over_an_old_one], [fill_the_disk, hang_up]),
        lambda scenario, fault: (scenario is run_over_an_old_one) == (fault is fill_the_disk),
    ),
)
@pytest.mark.slow
def test_after_a_fault_at_any_write_the_old_model_or_the_new_one_loads(scenario, fault, quick, own_copy):
    command, flags, name = scenario(quick, own_copy)
    old = identity(OUT / name)
    found = set()
    for outcome in outcomes_of_a_fault_at_each_write(fault, command, flags):
        assert outcome.status in (0, 2 if fault is fill_the_disk else 129), outcome.err
        found.add(identity(OUT / name))
    assert found == {old, identity(OUT / name)}
    assert len(found) == 2


@POSIX
def test_after_any_fault_in_a_gguf_export_the_old_file_or_the_new_one_is_there(quick, own_copy):
    kindling("pretrain", **quick)
    flags = {"output": OUT / "model.gguf", "verify": 0}
    kindling("export", **flags, load_from="pretrain")
    old = flags["output"].read_bytes()
    found = {
        flags["output"].read_bytes()
        for _ in outcomes_of_a_fault_at_each_write(fill_the_disk, "export", flags | {"overwrite": 1})
    }
    new = flags["output"].read_bytes()
    kindling("export", **flags, load_from="pretrain", overwrite=1)
    found |= {(state / "model.gguf").read_bytes() for state in states_after_a_kill("export", flags | {"overwrite": 1})}
    assert found == {old, new}
    assert old != new


def test_a_failed_run_leaves_the_old_model_and_nothing_else(quick, spaces, tmp_path):
    kindling("pretrain", **quick)
    before = snapshot(OUT / "pretrain")
    assert "diverged" in refusal("pretrain", **quick | {"max_steps": 6}, learning_rate=1e9, overwrite=1)
    (tmp_path / "typo.py").write_text("def score(reply):\n    return replie\n")
    flags = spaces | {"reward": "typo.py:score", "save_weight": "pretrain"}
    assert "NameError" in refusal("grpo", **flags, overwrite=1)
    assert snapshot(OUT / "pretrain") == before
    assert [path.name for path in OUT.glob("[!.]*")] == ["pretrain"]


@pytest.mark.parametrize(
    ("failing", "advice", "flags"),
    [
        ("trainer.run.checkpoint.write_tensors", "with --from_resume 1", {"from_resume": 1}),
        ("formats.run.write_json", "the same command again", {}),
    ],
)
def test_after_a_full_disk_the_advice_leads_to_the_new_model(failing, advice, flags, quick, monkeypatch):
    kindling("pretrain", **quick)
    old, command = identity(OUT / "pretrain"), quick | {"seed": 1, "overwrite": 1}
    with monkeypatch.context() as patch:
        patch.setattr(f"kindling.{failing}", lambda *_: fill_the_disk())
        assert advice in refusal("pretrain", **command)
    assert identity(OUT / "pretrain") == old
    kindling("pretrain", **flags or command)
    assert read_run(OUT / "pretrain")["settings"]["seed"] == 1
    assert not (OUT / "pretrain.replacement").exists()


def test_a_finished_run_is_not_taken_for_one_on_other_data(tuned, files):
    data = Path(shutil.copy(files / "chats.jsonl", "mine.jsonl"))
    kindling("lora", data_path=data, from_weight=tuned, system="Be brief.", max_steps=1)
    assert "already finished" in kindling("lora", from_resume=1, data_path=files / "chats.jsonl").err
    data.write_text(data.read_text() * 2)
    for flags in ({}, {"data_path": data}, {"data_path": files / "chats.jsonl", "val_path": data}):
        assert "the data differs" in refusal("lora", from_resume=1, **flags)
    assert "no file or folder" in refusal("lora", from_resume=1, data_path="typo.jsonl")
    data.unlink()
    assert "already finished" in kindling("lora", from_resume=1).err


def test_a_toy_adapter_keeps_its_base_from_deletion_and_is_named_when_that_is_replaced(own_copy, files, pretrained):
    chats = {"data_path": files / "chats.jsonl", "max_steps": 1}
    kindling("lora", **chats)
    run = read_run(OUT / "lora")
    run["lineage"]["starter"] = True
    (OUT / "lora/run.json").write_text(json.dumps(run))
    with pytest.raises(UserError, match="Your adapter"):
        delete_run(own_copy, [OUT])
    load("lora")
    assert f"{OUT / 'lora'}, a toy" in kindling("sft", **chats, from_weight=pretrained, overwrite=1).err


def test_the_old_model_can_be_used_until_a_stopped_replacement_has_been_resumed(quick, monkeypatch):
    kindling("pretrain", **quick)
    old = identity(OUT / "pretrain")
    flags = quick | {"max_steps": 6, "seed": 1}
    interrupted(monkeypatch, "pretrain", 3, **flags, overwrite=1)
    assert identity(OUT / "pretrain") == old
    assert "unfinished run" in refusal("pretrain", **flags)
    kindling("pretrain", from_resume=1)
    kindling("pretrain", **flags, save_weight="whole")
    assert identity(OUT / "pretrain") == identity(OUT / "whole")


def test_the_users_own_files_survive_whatever_they_are_called(quick):
    kindling("pretrain", **quick)
    own = ["notes.txt", "model.safetensors.bak", "model_old.safetensors", "checkpoints/keep/me.txt"]
    for name in own:
        (OUT / "pretrain" / name).parent.mkdir(exist_ok=True)
        (OUT / "pretrain" / name).write_text("mine")
    kindling("pretrain", **quick | {"max_steps": 3}, overwrite=1)
    assert [(OUT / "pretrain" / name).read_text() for name in own] == ["mine"] * 4
    assert [path.name for path in (OUT / "pretrain").glob("checkpoints/step-*")] == ["step-000000003"]


def test_what_kindling_did_not_write_is_never_replaced(quick, own_copy):
    theirs = shutil.copytree(own_copy, OUT / "theirs", ignore=shutil.ignore_patterns("run.json"))
    published_gguf(OUT / "theirs.gguf", lambda writer: writer.add_type("model"), lambda writer: writer.add_name("x"))
    published_gguf(OUT / "old.gguf", lambda writer: writer.add_name("x"), lambda writer: writer.add_context_length(9))
    before = snapshot(OUT)
    assert "not written by Kindling" in refusal("pretrain", **quick, save_weight="theirs", overwrite=1)
    assert "not written by Kindling" in refusal("tokenizer", save_weight="theirs", overwrite=1)
    for flags in (
        {"output": theirs, "format": "transformers"},
        {"output": own_copy / "model.safetensors", "format": "gguf"},
        {"output": OUT / "theirs.gguf"},
        {"output": OUT / "old.gguf"},
    ):
        assert "did not export it" in refusal("export", **flags, overwrite=1)
    assert before.items() <= snapshot(OUT).items()


@pytest.mark.parametrize("quant", ["q8_0", "q4_k_m"])
def test_kindlings_own_gguf_is_known_as_such(quant, own_copy):
    program("llama-quantize")
    kindling("export", quant=quant, verify=0)
    path = OUT / f"full_sft-{quant}.gguf"
    first = path.stat().st_ino
    kindling("export", quant=quant, verify=0, overwrite=1)
    assert path.stat().st_ino != first


def test_a_run_never_replaces_what_it_reads(own_copy, pairs, spaces, files):
    kindling("reward", data_path=pairs, max_steps=1)
    before = snapshot(OUT / "reward") | snapshot(own_copy)
    chats = {"data_path": files / "chats.jsonl", "save_weight": "full_sft", "overwrite": 1}
    attempts = [
        ("ppo", spaces | {"reward_model_path": "reward", "save_weight": "reward", "overwrite": 1}),
        ("distill", chats | {"from_weight": "none"}),
        ("sft", chats | {"from_weight": "none", "tokenizer": "full_sft"}),
        ("sft", chats | {"from_weight": next(own_copy.glob("checkpoints/step-*"))}),
        ("pretrain", chats | {"data_path": own_copy / "samples.jsonl"}),
    ]
    for command, flags in attempts:
        assert "which it reads" in refusal(command, **flags), flags
    assert snapshot(OUT / "reward") | snapshot(own_copy) == before


def test_a_model_that_an_adapter_needs_is_neither_replaced_nor_extended(own_copy, files, pretrained):
    chats = {"data_path": files / "chats.jsonl", "max_steps": 1}
    kindling("lora", **chats)
    for flags in ({"from_resume": 1, "max_steps": 20}, chats | {"from_weight": pretrained, "overwrite": 1}):
        assert f"Your adapter {OUT / 'lora'} needs" in refusal("sft", **flags)
    load("lora")
    shutil.rmtree(OUT / "lora")
    kindling("sft", **chats, from_weight=pretrained, overwrite=1)


def test_an_adapter_in_another_save_dir_keeps_its_base(own_copy, files, pretrained):
    chats = {"data_path": files / "chats.jsonl", "max_steps": 1}
    kindling("lora", **chats, from_weight=own_copy, save_dir="far/away")
    assert f"{Path('far/away/lora')} needs" in refusal("sft", **chats, from_weight=pretrained, overwrite=1)
    shutil.rmtree("far")
    kindling("sft", **chats, from_weight=pretrained, overwrite=1)


def test_a_model_that_a_stopped_run_needs_is_not_replaced(own_copy, pairs, files, pretrained, monkeypatch):
    again = {"data_path": files / "chats.jsonl", "max_steps": 1, "from_weight": pretrained, "overwrite": 1}
    interrupted(monkeypatch, "dpo", 1, data_path=pairs, max_steps=2)
    assert f"unfinished run in {OUT / 'dpo'} needs" in refusal("sft", **again)
    kindling("dpo", from_resume=1)
    kindling("sft", **again)


def test_an_adapter_that_appears_during_a_replacement_keeps_its_base(own_copy, files, pretrained, monkeypatch):
    chats = {"data_path": files / "chats.jsonl", "max_steps": 2}
    interrupted(monkeypatch, "sft", 1, **chats, from_weight=pretrained, overwrite=1)
    kindling("lora", **chats)
    assert "The new model is in" in refusal("sft", from_resume=1)
    load("lora")
    shutil.rmtree(OUT / "lora")
    kindling("sft", from_resume=1)
    assert read_run(own_copy)["position"]["step"] == 2


def test_an_adapter_that_replaces_another_still_moves_with_its_base(own_copy, files):
    for _ in range(2):
        kindling("lora", data_path=files / "chats.jsonl", max_steps=1, overwrite=1)
    load(OUT.rename("moved") / "lora")


def test_a_failed_extension_leaves_the_finished_model(quick):
    kindling("pretrain", **quick)
    (optimizer,) = (OUT / "pretrain").glob("checkpoints/*/optimizer.safetensors")
    optimizer.write_bytes(optimizer.read_bytes()[:1000])
    before = snapshot(OUT / "pretrain")
    assert "damaged" in refusal("pretrain", from_resume=1, max_steps=5)
    assert snapshot(OUT / "pretrain") == before
    assert not (OUT / "pretrain.replacement").exists()
    load("pretrain")


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.02)


@POSIX
@pytest.mark.parametrize("how", ["closed terminal", "closed pipe", "Ctrl-C on a pipe"])
@pytest.mark.slow
def test_a_run_is_saved_when_its_output_goes_away(how, pretraining):
    reader, writer = os.openpty() if how == "closed terminal" else os.pipe()
    flags = pretraining | {"max_steps": 10**6, "val_interval": 5, "use_compile": 0}
    with spawn("pretrain", {"stderr": writer}, **flags) as process:
        try:
            os.close(writer)
            wait_until(lambda: os.read(reader, 1 << 16) and (OUT / "pretrain/metrics.jsonl").exists(), process)
            os.close(reader)
            if how != "closed pipe":
                process.send_signal(signal.SIGHUP if how == "closed terminal" else signal.SIGINT)
            assert process.wait(60) > 128
        finally:
            process.kill()
    (checkpoint,) = (OUT / "pretrain").glob("checkpoints/step-*")
    load(checkpoint)


@POSIX
def test_under_nohup_a_hang_up_stops_nothing(quick, monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert interrupted(monkeypatch, "pretrain", 1, signal.SIGHUP, **quick).status == 0
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    assert interrupted(monkeypatch, "pretrain", 1, signal.SIGHUP, **quick, save_weight="other").status == 129


@POSIX
def test_an_export_that_is_stopped_while_it_verifies_leaves_nothing(own_copy, monkeypatch):
    program("llama-server")
    started = []

    class Watched(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Watched)
    monkeypatch.setattr("kindling.app.commands.export.verify._compare", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert attempt("export", verify=1).status == 128 + signal.SIGTERM
    assert [process.poll() is not None for process in started] == [True]
    assert [path.name for path in OUT.iterdir()] == ["full_sft"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such file names")
def test_a_file_name_that_is_not_utf_8_gives_no_traceback(quick, files):
    name = os.fsdecode(b"caf\xe9")
    shutil.copy(files / "text.jsonl", f"{name}.jsonl")
    kindling("pretrain", **quick | {"data_path": f"{name}.jsonl"})
    kindling("pretrain", from_resume=1, max_steps=3)
    for command in ("list", "report", "export --load_from pretrain --format transformers"):
        kindling(command)
    assert "UTF-8" in refusal("pretrain", **quick, save_weight=name)


@pytest.mark.parametrize("line", ['{"step": 1, "loss"}', "[1]", '{"loss": 1}'])
def test_a_damaged_log_gets_a_message(line, quick, monkeypatch):
    interrupted(monkeypatch, "pretrain", 1, **quick)
    metrics = OUT / "pretrain/metrics.jsonl"
    metrics.write_text(f"{line}\n{metrics.read_text()}")
    assert "damaged at line 1" in refusal("pretrain", from_resume=1)
    assert "damaged at line 1" in refusal("report")
    assert "damaged at line 1" in kindling("list").err


def test_a_run_file_without_its_status_gets_a_message(quick):
    kindling("pretrain", **quick)
    run = read_run(OUT / "pretrain")
    del run["status"]
    (OUT / "pretrain/run.json").write_text(json.dumps(run))
    for command in ("pretrain --from_resume", "pretrain --overwrite", "chat --load_from pretrain", "report"):
        assert "has no status" in refusal(command)


def lose_at_step(monkeypatch, folder, number):
    step = Loop.step

    def lose_and_step(loop, learning_rate):
        if loop.state.step == number:
            shutil.rmtree(folder, ignore_errors=True)
        return step(loop, learning_rate)

    monkeypatch.setattr(Loop, "step", lose_and_step)


def test_grpo_without_a_kl_penalty_survives_the_loss_of_its_reference(own_copy, spaces, monkeypatch):
    flags = spaces | {"from_weight": own_copy, "max_steps": 11, "batch_size": 2}
    kindling("grpo", **flags, save_weight="whole")
    interrupted(monkeypatch, "grpo", 3, **flags, save_weight="stopped")
    lose_at_step(monkeypatch, own_copy, 2)
    assert "no longer logged" in kindling("grpo", **flags).err
    assert "no longer logged" in kindling("grpo", save_weight="stopped", from_resume=1).err
    weights = [load(name).backbone.state_dict() for name in ("whole", "grpo", "stopped")]
    torch.testing.assert_close(weights[1:], weights[:1] * 2, atol=0, rtol=0)


def test_dpo_is_saved_when_it_loses_its_reference(own_copy, pairs, monkeypatch):
    lose_at_step(monkeypatch, own_copy, 1)
    assert "Put it back" in refusal("dpo", data_path=pairs, max_steps=4)
    assert list((OUT / "dpo").glob("checkpoints/step-*"))


def test_an_exported_adapter_holds_no_path_of_the_users(own_copy, files, tmp_path):
    kindling("lora", data_path=files / "chats.jsonl", max_steps=1)
    assert str(tmp_path).encode() in b"".join(snapshot(OUT / "lora").values())
    for output in (OUT / "beside", tmp_path / "far/away"):
        kindling("export", load_from="lora", format="transformers", merge=0, output=output)
        written = b"".join(snapshot(output).values())
        assert tmp_path.name.encode() not in written
        assert b"out/" not in written
        load(output)

"""The page's jobs are real processes. What the page says of them comes from their folders alone."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from kindling.app.inference_settings import SourceSettings
from kindling.app.jobs import find_job, list_jobs, submit
from kindling.app.web.catalog import Catalog
from kindling.app.web.exports import describe_exports, start_export
from kindling.app.web.models_tab import start_fetch
from kindling.app.web.training.form import Form
from kindling.app.web.training.goals import GOALS, command_line
from kindling.app.web.training.run_state import list_runs
from kindling.app.web.uploads import keep_upload, upload_path
from kindling.app.web.widgets import job_status
from kindling.app.web.wording import in_page_words
from kindling.base.errors import UserError
from kindling.device.settings import DeviceSettings
from kindling.trainer.run.folder import delete_run
from kindling.trainer.run.locks import exclusive
from support import kindling, read_rows, spawn, wait_until


def catalog():
    return Catalog(SourceSettings(), DeviceSettings())


@pytest.mark.slow
def test_one_run_trains_while_others_wait_and_a_killed_or_stopped_one_resumes(pretraining, jobs):
    def start(name):
        flags = pretraining | {"max_steps": 10**6, "log_interval": 1, "val_fraction": 0, "save_weight": name}
        return submit(jobs, "train", name, command_line("pretrain", flags))

    with ThreadPoolExecutor(2) as pool:  # This is a double click.
        first, again = pool.map(start, ["first", "first"])
    second, third = start("second"), start("third")
    assert (first, len(list_jobs(jobs))) == (again, 3)
    with pytest.raises(UserError, match="busy"):
        submit(jobs, "train", "first", ["pretrain"])
    wait_until(lambda: "%  step" in first.log)
    wait_until(lambda: [job.state for job in (first, second, third)] == ["running", "waiting", "waiting"])
    assert "<progress" in job_status(first, "first")

    second.stop()
    third.stop()
    wait_until(lambda: second.state == third.state == "stopped")
    assert list_runs(catalog())["second"].resume_arguments() == second.arguments
    first.stop()
    wait_until(lambda: first.state == "stopped")
    assert "saved at step" in first.log
    with exclusive(jobs / "first", ""):  # A run that was started in a terminal holds this lock.
        replacement = submit(jobs, "train", "first", [*first.arguments, "--overwrite"])
        replacement.stop()
        wait_until(lambda: replacement.state == "stopped")
    assert list_runs(catalog())["first"].resume_arguments() == replacement.arguments  # It is not the older run's.
    replacement.forget()
    saved_step = read_rows(jobs / "first/metrics.jsonl")[-1]["step"]

    resumed = submit(jobs, "train", "first", list_runs(catalog())["first"].resume_arguments())
    wait_until(lambda: "%  step" in resumed.log)
    assert f"Resuming from step {saved_step}" in resumed.log
    psutil.Process(resumed.pid).kill()
    wait_until(lambda: not psutil.pid_exists(resumed.pid))
    run = list_runs(catalog())["first"]
    assert (resumed.state, run.can_resume, run.can_stop, "killed" in run.status()) == ("dead", True, False, True)


@pytest.mark.slow
def test_a_download_that_breaks_is_reported_and_a_whole_one_stays_listed(parrot, hub, jobs):
    hub.files = {path.name: path.read_bytes() for path in parrot.glob("*.*")}
    hub.cut_short = {"model.safetensors"}
    for state, listed in (("failed", []), ("finished", ["someone/model"])):
        start_fetch(catalog(), "someone/model")
        job = find_job(jobs, "fetch", "someone/model")
        wait_until(lambda: not job.is_alive)  # noqa: B023
        assert (job.state, catalog().text_models(), "Traceback" in job.log) == (state, listed, False), job.log
        hub.cut_short = set()


def test_a_browser_can_name_no_path_reward_file_or_address(parrot, tmp_path):
    upload_id = keep_upload(tmp_path / "out", list(parrot.glob("*.*")))
    shutil.copytree(parrot, "mine/model")
    for name in (str(parrot), "../model", "mine/model", f"uploads/{upload_id}", "http://127.0.0.1:1/v1#a", "~/a", ""):
        with pytest.raises(UserError, match="Hub id"):
            catalog().reference(name)
    assert (catalog().reference("someone/model"), catalog().models()) == ("someone/model", {})
    for name in ("..", f"{upload_id}/../..", "0123456789"):
        with pytest.raises(UserError, match="no such upload"):
            upload_path(tmp_path / "out", name)
    offered = {name for goal in GOALS.values() for name in goal.flags}
    assert offered.isdisjoint({"data_path", "val_path", "tokenizer", "tools_file", "save_dir", "config", "use_wandb"})
    for reward in ("mine.py:score", "answer --tools_file a.py"):
        with pytest.raises(UserError, match="only these rewards"):
            command_line("grpo", {"reward": reward})
    goal = GOALS["Practice for rewards (GRPO)"]
    settings = goal.parse(command_line("grpo", {"system": "--tools_file=a.py", "reward": "match, length:0.1"}))
    assert (settings.data.system, settings.rollout.tools_file) == ("--tools_file=a.py", None)
    assert settings.episodes.reward == ("match", "length:0.1")


def test_deleting_spares_what_is_needed_in_use_or_the_users_own(parrot, files, tmp_path):
    root = tmp_path / "out"
    base = shutil.copytree(parrot, root / "base")
    (base / "notes.txt").write_text("mine")
    flags = {"data_path": files / "chats.jsonl", "max_steps": 1, "val_fraction": 0}
    kindling("lora", **flags, from_weight="out/base", save_dir="out/notes")
    adapter = root / "notes/lora"
    assert catalog().base_of(catalog().model("notes/lora")) == "base"
    with pytest.raises(UserError, match="Your adapter"):
        delete_run(base, catalog().save_dirs())
    with exclusive(adapter, ""), pytest.raises(UserError, match="Stop it first"):
        delete_run(adapter, catalog().save_dirs())
    assert (delete_run(adapter, catalog().save_dirs()), adapter.exists()) == ([], False)
    assert delete_run(base, catalog().save_dirs()) == [base / "notes.txt"]
    with pytest.raises(UserError, match="not written by Kindling"):
        delete_run(base, catalog().save_dirs())


def form(goal="Learn from my examples", upload=(), base="parrot", name="new", **typed):
    return Form(catalog(), GOALS[goal], keep_upload(Path("out"), upload), base, name, typed)


def test_what_could_not_begin_is_refused_on_the_form(parrot, files, tmp_path):
    shutil.copytree(parrot, "out/parrot")
    chats = [files / "chats.jsonl"]
    Path("photo.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    Path("twice.csv").write_text("question,answer\nWhy?,Because.\nWhy?,I said so.\n")
    Path("one.csv").write_text("note\nhello there\nsecond line\n")
    form("Teach a job that I describe", ["one.csv"], system="Rate it.", columns="prompt=note").check()
    for refused, words in (
        (form(upload=["one.csv"]), "only the column note"),
        (form(upload=["photo.png"]), "photo.png"),
        (form(upload=["twice.csv"], encoding="no-such"), "“encoding” .under Advanced"),
        (form(upload=chats, base="no model"), "not a Hub id"),
        (form(upload=chats, name="parrot"), "tick “Replace"),
        (form("Teach an FAQ", ["twice.csv"]), "different answers"),
        (form("Teach an FAQ", chats, teacher="http://127.0.0.1:1/v1"), "not a Hub id"),
        (form("Teach a job that I describe"), "Describe “The job”"),
    ):
        with pytest.raises(UserError) as caught:
            refused.check()
        assert re.search(words, said := in_page_words(str(caught.value))) and "uploads" not in said
    form("Teach a job that I describe", system="Rate the day.").check()
    form("Practice answering under a rule", ["twice.csv"]).check()


def test_a_failed_replacement_leaves_the_model_finished_and_every_export_is_listed(parrot, jobs):
    shutil.copytree(parrot, jobs / "parrot")
    failed = submit(jobs, "train", "parrot", ["no-such-command"])
    start_export(catalog(), catalog().model("parrot"), "transformers")
    wait_until(lambda: not any(job.is_alive for job in list_jobs(jobs)))
    run = list_runs(catalog())["parrot"]
    assert (failed.state, run.state, "Dismiss" in run.status()) == ("failed", "finished", True)
    find_job(jobs, "export", "parrot-transformers").forget()
    assert "Download model.safetensors" in describe_exports(catalog())
    assert catalog().text_models() == ["parrot"]


def test_a_model_that_chats_is_offered_before_a_newer_one_that_does_not(parrot, pretrained):
    for name, source in (("chat", parrot), ("text", pretrained)):
        shutil.copytree(source, f"out/{name}", copy_function=shutil.copyfile)
    assert catalog().text_models() == ["chat", "text"]


@pytest.mark.slow
def test_the_page_ends_quietly_with_a_stream_open():
    with spawn("web", port=0) as process:
        while not (address := re.search(r"http://127.0.0.1:\d+", line := process.stderr.readline())):
            assert line
        with httpx.stream("GET", f"{address[0]}/gradio_api/heartbeat/a", trust_env=False):
            process.terminate()
            assert "Traceback" not in process.communicate(timeout=60)[1]

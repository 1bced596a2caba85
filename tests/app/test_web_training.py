"""Chromium takes real, tiny runs from a file to a GGUF, and from votes to DPO."""

import re
import shutil
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from browsing import button, choose, field, open_tab, replies, send, serving, unfold, upload
from kindling.app.commands.export.llama_cpp import llama_server
from kindling.app.jobs import list_jobs
from kindling.trainer.run.locks import exclusive
from support import exchange, listening, program, read_run, stories, wait_until, write_rows


@pytest.fixture
def root(parrot, jobs):
    shutil.copytree(parrot, jobs / "parrot")
    return jobs


def limit_steps(page, steps):
    unfold(page, "Advanced")
    unfold(page, "Optimization")
    expect(field(page, "optimizer")).to_have_value("default")
    page.get_by_label("max_steps").fill(str(steps))
    expect(page.locator("#command")).to_contain_text(f"--max_steps {steps}")


def test_a_table_becomes_a_gguf_although_the_tab_is_closed_and_the_server_restarts(visit, root, tmp_path):
    program("llama-server")
    rows = [f"{' '.join(text.replace(',', '').split()[:8])},pong" for text in stories(60)]
    (tmp_path / "labels.csv").write_text("\n".join(["text,label", *rows, "ping,pong"]))
    with listening("web", temperature=0) as address:
        page = visit(address)
        open_tab(page, "Train")
        choose(page, "Start from", "parrot")
        upload(page, tmp_path / "labels.csv")
        expect(page.locator("#preview .records .mask-1").first).to_have_text("pong<|im_end|>")
        limit_steps(page, 30)
        shown = page.locator("#command pre").inner_text()
        button(page, "Start training").dblclick()
        wait_until((root / "labels/run.json").exists)
        (job,) = list_jobs(root)
        psutil.Process(job.pid).suspend()  # This holds the run in the middle of its training.
        assert " ".join(shown.split()) == job.command_line
        expect(page.locator("#run-status")).to_contain_text("running")
        page.close()
        bystander = visit(address)
        send(bystander, "ping")
        expect(replies(bystander)).to_have_text(["pong"])

    expect(bystander.get_by_text("Connection to the server was lost")).to_be_visible()
    with listening("web", temperature=0, port=address.rpartition(":")[2]):
        expect(bystander.get_by_text("Connection to the server was lost")).to_be_hidden()  # It reloads itself.
        expect(replies(bystander)).to_have_text(["pong"])
        send(bystander, "again")
        expect(replies(bystander)).to_have_text(["pong", "pong twice"])
        bystander.close()
        page = visit(address)
        open_tab(page, "Runs")
        choose(page, "Run", "labels")
        expect(page.locator("#run-status")).to_contain_text("running")
        assert read_run(root / "labels")["status"] == "training"
        psutil.Process(job.pid).resume()
        expect(page.locator("#run-status")).to_contain_text("finished")
        # Every label is the same, so the commonest answer does as well as the model.
        expect(page.locator("#run")).to_contain_text("No difference was shown: the validation exact match went from 0")
        expect(page.locator("#run").get_by_alt_text("exact match")).to_be_visible()
        choose(page, "Overlay other runs", "parrot")
        expect(page.get_by_alt_text("training loss by step, for every run")).to_be_visible()
        page.keyboard.press("Escape")

        button(page, "Compare with its base").click()
        expect(field(page, "The other model")).to_have_value("parrot")
        open_tab(page, "Runs")
        button(page, "Chat with it").click()
        expect(field(page, "Model")).to_have_value("labels")
        open_tab(page, "Models")
        expect(field(page, "Model to export or delete")).to_have_value("labels")
        page.get_by_role("button", name="Export", exact=True).click()
        downloaded = []
        for name in ("labels-q8_0.gguf", "Modelfile"):
            with page.expect_download() as download:
                page.get_by_role("link", name=f"Download {name}").click(timeout=90_000)
            downloaded.append(Path(download.value.path()))
        expect(page.locator("#export")).to_contain_text("Verified in llama.cpp")
        expect(page.locator("#export .command").first).to_have_text(
            re.compile("llama-cli -m labels-q8_0.gguf( --grammar-file labels-q8_0.gbnf)?$")
        )
    assert "./labels-q8_0.gguf" in downloaded[1].read_text()
    with llama_server(downloaded[0], None, 256) as server:
        reply = server.call("/v1/chat/completions", {"messages": exchange("ping"), "temperature": 0, "max_tokens": 8})
    assert reply["choices"][0]["message"]["content"] == "pong"


def test_a_wrong_upload_is_refused_in_the_pages_words_and_the_form_stays(visit, root, tmp_path):
    (tmp_path / "odd.csv").write_text(
        'left,"middle, mostly",<b>right</b>\n' + "one two three,four five six,seven eight nine\n" * 3
    )
    (tmp_path / "large.txt").write_text("word " * 40_000)
    with serving(max_upload_mb=0.1) as address:
        page = visit(address)
        open_tab(page, "Train")
        choose(page, "Start from", "parrot")
        upload(page, tmp_path / "large.txt")
        expect(page.get_by_text("exceed the maximum allowed size")).to_be_visible()
        upload(page, tmp_path / "odd.csv")
        expect(page.locator("#preview .problem")).to_have_text(re.compile("^odd.csv[^-]*under “Columns”[^-]*$"))
        page.get_by_role("textbox", name="Name").fill("mine")
        button(page, "Start training").click()
        expect(page.locator("#train-problem")).to_contain_text("under “Columns”")
        choose(page, "The prompt's columns", "middle, mostly")
        page.keyboard.press("Escape")
        choose(page, "The reply's columns", "left")
        expect(page.locator("#preview .records .mask-1").first).to_contain_text("one two three")
        field(page, "Goal").click()
        expect(page.get_by_role("option", name="GRPO")).not_to_contain_text("not for this data")
        expect(page.get_by_role("option", name="Score replies")).to_contain_text("not for this data")
        page.keyboard.press("Enter")

        for name, problem in (("", "Give the new"), ("../a", "“Name” must be a plain name"), ("parrot", "or tick")):
            page.get_by_role("textbox", name="Name").fill(name)
            button(page, "Start training").click()
            expect(page.locator("#train-problem")).to_contain_text(problem)
        expect(page.locator("#command")).to_contain_text("--columns 'prompt=middle, mostly,response=left'")
    assert list_jobs(root) == []


def test_votes_become_a_dpo_run_which_waits_for_a_terminals_and_can_be_deleted(visit, root):
    pairs = [{"prompt": exchange(text[:30]), "chosen": "pong", "rejected": text[30:50]} for text in stories(10)]
    write_rows(
        root / "preferences.jsonl", [pair | {"chosen_model": "parrot", "rejected_model": "gone"} for pair in pairs]
    )
    with serving() as address:
        page = visit(address)
        open_tab(page, "Compare")
        button(page, "Train on my votes (10 pairs)").click()
        expect(page.locator("#preview .records .mask-3").first).to_be_visible()
        expect(page.locator("#command")).to_contain_text("kindling dpo")
        limit_steps(page, 2)
        expect(page.locator("#data-files")).to_contain_text("preferences.jsonl")
        with exclusive(root / "other", ""):  # A run in a terminal holds this lock before it has a folder.
            button(page, "Start training").click()
            expect(page.locator("#run-status")).to_contain_text("waiting")
            button(page, "Stop training").click()
            expect(page.locator("#run-status")).to_contain_text("stopped")
        button(page, "Resume").click()
        expect(page.locator("#run-status")).to_contain_text("finished")
        run = read_run(root / "votes")
        assert (run["stage"], run["settings"]["from_weight"], run["settings"]["lora_rank"]) == ("dpo", "out/parrot", 16)
        page.get_by_text("What the command printed").click()
        log = page.locator("#run-log .log")
        assert log.evaluate("box => box.scrollHeight > box.clientHeight && box.scrollTop == 0")  # That is its bottom.

        open_tab(page, "Models")
        choose(page, "Model to export or delete", "parrot")
        button(page, "Delete…").click()
        expect(page.locator("#models-message")).to_contain_text("needs")
        expect(button(page, "Yes, delete it")).to_be_hidden()
        for name, answer, outcome in (
            ("votes", "Keep it", ""),
            ("votes", "Yes, delete it", "votes is deleted"),
        ):
            assert (root / "votes").exists()
            choose(page, "Model to export or delete", name)
            button(page, "Delete…").click()
            expect(page.get_by_text(f"Delete {name}, with")).to_be_visible()
            button(page, answer).click()
            expect(page.locator("#models-message")).to_contain_text(outcome)
        expect(page.locator("#models")).not_to_contain_text("votes")
    assert not (root / "votes").exists()

import multiprocessing
import random
import re
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from kindling.app.cli import main
from kindling.app.recipes.reading import BUILT_IN_RECIPES, make_steps, read_recipe
from kindling.formats.lookup import PUBLIC_MODEL
from kindling.trainer.loop import Loop
from support import attempt, interrupted, kindling, read_run, refusal, snapshot, stories, write_rows

RECIPE = """
data_path = "text.jsonl"

[pretrain]
hidden_size = 32
num_hidden_layers = 1
vocab_size = 300
max_steps = 6

[mine]
command = "sft"
data_path = "chats.jsonl"
max_steps = 4

[export]
load_from = "mine"
verify = false

[chat]
load_from = "mine"
prompt = "Hello"
max_new_tokens = 4
"""


@pytest.fixture
def recipe(files, tmp_path):
    for name in ("text.jsonl", "chats.jsonl"):
        shutil.copy(files / name, tmp_path)
    (tmp_path / "mine.toml").write_text(RECIPE)
    return tmp_path / "mine.toml"


def edit(recipe, old, new):
    assert old in recipe.read_text()
    recipe.write_text(recipe.read_text().replace(old, new))


def skipped(outcome):
    return [Path(path).name for path in re.findall("Done before: (.*)", outcome.err)]


def results():
    return {path: data for path, data in snapshot(Path("out")).items() if ".cache" not in path.parts}


def test_a_second_run_skips_finished_steps_and_still_shows_its_replies(recipe):
    first, before = kindling("quickstart", config=recipe), results()
    second = kindling("quickstart", config=recipe, overwrite=1)
    assert (skipped(first), skipped(second)) == ([], ["pretrain", "mine", "mine-q8_0.gguf"])
    assert results() == before
    assert second.out
    assert [stage["data"] for stage in read_run(Path("out/mine"))["lineage"]["stages"]] == [
        ["text.jsonl"],
        ["chats.jsonl"],
    ]


def test_a_stopped_step_is_resumed(recipe, monkeypatch):
    kindling("quickstart", config=recipe, save_dir="whole")
    assert "Run the same command again" in interrupted(monkeypatch, "quickstart", 3, config=recipe).err
    edit(recipe, "max_steps = 6", "max_steps = 6\nweight_decay = 0")
    assert "weight_decay changed since it was stopped" in refusal("quickstart", config=recipe)
    edit(recipe, "weight_decay = 0", "log_interval = 1\naccumulation_steps = 1")
    assert "Resuming from step 3" in kindling("quickstart", config=recipe).err
    assert Path("out/mine-q8_0.gguf").read_bytes() == Path("whole/mine-q8_0.gguf").read_bytes()


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda recipe: edit(recipe, "max_steps = 4", "max_steps = 5"), ["pretrain"]),
        (lambda recipe: write_rows(Path("text.jsonl"), [{"text": text} for text in stories(30)]), []),
        (lambda recipe: shutil.rmtree("out/pretrain"), []),
        (
            lambda recipe: kindling("sft", data_path="chats.jsonl", save_weight="mine", max_steps=1, overwrite=1),
            ["pretrain"],
        ),
    ],
    ids=["settings", "data", "a step before", "replaced by hand"],
)
def test_what_is_out_of_date_is_neither_taken_for_done_nor_replaced_unasked(change, kept, recipe):
    kindling("quickstart", config=recipe)
    change(recipe)
    before = results()
    assert "--overwrite" in refusal("quickstart", config=recipe)
    assert results() == before
    assert skipped(kindling("quickstart", config=recipe, overwrite=1)) == kept


def test_an_export_that_was_moved_away_is_made_again_and_no_training(recipe):
    edit(recipe, "[mine]", '[early]\ncommand = "export"\nload_from = "pretrain"\nverify = false\n[mine]')
    kindling("quickstart", config=recipe)
    Path("out/pretrain-q8_0.gguf").rename("kept.gguf")
    assert skipped(kindling("quickstart", config=recipe)) == ["pretrain", "mine", "mine-q8_0.gguf"]
    assert Path("out/pretrain-q8_0.gguf").read_bytes() == Path("kept.gguf").read_bytes()


def test_a_step_that_failed_before_it_began_does_not_adopt_the_older_result(recipe):
    kindling("quickstart", config=recipe)
    edit(recipe, "max_steps = 4", "max_steps = 4\nhidden_size = 64")
    for _ in range(2):
        assert "--hidden_size asks for" in refusal("quickstart", config=recipe, overwrite=1)
    edit(recipe, "\nhidden_size = 64", "")
    assert skipped(kindling("quickstart", config=recipe)) == ["pretrain", "mine", "mine-q8_0.gguf"]


def test_a_flag_overrides_the_recipe_and_leaves_a_steps_own_data_alone(recipe):
    edit(recipe, "max_steps = 6", "minutes = 3\nseed = 5")
    edit(recipe, "max_steps = 4", "minutes = 1")
    flags = {"seed": 7, "data_path": ("other.txt",), "minutes": 2}
    steps = make_steps(read_recipe(str(recipe)), {"save_dir": "there"}, flags)
    first, second, *_ = (SimpleNamespace(**step.settings.flat()) for step in steps)
    assert (first.seed, first.data_path, first.minutes, first.save_dir) == (7, ("other.txt",), 1.5, "there")
    assert (second.seed, second.data_path, second.minutes) == (7, ("chats.jsonl",), 0.5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_steps = 4", "max_step = 4", "in [mine], unknown setting max_step. Did you mean max_steps?"),
        ("max_steps = 4", "max_steps = 0", "in [mine], --max_steps must be at least 1"),
        ("max_steps = 4", "from_resume = true", "resumes by itself"),
        ('load_from = "mine"\nverify', "verify", "No step before export makes its load_from"),
        ("verify = false", 'format = "transformers"\nquant = "q8_0"', "in [export], --quant q8_0 is for --format gguf"),
        ("[pretrain]", "epochs = 2\n[pretrain]", "Put it in a table"),
        ("[export]", "[exprot]", "Did you mean export?"),
        ('prompt = "Hello"', "", "would never end"),
        ("chats.jsonl", "absent.jsonl", "no file or folder 'absent.jsonl'"),
        ("[export]", '[again]\ncommand = "sft"\nsave_weight = "mine"\n[export]', "would both write mine"),
        ("[pretrain]", '[pretrain]\ndata_path = "text.jsonl"', "would use data_path"),
        ("[pretrain]", "minutes = 5\n[pretrain]\nminutes = 1", "must have its minutes"),
    ],
)
def test_a_mistake_in_a_late_step_is_found_before_the_first_is_run(old, new, message, recipe):
    edit(recipe, old, new)
    assert message in refusal("quickstart", config=recipe)
    assert not Path("out/pretrain").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(encoding, recipe):
    plain = read_recipe(str(recipe))
    recipe.write_text(RECIPE, encoding=encoding, newline="\r\n")
    assert read_recipe(str(recipe)) == plain


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_each_built_in_recipe_is_valid_and_states_its_time_and_memory(name):
    recipe = read_recipe(name)
    assert len(make_steps(recipe, recipe.shared, {"system": "Sort."} if name == "task" else {})) >= 3
    assert re.search("^# (Measured|Estimated)", recipe.path.read_text(), re.MULTILINE)
    assert name in refusal("quickstart", config="absent.toml")


@pytest.mark.slow
def test_the_classify_recipe_goes_from_a_table_to_a_modelfile_and_is_measured_on_unseen_rows(parrot):
    texts = [
        (f"{word} {number}", label) for word, label in (("fox", "pong"), ("owl", "never")) for number in range(100)
    ]
    Path("table.csv").write_text("Body,Team\n" + "".join(f"{text},{label}\n" for text, label in texts))
    shutil.copy(read_recipe("classify").path, "mine.toml")
    edit(Path("mine.toml"), PUBLIC_MODEL, parrot.as_posix())
    edit(Path("mine.toml"), "epochs = 5", "epochs = 5\nlearning_rate = 0.01")
    edit(Path("mine.toml"), "[export]", "[export]\nverify = false")
    flags = {"config": "mine.toml", "data_path": "table.csv", "columns": "prompt=Body,response=Team", "system": "Sort."}
    kindling("quickstart", **flags, overwrite=1)
    run = read_run(Path("out/classify/classifier"))
    # The untuned model guesses, and how well depends on the rounding of the processor that trained it.
    assert run["before"]["exact_match"] < run["after"]["exact_match"] == 1
    assert 'SYSTEM """Sort."""\nPARAMETER temperature 0\n' in Path("out/classify/Modelfile").read_text()


def test_an_evaluation_of_held_out_data_reads_the_recipes_own(recipe):
    edit(recipe, "[export]", '[eval]\nload_from = "pretrain"\ntask = "bpb"\nheld_out = true\n[export]')
    steps = make_steps(read_recipe(str(recipe)), {"data_path": ("text.xlsx",)}, {"overwrite": True, "sheet": "B"})
    assert steps[2].settings.flat()["data_path"] == ("text.xlsx",)
    assert [step.settings.flat()["sheet"] for step in steps[:3]] == ["B", None, "B"]


def test_a_recipes_system_prompt_goes_to_the_steps_that_read_conversations(recipe):
    steps = make_steps(read_recipe(str(recipe)), {"system": "Be brief."}, {})
    assert [step.settings.flat()["system"] for step in steps] == [None, "Be brief.", None, None]


def test_two_recipes_cannot_share_a_folder(recipe, monkeypatch):
    original, refusals = Loop.run, []
    monkeypatch.setattr(
        Loop, "run", lambda *arguments: refusals.append(attempt("quickstart", config=recipe)) or original(*arguments)
    )
    kindling("quickstart", config=recipe)
    assert all("Another recipe is running" in outcome.err for outcome in refusals)
    assert len(refusals) == 2


def test_a_newer_manifest_is_refused(recipe):
    Path("out").mkdir()
    Path("out/recipe.json").write_text('{"format_version": 2}')
    assert "Upgrade Kindling" in refusal("quickstart", config=recipe)


def every_stage(files):
    from kindling.app.commands.doctor.rehearsal import write_data

    write_data(Path())
    sampling = 'reward = "reward.py:spaces"\nmax_gen_len = 8\nnum_generations = 4\n'
    own = {"pretrain": 'tokenizer = "tokenizer"\nhidden_size = 32\nnum_hidden_layers = 1\n'}
    own |= dict.fromkeys(("sft", "lora", "dpo", "reward", "prm", "distill"), "")
    own |= dict.fromkeys(("grpo", "ppo", "agent"), sampling)
    data = {"pretrain": "text", "prm": "steps"}
    text = f'[tokenizer]\ndata_path = "{(files / "text.jsonl").as_posix()}"\n'
    for name, lines in own.items():
        text += f'[{name}]\ndata_path = "{data.get(name, "pairs")}.jsonl"\n{lines}'
        text += "max_steps = 12\nbatch_size = 2\nsave_interval = 2\nval_fraction = 0\n"
    Path("all.toml").write_text(text + '[export]\nload_from = "agent"\nverify = false\n')
    return ["tokenizer", *("full_sft" if name == "sft" else name for name in own), "agent-q8_0.gguf"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
@pytest.mark.slow
def test_24_kills_over_every_stage_lose_nothing_and_change_no_weight(files):
    """Each stage is killed twice, at a random part of the time that it took unbroken."""
    names, context = every_stage(files), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kindling.app.commands.quickstart", "torch._dynamo"])

    def start(folder):
        process = context.Process(
            target=main, args=(["quickstart", "--config=all.toml", f"--save_dir={folder}", "--device=cpu"],)
        )
        process.start()
        return process

    def reached(process, folder, name):
        """A step has begun once the one before it is finished."""
        earlier = Path(folder, names[max(0, names.index(name) - 1)])
        while name != names[0] and not ((earlier / "run.json").exists() and read_run(earlier)["status"] == "finished"):
            assert process.exitcode in (None, 0)
            time.sleep(0.002)
        return time.monotonic()

    process = start("whole")
    times = [reached(process, "whole", name) for name in names]
    process.join()
    rng, finished, kills = random.Random(0), {}, 0
    for name, began, ended in zip(names, times, [*times[1:], times[-1] + 0.05], strict=True):
        for _ in range(2):
            process = start("out")
            reached(process, "out", name)
            time.sleep(rng.uniform(0, ended - began))
            process.kill()
            process.join()
            assert process.exitcode in (0, -9)
            kills += process.exitcode == -9
            for path in Path("out").glob("*/*model.safetensors"):
                stamp = (path.stat().st_ino, path.stat().st_mtime_ns)
                assert read_run(path.parent)["status"] != "finished" or finished.setdefault(path, stamp) == stamp
    process = start("out")
    process.join()
    assert process.exitcode == 0
    assert kills >= 20
    made = [path for pattern in ("*/*model.safetensors", "*.gguf") for path in Path("whole").glob(pattern)]
    assert len(made) == 11
    assert [path for path in made if path.read_bytes() != Path("out", *path.parts[1:]).read_bytes()] == []

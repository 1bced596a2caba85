"""The commands, scripts and flags of version 0.1.0 keep working. Later versions may add to them.

`stored/flags_v1.json` lists that version's flags, and is never written again. To show that settings are accepted
without running the command, a test adds one known mistake after them. The command must then give the same message
as it gives for that mistake alone, so no test depends on a message's wording.
"""

import json
import re
import runpy
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest

from kindling.app import api
from kindling.app.cli import main
from support import ROOT, kindling, refusal

FLAGS = json.loads((ROOT / "tests/stored/flags_v1.json").read_text(encoding="utf-8"))
COMMANDS = sorted({command for flag in FLAGS for command in flag["commands"].split()})
TRAINING = "tokenizer pretrain sft lora dpo reward prm distill grpo ppo agent".split()
RECIPE_STEPS = [command for command in COMMANDS if command not in ("quickstart", "web", "serve")]
EXAMPLES = {"int": 2, "float": 0.5, "bool": True, "str": "text", "list": ["one", "two"]}
SCRIPTS = {
    "scripts/chat.py": "chat",
    "scripts/convert_model.py": "export",
    "scripts/eval_llm.py": "eval",
    "scripts/eval_toolcall.py": "eval",
    "scripts/serve_openai_api.py": "serve",
    "scripts/train_agent.py": "agent",
    "scripts/train_distillation.py": "distill",
    "scripts/train_dpo.py": "dpo",
    "scripts/train_full_sft.py": "sft",
    "scripts/train_grpo.py": "grpo",
    "scripts/train_lora.py": "lora",
    "scripts/train_ppo.py": "ppo",
    "scripts/train_pretrain.py": "pretrain",
    "scripts/train_prm.py": "prm",
    "scripts/train_reward.py": "reward",
    "scripts/train_tokenizer.py": "tokenizer",
    "web_demo.py": "web",
}
# CHANGELOG.md has the upgrade step for each.
NEW_DEFAULTS = {
    "weight_decay",  # It is still 0.1, except in many epochs of pretraining, where that was worse than no training.
    "sft_weight",  # At 0, DPO taught a public model to offer help instead of answering.
}
SAMPLING = "max_new_tokens temperature top_k top_p repetition_penalty seed"
# The keywords of these functions are flags of `kindling chat`.
KEYWORDS = {
    "load": "device dtype lora_weight tokenizer save_dir inference_rope_scaling",
    "generate": SAMPLING,
    "chat": f"{SAMPLING} system open_thinking tools tools_file max_turns",
}


@pytest.fixture(autouse=True)
def help_is_not_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")


def flags_of(command):
    return [flag for flag in FLAGS if command in flag["commands"].split()]


def example(flag):
    return flag["choices"][0] if "choices" in flag else flag.get("example", EXAMPLES[flag["type"]])


def spellings(flags):
    """Return a value for every flag three times: by name, by alias where it has one, and by name with dashes."""
    flags = [flag for flag in flags if flag["name"] != "config"]
    return [
        {flag["name"]: example(flag) for flag in flags},
        {flag.get("alias", flag["name"]): example(flag) for flag in flags},
        {flag["name"].replace("_", "-"): example(flag) for flag in flags},
    ]


def accepts_flags(command, values):
    """The mistake is a missing --config file, which can be looked for only once the flags have been parsed."""
    return refusal(command, **values, config="absent.toml") == refusal(command.split()[0], config="absent.toml")


def accepts_keys(refuse, values):
    """The mistake is an unknown key, and then a value of no usable type, since either check may come first."""
    for key, value in (("no_such_key", 1), (list(values)[-1], [[1]])):
        others = {name: given for name, given in values.items() if name != key}
        message = refuse({key: value})
        assert key.replace("-", "_") in message.replace("-", "_")
        if refuse(others | {key: value}) != message:
            return False
    return True


def write_toml(values, heading=""):
    lines = [f"{key} = {json.dumps(value)}" for key, value in values.items()]
    Path("given.toml").write_text("\n".join([heading, *lines]), encoding="utf-8")
    return "given.toml"


def config_refusal(command, values):
    return refusal(command, config=write_toml(values))


def recipe_refusal(command, values):
    """A chat is a step only if it has a prompt. A recipe resumes by itself, and refuses `from_resume`."""
    values = {key: value for key, value in values.items() if key not in ("from_resume", "from-resume")}
    prompt = {"prompt": "Hello"} if command == "chat" and "prompt" not in values else {}
    return refusal("quickstart", config=write_toml({"command": command} | prompt | values, "[step]"))


def python_refusal(function, values):
    with pytest.raises(api.UserError) as error:
        function(**values)
    return str(error.value)


def shown_default(text):
    """Return the default that a flag's help shows, as a number where it is one, or None if it shows none."""
    if not (found := re.search(r"\(default: ([^)]*)\)", " ".join(text.split()))):
        return None
    shown = found[1].strip("(',)")
    shown = {"true": "1", "on": "1", "false": "0", "off": "0"}.get(shown.lower(), shown)
    return float(shown) if re.fullmatch(r"\d+(\.\d+)?(e-?\d+)?", shown) else shown


def is_described(flag, help_text):
    """A default of 0 need not be shown, and an automatic one may be described in any way."""
    default = flag.get("default")
    default = " ".join(default) if isinstance(default, list) else default
    if flag.get("positional"):
        return default is None or f"(default: {default})" in help_text
    entries = re.split(r"\n[\s│]*(?=-)", help_text)
    shown = [shown_default(entry) for entry in entries if re.match(rf"(-\w, )?--{flag['name']}\b", entry)]
    return any(default is None or found == default or (found is None and not default) for found in shown)


def changed_in_help(command, help_text):
    flags = [flag for flag in flags_of(command) if flag["name"] not in NEW_DEFAULTS]
    return [flag["name"] for flag in flags if not is_described(flag, help_text)]


def missing_choices(command, flag):
    """The message for a wrong choice lists the right ones."""
    wrong = "no_such_choice"
    message = refusal(f"{command} {wrong}" if flag.get("positional") else f"{command} --{flag['name']} {wrong}")
    return set(flag["choices"]) - set(re.findall(r"[\w-]+", message))


def run_script(script, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return stop.value.code


@pytest.mark.parametrize("arguments", [[], ["help"], ["-h"], ["--help"]], ids=str)
def test_help_lists_every_command(arguments):
    assert len(COMMANDS) == 21
    assert set(COMMANDS) <= set(kindling(" ".join(arguments)).out.split())


def test_the_installed_command_is_main():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    module, _, name = project["scripts"]["kindling"].partition(":")
    assert getattr(sys.modules[module], name) is main


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_every_flag_with_its_default(command):
    assert changed_in_help(command, kindling(f"{command} --help").out) == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_script_has_the_flags_and_defaults_of_its_command(script, monkeypatch, capsys):
    assert run_script(script, ["--help"], monkeypatch) == 0
    assert changed_in_help(SCRIPTS[script], capsys.readouterr().out) == []


def test_the_tool_call_script_chooses_its_task(monkeypatch, capsys):
    assert run_script("scripts/eval_toolcall.py", ["--samples=2"], monkeypatch) == 2
    assert capsys.readouterr().err.endswith(refusal("eval", task="toolcall", samples=2))
    assert refusal("eval", task="toolcall", samples=2) != refusal("eval", samples=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_accepted(command):
    positional = [example(flag) for flag in flags_of(command) if flag.get("positional")]
    named = [flag for flag in flags_of(command) if not flag.get("positional")]
    for values in spellings(named):
        assert accepts_flags(" ".join([command, *positional]), values)


@pytest.mark.parametrize("value", ["", "0", "1", "true", "False", "yes", "no"])
def test_a_switch_takes_a_truth_value_or_none(value):
    for command in ("sft", "eval"):
        switches = [f"--{flag['name']} {value}" for flag in flags_of(command) if flag["type"] == "bool"]
        assert accepts_flags(" ".join([command, *switches]), {})


@pytest.mark.parametrize("command", COMMANDS)
def test_every_choice_is_offered(command):
    lost = {flag["name"]: missing_choices(command, flag) for flag in flags_of(command) if "choices" in flag}
    assert not any(lost.values()), lost


def test_a_choice_may_be_in_capitals():
    assert refusal("export", load_from="absent", quant="Q8_0") == refusal("export", load_from="absent", quant="q8_0")


@pytest.mark.parametrize("command", ["chat --weight", "eval --weight", "export --weight", "inspect --from_weight"])
def test_an_alias_names_the_model_as_load_from_does(command, files):
    data = {"data_path": files / "chats.jsonl"} if command.startswith("inspect") else {}
    assert "absent_model" in refusal(f"{command} absent_model", **data)
    assert refusal(f"{command} absent_model", **data) == refusal(command.split()[0], load_from="absent_model", **data)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_a_key_of_a_config_file(command):
    for values in spellings(flags_of(command)):
        assert accepts_keys(partial(config_refusal, command), values)


@pytest.mark.parametrize("command", RECIPE_STEPS)
def test_every_flag_is_a_key_of_a_recipe_step(command):
    for values in spellings(flags_of(command)):
        assert accepts_keys(partial(recipe_refusal, command), values)


def test_the_shipped_recipes_are_offered():
    offered = re.findall(r"\w+", refusal("quickstart", config="absent"))
    assert {"books", "gsm8k", "notes", "overnight", "starter"} <= set(offered)


@pytest.mark.parametrize("stage", TRAINING)
def test_every_training_flag_is_a_keyword_of_train(stage):
    for values in spellings(flags_of(stage))[:2]:
        assert accepts_keys(partial(python_refusal, partial(api.train, stage)), values)


def test_every_export_flag_is_a_keyword_of_export(tuned):
    values = {flag["name"]: example(flag) for flag in flags_of("export") if flag["name"] != "load_from"}
    assert accepts_keys(partial(python_refusal, partial(api.export, tuned)), values)


@pytest.mark.parametrize("name", KEYWORDS)
def test_the_other_functions_keep_their_keywords(name, tuned):
    arguments = [tuned] if name == "load" else [api.load(tuned), "Hello"]
    examples = {flag["name"]: example(flag) for flag in flags_of("chat")}
    values = {keyword: examples[keyword] for keyword in KEYWORDS[name].split()}
    assert accepts_keys(partial(python_refusal, partial(getattr(api, name), *arguments)), values)


@pytest.mark.parametrize("change", [{"never_offered": 1}, {"max_steps": 0.5}, {"save_dir": ["one", "two"]}], ids=str)
def test_a_lost_flag_or_a_changed_type_would_be_noticed(change):
    values = change | spellings(flags_of("sft"))[0] | change
    assert not accepts_flags("sft", values)
    assert not accepts_keys(partial(config_refusal, "sft"), values)
    assert not accepts_keys(partial(recipe_refusal, "sft"), values)
    assert not accepts_keys(partial(python_refusal, partial(api.train, "sft")), values)


def test_a_changed_default_or_a_lost_choice_would_be_noticed():
    assert changed_in_help("agent", kindling("grpo --help").out) == ["save_weight", "tools"]
    assert changed_in_help("sft", kindling("lora --help").out) == ["from_weight", "lora_rank", "save_weight"]
    assert not is_described({"name": "never_offered"}, kindling("sft --help").out)
    assert missing_choices("dpo", {"name": "loss_type", "choices": ["ipo", "never_offered"]}) == {"never_offered"}

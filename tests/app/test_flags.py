import re
import shlex
import tomllib

import pytest

from kindling.app.cli.commands import COMMANDS, find_command
from kindling.app.cli.flags import parse
from kindling.app.commands.chat import ChatSettings
from kindling.base.errors import UserError
from kindling.trainer.algorithms.sft import SftSettings
from support import ROOT, attempt, kindling, refusal


def test_a_flag_outranks_the_file_which_outranks_the_default(tmp_path):
    (tmp_path / "run.toml").write_text('seed = 3\nbatch-size = 2\ndata_path = "a.txt"\n', encoding="utf-8-sig")
    settings = parse(SftSettings, ["--config", "run.toml", "--batch-size", "8", "--overwrite"], "sft")
    assert settings == SftSettings.from_flat({"seed": 3, "batch_size": 8, "data_path": ("a.txt",), "overwrite": True})


@pytest.mark.parametrize("prompt", ["-5+3", "--help me please", "a=b", "100%"])
def test_a_prompt_is_never_taken_for_a_flag(prompt):
    assert parse(ChatSettings, ["--prompt", prompt], "chat").prompt == prompt


@pytest.mark.parametrize(
    ("command", "toml", "message"),
    [
        ("pretrian", "", "Did you mean pretrain?"),
        ("sft --learning_rat 1", "", "Did you mean --learning_rate?"),
        ("sft --epochs many", "", "--epochs"),
        ("sft --config run.toml", "epoch = 2", "Did you mean epochs?"),
        ("sft --config run.toml", 'epochs = "2"', "must be a whole number"),
        ("sft --config run.toml", "epochs = = 2", "not valid TOML"),
        ("sft --config absent.toml", "", "absent.toml"),
    ],
)
def test_a_mistake_gets_one_message_with_a_remedy(command, toml, message, tmp_path):
    (tmp_path / "run.toml").write_text(toml)
    assert message in refusal(command)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    outcome = attempt(f"{command} --help")
    assert outcome.status == 0
    assert "--config" in outcome.out


def test_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert kindling("--version").out == f"kindling {version}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_opens_with_an_example_that_parses(command):
    _usage, _summary, example, *_ = kindling(f"{command} --help").out.split("\n\n")
    heading, program, name, *arguments = shlex.split(example)
    assert (heading, program, name) == ("Example:", "kindling", command)
    settings_class, _ = find_command(command)
    assert parse(settings_class, arguments, command).given()
    with pytest.raises(UserError, match="Unknown flag"):
        parse(settings_class, [*arguments, "--no_such_flag"], command)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_common_flags_first_and_each_flag_once(command):
    sections = kindling(f"{command} --help").out.split("\n\n")[3:]
    listed = [[name.lower() for name in re.findall(r"^  (?:-h, )?(?:--)?(\w+)", text, re.M)] for text in sections]
    if common := COMMANDS[command].common_flags.split():
        assert sections[0].startswith("Common flags:")
        assert listed[0] == common
    settings_class, _ = find_command(command)
    assert sorted(name for names in listed for name in names) == sorted({*settings_class.flags(), "config", "help"})

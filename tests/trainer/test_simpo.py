"""SimPO is `kindling dpo` with length-normalized rewards, a target margin and no reference model."""

import json
import math
import shutil
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from kindling.trainer.algorithms.dpo import DpoSettings, PreferenceData, simpo_loss, simpo_margins
from kindling.trainer.data import DataSource
from kindling.trainer.loop import Loop
from kindling.trainer.reference import Reference
from support import (
    exchange,
    interrupted,
    kindling,
    need,
    read_rows,
    read_run,
    refusal,
    stories,
    tokenizer,
    write_rows,
)


@pytest.fixture(scope="module")
def flags(tmp_path_factory, tuned):
    """The chosen reply ends with thanks, and may be shorter or longer than the rejected one."""
    texts = [text.split() for text in dict.fromkeys(stories(200, seed=2))]
    pairs = [
        {
            "prompt": " ".join(words[:9]),
            "chosen": " ".join(words[9 : 10 + len(words) % 5]) + " thanked",
            "rejected": " ".join(words[9:12]),
        }
        for words in texts
    ]
    path = write_rows(tmp_path_factory.mktemp("simpo") / "pairs.jsonl", pairs)
    return {"loss_type": "simpo", "from_weight": tuned, "data_path": path, "val_fraction": 0.2}


def weights(folder):
    return next(folder.glob("*model.safetensors")).read_bytes()


def test_the_loss_matches_numbers_worked_out_on_paper():
    # The means per token are -1 and -2, and then -3 and -2. The sums would rank both pairs the other way.
    margin = simpo_margins(torch.tensor([[-8.0, -4.0], [-3.0, -10.0]]), torch.tensor([[8, 2], [1, 5]]))
    assert margin.tolist() == [1, -1]
    # 2 * margin - 1 is 1 and -3. So the losses are ln(1 + 1/e) and ln(1 + e^3).
    assert simpo_loss(margin, beta=2, gamma=1).tolist() == pytest.approx([0.313262, 3.048587], abs=1e-6)
    assert simpo_loss(margin, beta=2, gamma=2)[0].item() == pytest.approx(math.log(2))
    smoothed = simpo_loss(margin, beta=2, gamma=1, smoothing=0.25)
    assert smoothed.tolist() == pytest.approx([0.313262 + 0.25 * 1, 3.048587 - 0.25 * 3], abs=1e-6)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_validation_matches_trl_on_the_logits_of_transformers(flags, tuned, tmp_path):
    need(find_spec("trl"), "trl")
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.cpo import CPOTrainer

    pairs = read_rows(flags["data_path"])
    train = write_rows(tmp_path / "train.jsonl", pairs[12:])
    held_out = write_rows(tmp_path / "val.jsonl", pairs[:12])
    given = {"beta": 2.5, "simpo_gamma": 1.4, "label_smoothing": 0.1, "sft_weight": 0.3}
    kindling("dpo", loss_type="simpo", from_weight=tuned, data_path=train, val_path=held_out, max_steps=3, **given)

    model = AutoModelForCausalLM.from_pretrained("out/dpo").requires_grad_(False)
    template = AutoTokenizer.from_pretrained("out/dpo")

    def mean_log_prob(prompt, reply):
        prompt_ids = template.apply_chat_template(exchange(prompt), add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([[*prompt_ids, *template.encode(reply), template.eos_token_id]])
        labels = ids.clone()
        labels[:, : len(prompt_ids)] = -100
        return CPOTrainer.get_batch_logps(model(ids).logits, labels, average_log_prob=True)

    chosen = torch.cat([mean_log_prob(pair["prompt"], pair["chosen"]) for pair in pairs[:12]])
    rejected = torch.cat([mean_log_prob(pair["prompt"], pair["rejected"]) for pair in pairs[:12]])
    trainer = SimpleNamespace(loss_type="simpo", alpha=0.0, accelerator=SimpleNamespace(device="cpu"), **given)
    losses, chosen_rewards, rejected_rewards = CPOTrainer.cpo_loss(trainer, chosen, rejected)
    expected = {
        "val_loss": losses.mean().item(),
        "accuracy": (chosen_rewards > rejected_rewards).float().mean().item(),
        "margin": (chosen_rewards - rejected_rewards).mean().item(),
    }
    assert read_run(tmp_path / "out/dpo")["after"] == pytest.approx(expected, abs=1e-4)


def test_simpo_has_its_own_defaults_and_a_given_value_replaces_them():
    def beta_and_gamma(**values):
        settings = DpoSettings.from_flat({"loss_type": "simpo", **values})
        return settings.beta, settings.target_margin

    assert beta_and_gamma() == (2, 1)
    assert beta_and_gamma(beta=0.1) == (0.1, 0.05)
    assert beta_and_gamma(simpo_gamma=0) == (2, 0)
    assert [DpoSettings.from_flat({"loss_type": name}).sft_weight for name in ("dpo", "simpo")] == [0.1, 0.5]
    assert DpoSettings.flags()["beta"].default == 0.1
    assert [DpoSettings.from_flat({"loss_type": name}).beta for name in ("dpo", "ipo")] == [0.1, 0.1]


@pytest.mark.parametrize("loss_type", ["dpo", "ipo"])
def test_the_margin_is_refused_with_another_loss(loss_type, flags):
    assert "--loss_type simpo" in refusal("dpo", **flags | {"loss_type": loss_type}, simpo_gamma=0)


@pytest.mark.parametrize(("loss_type", "has_reference"), [("simpo", False), ("dpo", True)])
def test_only_dpo_opens_fingerprints_and_counts_a_reference(loss_type, has_reference, flags, monkeypatch, tmp_path):
    opened = []
    original = Reference.__init__

    def noting(reference, *arguments):
        opened.append(reference)
        original(reference, *arguments)

    monkeypatch.setattr(Reference, "__init__", noting)
    kindling("dpo", **flags | {"loss_type": loss_type}, max_steps=2)
    assert bool(opened) == has_reference
    assert (" from " in read_run(tmp_path / "out/dpo")["data"]["fingerprint"]) == has_reference
    values = {"loss_type": loss_type, "from_weight": str(flags["from_weight"]), "data_path": (str(flags["data_path"]),)}
    settings = DpoSettings.from_flat(values)
    assert PreferenceData(settings, DataSource(settings.data, tokenizer())).needs.reference == has_reference


def test_micro_batch_size_does_not_change_the_gradient(flags, monkeypatch):
    gradients = []
    accumulate = Loop.accumulate

    def noting(loop, *arguments):
        sums = accumulate(loop, *arguments)
        gradients.append(torch.cat([weight.grad.flatten() for weight in loop.model.backbone.parameters()]))
        return sums

    monkeypatch.setattr(Loop, "accumulate", noting)
    same = flags | {"max_steps": 2, "optimizer": "adamw", "learning_rate": 1e-5, "overwrite": 1}
    for size in (6, 1):
        kindling("dpo", **same, batch_size=size, accumulation_steps=6 // size)
    for whole, split in zip(gradients[:2], gradients[2:], strict=True):
        assert (whole - split).norm() < 1e-3 * whole.norm()
    assert (gradients[0] - gradients[1]).norm() > 0.1 * gradients[0].norm()


@pytest.mark.parametrize(
    ("started_with", "resumed_with"),
    [
        ({}, {}),
        ({"beta": 0.1}, {}),  # This is DPO's default, which must not be taken for a missing value.
        ({"beta": 5, "simpo_gamma": 0.3, "lora_rank": 4, "lora_dropout": 0.1}, {"loss_type": "simpo"}),
    ],
)
def test_resume_is_exact(started_with, resumed_with, flags, monkeypatch, tmp_path):
    given = flags | started_with | {"max_steps": 8, "batch_size": 3}
    kindling("dpo", **given, save_weight="whole")
    assert interrupted(monkeypatch, "dpo", 3, **given).status == 130
    assert "Resuming from step 3" in kindling("dpo", from_resume=1, **resumed_with).err
    assert weights(tmp_path / "out/dpo") == weights(tmp_path / "out/whole")
    assert read_run(tmp_path / "out/dpo")["settings"]["beta"] == started_with.get("beta", 2)


def test_resume_refuses_another_beta_and_does_not_need_the_starting_model(flags, tuned, monkeypatch, tmp_path):
    shutil.copytree(tuned, tmp_path / "start")
    interrupted(monkeypatch, "dpo", 2, **flags | {"from_weight": "start"}, beta=5, max_steps=4)
    shutil.rmtree(tmp_path / "start")
    assert "started with 5" in refusal("dpo", from_resume=1, loss_type="simpo", beta=2)
    assert "Resuming from step 2" in kindling("dpo", from_resume=1).err


def test_a_dpo_run_that_was_stored_without_the_margin_resumes(flags, monkeypatch, tmp_path):
    given = flags | {"loss_type": "dpo", "max_steps": 4}
    kindling("dpo", **given, save_weight="whole")
    interrupted(monkeypatch, "dpo", 2, **given)
    run = read_run(tmp_path / "out/dpo")
    del run["settings"]["simpo_gamma"]
    (tmp_path / "out/dpo/run.json").write_text(json.dumps(run), encoding="utf-8")
    assert "Resuming from step 2" in kindling("dpo", from_resume=1).err
    assert weights(tmp_path / "out/dpo") == weights(tmp_path / "out/whole")


def test_a_tiny_model_learns_held_out_preferences(flags, tmp_path):
    kindling("dpo", **flags, max_steps=60, learning_rate=2e-3)
    run = read_run(tmp_path / "out/dpo")
    assert run["before"]["accuracy"] < 0.6
    assert run["after"]["accuracy"] > 0.9
    assert run["after"]["margin"] > 1
    assert run["after"]["val_loss"] < 0.5 * run["before"]["val_loss"]

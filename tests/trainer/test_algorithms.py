"""What holds for each algorithm on the one loop, and each one's own maths."""

import json
import math
import shutil
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from kindling.dataset.starter.judgements import solution
from kindling.device.kernels.cross_entropy import label_log_probs
from kindling.eval.reward_model import score_steps
from kindling.model import load
from kindling.trainer.algorithms.distillation.teacher import distillation_loss
from kindling.trainer.algorithms.dpo import dpo_loss, ipo_loss, margins
from kindling.trainer.algorithms.reward import bradley_terry_loss
from kindling.trainer.loop import Loop
from support import TINY, exchange, interrupted, kindling, read_rows, read_run, refusal, stories, write_rows

STAGES = ["dpo", "reward", "prm", "distill"]
EACH = pytest.mark.parametrize("stage", STAGES)
WHOLE_AND_LORA = pytest.mark.parametrize("rank", [0, 4])


@pytest.fixture(scope="module")
def flags(tmp_path_factory, files, pretrained, tuned):
    """For each stage. The chosen reply ends with thanks, and a step is wrong where it ends with a question mark."""
    folder, rng = tmp_path_factory.mktemp("judged"), Random(0)
    texts = [text.split() for text in dict.fromkeys(stories(200, seed=2))]
    pairs = [
        {
            "prompt": " ".join(words[:9]),
            "chosen": " ".join(words[9 : 10 + len(words) % 5]) + " thanked",
            "rejected": " ".join(words[9:12]),
        }
        for words in texts
    ]
    solutions = [solution(rng) for _ in range(200)]
    for row in solutions:
        row["completions"] = [
            step + "?" * (not right) for step, right in zip(row["completions"], row["labels"], strict=True)
        ]
    judging = {"from_weight": tuned, "data_path": write_rows(folder / "pairs.jsonl", pairs), "val_fraction": 0.2}
    return {
        "dpo": judging,
        "reward": judging,
        "prm": judging | {"data_path": write_rows(folder / "steps.jsonl", solutions)},
        "distill": {"from_weight": pretrained, "teacher": tuned, "data_path": files / "chats.jsonl", "max_seq_len": 64},
    }


def weights(folder):
    return load_file(next(folder.glob("*model.safetensors")))


def measured(task, **flags):
    return json.loads(kindling("eval --json", task=task, **flags).out)


def test_dpo_sums_log_ratios_over_the_reply():
    margin = margins(torch.tensor([[2 * 0.5, 4 * -0.5]]) - 7, torch.full((1, 2), -7.0))
    assert dpo_loss(margin, beta=0.1).item() == pytest.approx(0.554355, abs=1e-6)
    assert dpo_loss(margin, 0.1, smoothing=0.25).item() == pytest.approx(0.554355 + 0.25 * 0.3, abs=1e-6)
    assert ipo_loss(margin, beta=0.1).item() == pytest.approx((3 - 5) ** 2)
    assert bradley_terry_loss(torch.tensor([[math.log(3), 0]])).item() == pytest.approx(-math.log(0.75))


def test_the_divergence_runs_the_way_that_it_says():
    student, teacher = torch.tensor([0.5, 0.5]).log(), torch.tensor([0.9, 0.1]).log()
    assert distillation_loss(student, teacher, 1, reverse=False).item() == pytest.approx(0.368064, abs=1e-6)
    assert distillation_loss(student, teacher, 1, reverse=True).item() == pytest.approx(0.510826, abs=1e-6)
    assert distillation_loss(student, teacher, 2, False).item() == pytest.approx(
        4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)), abs=1e-6
    )


def test_chunks_change_neither_log_probabilities_nor_their_gradient():
    torch.manual_seed(0)
    hidden, head, labels = torch.randn(7, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True), torch.arange(7)
    plain, chunked = (hidden @ head.T).log_softmax(-1).diagonal(), label_log_probs(hidden, head, labels, chunk=3)
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(values @ labels.float(), (hidden, head)) for values in (chunked, plain))
    )


@EACH
def test_micro_batch_size_does_not_change_the_gradient(stage, flags, monkeypatch):
    gradients, accumulate = [], Loop.accumulate

    def noting(loop, *arguments):
        sums = accumulate(loop, *arguments)
        gradients.append(torch.cat([weight.grad.flatten() for weight in loop.model.backbone.parameters()]))
        return sums

    monkeypatch.setattr(Loop, "accumulate", noting)
    for size in (6, 1):
        kindling(
            stage,
            **flags[stage],
            batch_size=size,
            accumulation_steps=6 // size,
            max_steps=2,
            optimizer="adamw",
            learning_rate=1e-5,
            overwrite=1,
        )
    for whole, split in zip(gradients[:2], gradients[2:], strict=True):
        assert (whole - split).norm() < 1e-3 * whole.norm()
    assert (gradients[0] - gradients[1]).norm() > 0.05 * gradients[0].norm()


@EACH
@WHOLE_AND_LORA
def test_resume_is_exact(stage, rank, flags, monkeypatch, tmp_path):
    given = (
        flags[stage] | {"max_steps": 12, "batch_size": 3, "lora_rank": rank} | ({"lora_dropout": 0.1} if rank else {})
    )
    kindling(stage, **given, save_weight="whole")
    assert interrupted(monkeypatch, stage, 5, **given).status == 130
    kindling(stage, from_resume=1)
    torch.testing.assert_close(weights(tmp_path / "out" / stage), weights(tmp_path / "out/whole"), rtol=0, atol=0)
    assert read_run(tmp_path / "out" / stage)["after"] == read_run(tmp_path / "out/whole")["after"]


@WHOLE_AND_LORA
def test_dpo_starts_at_log_2_and_gains_on_held_out_pairs_after_reloading(rank, flags, tuned, tmp_path):
    kindling("dpo", **flags["dpo"], lora_rank=rank, max_steps=30)
    assert read_rows(tmp_path / "out/dpo/metrics.jsonl")[0]["loss"] == pytest.approx(0.693147, abs=1e-5)
    run, exam = (
        read_run(tmp_path / "out/dpo"),
        {"data_path": flags["dpo"]["data_path"], "held_out": 1, "reference": tuned},
    )
    assert (run["before"]["accuracy"], run["after"]["accuracy"] > 0.9) == (0.5, True)
    assert measured("preference", load_from="dpo", **exam)["score"] > 0.9
    assert measured("preference", load_from=tuned, **exam)["score"] == 0.5  # Every pair is a tie.


def test_by_default_dpo_keeps_the_chosen_replies_likelier_than_its_plain_loss_does(flags, tmp_path):
    def last_sft_loss(**given):
        kindling("dpo", **flags["dpo"], **given, max_steps=30, overwrite=1)
        return [row["sft_loss"] for row in read_rows(tmp_path / "out/dpo/metrics.jsonl") if "sft_loss" in row][-1]

    assert last_sft_loss() < last_sft_loss(sft_weight=0)


@WHOLE_AND_LORA
def test_from_an_adapter_the_reference_is_the_base_with_that_adapter(rank, flags, files, pretrained, tmp_path):
    kindling("lora", from_weight=pretrained, data_path=files / "chats.jsonl", lora_rank=4, max_steps=10)
    kindling("dpo", **flags["dpo"] | {"from_weight": "lora"}, lora_rank=rank, max_steps=3, log_interval=1)
    first, *later = (row["loss"] for row in read_rows(tmp_path / "out/dpo/metrics.jsonl"))
    assert first == pytest.approx(0.693147, abs=1e-5)
    assert later[-1] < 0.69


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        (
            "dpo",
            [{"beta": 0.5}, {"loss_type": "ipo"}, {"label_smoothing": 0.3}, {"sft_weight": 1}, {"max_seq_len": 32}],
        ),
        ("distill", [{"alpha": 0}, {"temperature": 3}, {"kl": "reverse"}]),
    ],
)
def test_each_setting_of_an_algorithm_changes_its_loss(stage, changes, flags, tmp_path):
    losses = set()
    for change in [{}, *changes]:
        kindling(stage, **flags[stage] | change, max_steps=2, overwrite=1)
        losses.add(read_rows(tmp_path / "out" / stage / "metrics.jsonl")[-1]["loss"])
    assert len(losses) == len(changes) + 1


def test_distilling_with_all_weight_on_the_labels_is_sft(flags, tmp_path):
    same = flags["distill"] | {"max_steps": 3, "optimizer": "adamw", "val_fraction": 0.1}
    kindling("distill", **same, alpha=1)
    kindling("sft", **{name: value for name, value in same.items() if name != "teacher"})
    sft = read_run(tmp_path / "out/full_sft")["after"]
    del sft["general_bpb"]  # Only SFT measures what the model forgets.
    assert read_run(tmp_path / "out/distill")["after"] == pytest.approx(sft, rel=1e-4)


@pytest.mark.parametrize("teacher_has_experts", [0, 1])
def test_teacher_and_student_may_differ_in_size_and_kind(teacher_has_experts, pretraining, files, tmp_path):
    kindling("pretrain", **pretraining | {"hidden_size": 48}, use_moe=teacher_has_experts, vocab_size=520, max_steps=40)
    student = TINY | {"from_weight": "none", "use_moe": 1 - teacher_has_experts, "data_path": files / "text.jsonl"}
    kindling("distill", **student, teacher="pretrain", alpha=0, max_steps=30)
    run = read_run(tmp_path / "out/distill")
    assert run["after"]["val_loss"] < 0.7 * run["before"]["val_loss"]


def stock(folder, kind, rank, base, labels):
    import transformers
    from peft import PeftModel

    loader = getattr(transformers, f"AutoModelFor{kind}Classification")
    model = (
        PeftModel.from_pretrained(loader.from_pretrained(base, num_labels=labels), folder)
        if rank
        else loader.from_pretrained(folder)
    )
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


@WHOLE_AND_LORA
def test_a_reward_model_learns_and_transformers_gives_the_same_scores(rank, flags, tuned, tmp_path):
    data = flags["reward"]["data_path"]
    kindling("reward", data_path=data, from_weight=tuned, lora_rank=rank, max_steps=40)
    assert measured("preference", load_from="reward", data_path=data, held_out=1)["score"] > 0.9
    kindling("export", load_from="reward", format="transformers", output="merged")
    _, *sides = read_rows(tmp_path / "out/reward/samples.jsonl")[-1]["text"].split("[")
    ours = [float(side.split()[1].rstrip("]")) for side in sides]
    for folder, adapted in ((tmp_path / "out/reward", rank), (tmp_path / "merged", 0)):
        model, tokenizer = stock(folder, "Sequence", adapted, tuned, labels=1)
        pairs = [[exchange(row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in read_rows(data)]
        rewards = model(
            **tokenizer.apply_chat_template(
                [chat for pair in pairs for chat in pair], padding=True, return_tensors="pt"
            )
        ).logits.view(-1, 2)
        assert (rewards - torch.tensor(ours)).abs().amax(dim=1).min() < 0.006
        assert ours[0] - ours[1] > 0.1


@WHOLE_AND_LORA
def test_a_prm_learns_and_transformers_gives_the_same_scores(rank, flags, tuned, tmp_path):
    kindling("prm", **flags["prm"], lora_rank=rank, max_steps=120)
    assert measured("steps", load_from="prm", data_path=flags["prm"]["data_path"], held_out=1)["score"] > 0.9
    model, tokenizer = stock(tmp_path / "out/prm", "Token", rank, tuned, labels=2)
    prompt, steps = exchange("Step by step: 1 + 2 + 13"), ["1 + 2 = 3", "3 + 13 = 15?"]
    ids, expected = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"], []
    for step in steps:
        ids += tokenizer.encode(f"{step}\n")
        expected.append(model(torch.tensor([ids])).logits[0, -1].softmax(-1)[1].item())
    beside_others = score_steps(load("prm"), [(exchange("long " * 50), ["a"]), (prompt, steps), (prompt, [])])
    assert beside_others[1:] == [pytest.approx(expected, abs=1e-5), []]
    assert expected[0] > expected[1]


def test_a_classifier_is_refused_where_a_chat_model_is_needed_and_the_other_way_round(flags, files, tuned):
    kindling("reward", **flags["reward"], max_steps=1)
    for command in ("chat --prompt a", "serve --port 0", "export", "eval --task math", "eval --task steps"):
        assert "is a reward model" in refusal(command, load_from="reward")
    for stage in ("dpo", "prm"):
        assert "is a reward model" in refusal(stage, **flags[stage] | {"from_weight": "reward"})
    assert "is a reward model" in refusal("distill", **flags["distill"] | {"teacher": "reward"})
    assert "a process reward model is needed" in refusal("eval --task math", load_from=tuned, prm=tuned, samples=2)


def test_data_or_models_that_cannot_teach_are_refused_before_training(flags, files, tmp_path):
    one_class = write_rows(
        tmp_path / "a.jsonl", [{"prompt": f"{n}", "steps": ["a"], "labels": [True]} for n in range(9)]
    )
    assert "only one class" in refusal("prm", **flags["prm"] | {"data_path": one_class})
    kindling("pretrain", **TINY, data_path=files / "text.jsonl", vocab_size=300, max_steps=1)
    assert "another vocabulary" in refusal("distill", **flags["distill"] | {"teacher": "pretrain"})
    assert "--from_weight" in refusal("dpo", data_path=flags["dpo"]["data_path"], from_weight="none")
    assert "would replace" in refusal(
        "distill",
        **flags["distill"] | {"from_weight": "none", "teacher": "pretrain"},
        save_weight="pretrain",
        overwrite=1,
    )
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["pretrain"]


def test_dpo_does_not_resume_against_another_reference(flags, tuned, pretrained, tmp_path, monkeypatch):
    shutil.copytree(tuned, tmp_path / "start")
    interrupted(monkeypatch, "dpo", 2, **flags["dpo"] | {"from_weight": "start"}, max_steps=4)
    shutil.copy(pretrained / "model.safetensors", tmp_path / "start")
    assert "its reference, teacher" in refusal("dpo", from_resume=1)


def test_each_runs_bare_on_the_starter_data(little_starter_data, tmp_path):
    for stage in reversed(STAGES):
        said = kindling(stage, hidden_size=16, num_hidden_layers=1, max_steps=2).err
        assert ", before -> after" in said
        assert ("There is no full_sft model yet" in said) == (stage == "distill")
        assert read_run(tmp_path / "out" / stage)["lineage"]["starter"]

"""Real `torchrun` jobs: two gloo ranks on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from random import Random

import pytest
from safetensors.torch import load_file

from kindling.dataset.starter import judgements
from kindling.model.loading import save
from support import ROOT, interrupted, kindling, random_model, read_rows, read_run, refusal, words, write_rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs torchrun on loopback, and /proc"),
]

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "KINDLING_DEVICE": "cpu"}
SAME_PROCESSES = ROOT / "tests/several_runs.py"
STEPS = {"max_steps": 8, "log_interval": 1, "optimizer": "adamw"}
MUON = {"optimizer": "muon", "use_moe": 0, "embedding_init": "cooccurrence"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments, here=2, nodes=1, node=0, port=None):
    where = [
        "--master_addr=127.0.0.1",
        f"--master_port={port or free_port()}",
        f"--nnodes={nodes}",
        f"--node_rank={node}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={here}", *where, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | LOOPBACK, stderr=subprocess.PIPE, text=True)


def finish(job):
    said = job.communicate(timeout=300)[1]
    assert job.returncode == 0, said
    return said


def losses(folder):
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


def distance(one, other):
    one, other = (load_file(next(folder.glob("*model.safetensors"))) for folder in (one, other))
    return max((one[name] - other[name]).abs().max().item() for name in one)


@pytest.fixture(scope="module")
def stages(pretraining, pretrained, tuned, files, tmp_path_factory):
    """Each with 6 rows a step. An epoch of pairs ends with a step of one, which leaves a rank with nothing."""
    folder, rng = tmp_path_factory.mktemp("data"), Random(0)
    pairs = write_rows(folder / "pairs.jsonl", [judgements.pair(rng) for _ in range(19)])
    steps = write_rows(folder / "steps.jsonl", [judgements.solution(rng) for _ in range(40)])
    chats, judged = (
        {"data_path": files / "chats.jsonl", "from_weight": pretrained, "max_seq_len": 64},
        {"from_weight": tuned, "data_path": pairs},
    )
    flags = {
        "pretrain": pretraining | {"use_moe": 1},
        "sft": chats,
        "dpo": judged | {"val_path": pairs, "epochs": 1, "learning_rate": 1e-3},
        "lora": chats,
        "reward": judged | {"learning_rate": 1e-3},
        "prm": judged | {"data_path": steps},
        "distill": chats | {"teacher": tuned},
    }
    return {stage: STEPS | own | {"device": "cpu"} for stage, own in flags.items()}


@pytest.fixture(scope="module")
def unfinished_base(stages, tmp_path_factory):
    """The flags of a LoRA run on a model that never learned its end of turn, so that the run changes the template."""
    model, folder = random_model(), tmp_path_factory.mktemp("base")
    model.backbone.head.data[model.tokenizer.tokens.index("<|im_end|>")] = model.backbone.head.data[-1]
    save(model, folder)
    return stages["lora"] | {"from_weight": folder}


@pytest.fixture(scope="module")
def together(stages, unfinished_base, coin, spaces, tmp_path_factory):
    """Every run that two ranks make, in one job, since starting one takes longer than these runs do."""
    folder, halves = tmp_path_factory.mktemp("ranks"), {"batch_size": 1, "accumulation_steps": 3}
    runs = {f"{stage}_ddp": (stage, flags | halves) for stage, flags in stages.items()}
    runs |= {
        f"{stage}_fsdp": (stage, flags | halves | {"shard": 1}) for stage, flags in stages.items() if stage != "lora"
    }
    runs |= {stage: (stage, coin | {"batch_size": 4}) for stage in ("grpo", "ppo")}
    runs["agent"] = ("agent", spaces | {"max_steps": 2, "batch_size": 2})
    runs["muon"] = (
        "pretrain",
        stages["pretrain"] | halves | MUON | {"gradient_checkpointing": 1},
    )
    runs["other_end"] = ("lora", unfinished_base | halves)
    runs["timed"] = ("pretrain", stages["pretrain"] | {"max_steps": 10_000, "minutes": 0.04})
    runs["half"] = (
        "sft",
        stages["sft"] | halves | {"shard": 1, "dtype": "float16", "max_steps": 12, "val_fraction": 0.2},
    )
    lone = write_rows(folder / "lone.jsonl", read_rows(coin["data_path"])[:1])  # The second rank never gets a prompt.
    runs["idle"] = (
        "ppo",
        coin | {"data_path": lone, "epochs": 1, "batch_size": 1, "num_generations": 8, "dtype": "float16"},
    )
    with pytest.MonkeyPatch.context() as patch:
        interrupted(patch, "sft", 4, **stages["sft"], batch_size=6, save_dir=folder, save_weight="moved")
    runs["moved"] = ("sft", {"from_resume": 1, "shard": 1})
    lines = [words(stage, flags | {"save_dir": folder, "save_weight": name}) for name, (stage, flags) in runs.items()]
    finish(torchrun(SAME_PROCESSES, json.dumps(lines)))
    return folder


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo", "lora", "reward", "prm", "distill"])
def test_two_ranks_follow_one_process(stage, stages, together, tmp_path):
    kindling(stage, **stages[stage], batch_size=6, save_weight="alone")
    kindling(stage, **stages[stage], batch_size=3, save_weight="halved")
    alone = tmp_path / "out/alone"
    for folder in together.glob(f"{stage}_*"):
        assert read_run(folder)["ranks"] == 2
        assert losses(folder) == pytest.approx(losses(alone), abs=1e-4)
        assert read_run(folder)["after"] == pytest.approx(read_run(alone)["after"], abs=1e-3)
    assert distance(together / f"{stage}_ddp", alone) < distance(tmp_path / "out/halved", alone)
    assert losses(tmp_path / "out/halved")[:3] != pytest.approx(losses(alone)[:3], abs=1e-4)


def test_every_rank_ends_turns_with_the_token_that_the_main_one_chose(unfinished_base, together, tmp_path):
    assert "turns end with" in kindling("lora", **unfinished_base, batch_size=6).err
    assert losses(together / "other_end") == pytest.approx(losses(tmp_path / "out/lora"), abs=1e-4)


def test_muon_follows_one_process_too(stages, together, tmp_path):
    kindling("pretrain", **stages["pretrain"] | MUON, batch_size=6)
    assert losses(together / "muon") == pytest.approx(losses(tmp_path / "out/pretrain"), abs=1e-4)


@pytest.mark.parametrize("stage", ["grpo", "ppo"])
def test_reinforcement_learns_on_two_ranks(stage, together):
    run = read_run(together / stage)
    assert run["before"]["accuracy"] < 0.1 < 0.9 < run["after"]["accuracy"]


def test_two_ranks_sample_the_episodes_that_one_would(spaces, together, tmp_path):
    kindling("agent", **spaces, max_steps=2)
    found, alone = (read_rows(folder / "metrics.jsonl")[0] for folder in (together / "agent", tmp_path / "out/agent"))
    assert [found[name] for name in ("train_reward", "length", "grad_norm")] == pytest.approx(
        [alone[name] for name in ("train_reward", "length", "grad_norm")], rel=1e-4
    )


def test_ranks_agree_when_time_is_up_and_on_a_loss_scale(together):
    assert 1 < read_run(together / "timed")["position"]["step"] < 10_000
    assert read_run(together / "half")["after"]["val_loss"] < read_run(together / "half")["before"]["val_loss"]


def test_a_rank_that_makes_no_pass_keeps_up_in_float16(together):
    assert read_run(together / "idle")["position"]["step"] == 1


def test_a_reward_that_fails_on_one_rank_saves_the_run(spaces, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\ncalls = iter(range(20 if os.environ['RANK'] == '1' else 999))\n"
        "def spaces(reply):\n    return 0 * next(calls) + reply.count(' ')\n"
    )
    job = torchrun("-m", "kindling.app", *words("grpo", spaces | {"reward": "mine.py:spaces", "val_fraction": 0}))
    assert "error: The reward mine.py:spaces raised" in job.communicate(timeout=120)[1]
    assert [path.name for path in tmp_path.glob("out/grpo/checkpoints/*")] == ["step-000000001"]


def test_a_run_of_one_process_resumes_sharded_on_two(together):
    assert losses(together / "moved") == pytest.approx(losses(together / "sft_ddp"), abs=1e-4)


def test_two_nodes_train_from_a_script_and_only_one_speaks(stages, together, tmp_path):
    port, line = free_port(), words("", stages["sft"] | {"batch_size": 3})
    jobs = [
        torchrun(ROOT / "scripts/train_full_sft.py", *line, here=1, nodes=2, node=node, port=port) for node in (0, 1)
    ]
    assert ["Saved" in finish(job) for job in jobs] == [True, False]
    assert losses(tmp_path / "out/full_sft") == pytest.approx(losses(together / "sft_ddp"), abs=1e-4)


def test_a_dead_rank_ends_the_job_and_one_process_resumes_it(stages, tmp_path):
    flags, folder = stages["sft"] | {"max_steps": 120, "batch_size": 1, "save_interval": 5}, tmp_path / "out/full_sft"
    job = torchrun("-m", "kindling.app", *words("sft", flags | {"shard": 1}))
    while job.poll() is None and not any(folder.glob("checkpoints/step-*")):
        time.sleep(0.01)
    ranks = [int(pid) for file in Path(f"/proc/{job.pid}/task").glob("*/children") for pid in file.read_text().split()]
    os.kill(max(ranks), signal.SIGKILL)
    job.communicate(timeout=60)
    assert job.returncode
    assert "Resuming from step" in kindling("sft", from_resume=1, save_interval=1000).err
    kindling("sft", **flags | {"batch_size": 2, "save_interval": 1000}, save_weight="whole")
    assert losses(folder)[:30] == pytest.approx(losses(tmp_path / "out/whole")[:30], abs=1e-3)


def test_sharding_is_refused_where_it_cannot_work(pretraining, spaces):
    assert "torchrun" in refusal("pretrain", **pretraining, shard=1)
    assert "AdamW" in refusal("pretrain", **pretraining, shard=1, optimizer="muon")
    assert "do not sample" in refusal("grpo", **spaces, shard=1)

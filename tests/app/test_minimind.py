"""Command lines of the kind that MiniMind's README gives, in a folder laid out as its checkout is."""

import json
from pathlib import Path

import pytest

from kindling.app.cli.commands import find_command
from kindling.app.cli.flags import parse
from kindling.base.errors import UserError
from kindling.text.messages import CALCULATOR
from support import exchange, kindling, save_pth, stories, tokenizer, write_rows

TRAINING = (
    "save_dir epochs batch_size learning_rate device dtype num_workers accumulation_steps grad_clip log_interval "
    "save_interval max_seq_len data_path from_resume use_wandb wandb_project use_compile "
)
SHAPE = "hidden_size num_hidden_layers use_moe "
STAGE = TRAINING + SHAPE + "from_weight save_weight "
ROLLOUTS = (
    "max_gen_len reward_model_path debug_mode debug_interval thinking_ratio rollout_engine sglang_base_url "
    "sglang_model_path sglang_shared_path "
)
GROUPS = "num_generations beta loss_type epsilon epsilon_high "
RUNNING = SHAPE + "load_from save_dir weight lora_weight inference_rope_scaling device "
FLAGS = {  # Every flag of its scripts, at its commit d65ef2c.
    "pretrain": STAGE,
    "sft": STAGE,
    "lora": TRAINING + SHAPE + "from_weight lora_name",
    "dpo": STAGE + "beta",
    "distill": TRAINING + "save_weight student_hidden_size student_num_layers teacher_hidden_size teacher_num_layers "
    "student_use_moe teacher_use_moe from_student_weight from_teacher_weight alpha temperature",
    "grpo": STAGE + ROLLOUTS + GROUPS,
    "agent": STAGE + ROLLOUTS + GROUPS + "max_total_len",
    "ppo": STAGE + ROLLOUTS + "critic_learning_rate clip_epsilon vf_coef kl_coef gamma lam cliprange_value "
    "ppo_update_iters early_stop_kl mini_batch_size debug_log_ratio",
    "eval": RUNNING + "max_new_tokens temperature top_p open_thinking historys show_speed backend api_base_url "
    "api_key api_model stream",
    "serve": RUNNING + "max_seq_len",
}


def complaint(command, flag):
    try:
        parse(find_command(command)[0], [f"--{flag}", "1"], command)
    except UserError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("command", FLAGS)
def test_each_flag_is_taken_or_says_what_to_use(command):
    def is_a_guess(flag):
        return any(words in complaint(command, flag) for words in ("Did you mean", "--help lists"))

    assert [flag for flag in FLAGS[command].split() if is_a_guess(flag)] == []
    assert is_a_guess("colour")


def test_its_chain_of_commands_runs_on_its_files():
    Path("dataset").mkdir()
    chats = [exchange(text[:40], text[40:90]) for text in stories(24)]
    offer = {"role": "system", "content": "", "tools": json.dumps([CALCULATOR])}
    rows = {
        "pretrain_t2t_mini": [{"text": text} for text in stories(24)],
        "sft_t2t_mini": [{"conversations": turns} for turns in chats],
        "dpo": [{"chosen": turns, "rejected": exchange(turns[0]["content"], "No.")} for turns in chats],
        "rlaif": [{"conversations": exchange(turns[0]["content"], "")} for turns in chats],
        "agent_rl": [{"conversations": [offer, *exchange(f"{n}*7?", "")], "gt": [str(7 * n)]} for n in range(24)],
    }
    for name, own in rows.items():
        write_rows(Path(f"dataset/{name}.jsonl"), own)
    usual = "--epochs 1 --batch_size 16 --accumulation_steps 2 --hidden_size 32 --num_hidden_layers 2 --use_moe 0"
    sampled = "--max_gen_len 6 --reward_model_path reward"
    for command, data in {
        "pretrain --max_seq_len 340 --learning_rate 5e-4 --dtype bfloat16 --use_compile 0": "pretrain_t2t_mini",
        "pretrain --from_resume 1": "pretrain_t2t_mini",
        "sft --from_weight pretrain --max_seq_len 768 --grad_clip 1.0": "sft_t2t_mini",
        "lora --lora_name lora_medical": "sft_t2t_mini",
        "dpo --beta 0.15 --learning_rate 4e-8": "dpo",
        "distill --from_student_weight full_sft --from_teacher_weight dpo --save_weight full_dist": "sft_t2t_mini",
        "reward": "dpo",
        f"grpo {sampled} --num_generations 2 --beta 0.1 --loss_type cispo --epsilon_high 5.0": "rlaif",
        f"ppo {sampled} --save_weight ppo_actor --mini_batch_size 2 --thinking_ratio 0.9": "rlaif",
        f"agent {sampled} --num_generations 2 --thinking_ratio 0.1": "agent_rl",
    }.items():
        kindling(f"{command} {usual} --data_path dataset/{data}.jsonl")
    for flags in (
        "--weight pretrain",
        "--weight full_sft --lora_weight lora_medical",
        "--weight agent --open_thinking 1",
    ):
        assert kindling(f"eval {flags} --max_new_tokens 2").out.count(" > ") >= 3


def test_its_own_weights_are_found_with_the_tokenizer_in_its_model_folder():
    save_pth(Path("out/full_sft_32.pth"))
    tokenizer().save(Path("model"))
    lines = ["--weight full_sft", "--load_from ./model --weight full_sft", "--weight full_sft --load_from=model"]
    said = [kindling(f"eval {line}", max_new_tokens=3) for line in lines]
    assert len({outcome.out for outcome in said}) == 1
    assert ["holds no tokenizer" in outcome.err for outcome in said] == [True, False, False]

"""The benchmark worker that runs one of TRL's trainers."""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from ...device.runtime import Runtime
from ...device.training import reusing_memory, tensor_cores
from ...trainer.planning.schedule import learning_rate_factor
from .protocol import RoundTimer


def run(command: str, flags: dict[str, Any], unit: str, steps_per_round: int, trl_options: dict[str, Any]) -> None:
    """Train until stopped. `flags` are Kindling's, and `trl_options` make TRL do the same work as fast as it can."""
    runtime = Runtime.choose(flags["device"], flags["dtype"])
    config_class = getattr(trl, f"{command.upper()}Config")
    trainer_class = getattr(trl, f"{command.upper()}Trainer")
    timer = RoundTimer(runtime)
    work: list[int] = []

    class EndRound(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if (state.global_step - 1) % steps_per_round == 0:
                timer.end_round(sum(work))
                work.clear()

    def spaces(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        work.append(sum(map(len, completion_ids)))
        rewards = [float(reply[0]["content"].count(" ")) for reply in completions]
        timer.rewards.append(fmean(rewards))
        return rewards

    precision = {"bf16": runtime.dtype == torch.bfloat16, "fp16": runtime.dtype == torch.float16}
    config = config_class(
        flags["save_dir"],
        **precision | trl_options,
        use_cpu=not runtime.is_accelerator,
        max_steps=flags["max_steps"],
        model_init_kwargs={"dtype": runtime.dtype if flags.get("lora_rank") else torch.float32},
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [json.loads(line) for line in Path(flags["data_path"]).read_text(encoding="utf-8").splitlines()]
    extras: dict[str, Any] = {"reward_funcs": spaces} if command == "grpo" else {}
    if rank := flags.get("lora_rank"):
        extras["peft_config"] = peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    trainer = trainer_class(
        flags["from_weight"],
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[EndRound()],
        **extras,
    )
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(  # It has Kindling's schedule, so that rewards compare.
        trainer.optimizer, lambda step: learning_rate_factor((step + 0.5) / flags["max_steps"])
    )
    training_step = trainer.training_step

    def counted_step(model: Any, inputs: Any, *rest: Any) -> Any:
        if unit == "tokens":
            # Padding has position 0, and so does each sequence's first token. Those tokens are counted by position 1.
            positions = inputs["position_ids"]
            work.append(int((positions > 0).sum() + (positions == 1).sum()))
        elif unit == "conversations":
            work.append(len(inputs["input_ids"]))
        elif command == "dpo":
            work.append(len(inputs["input_ids"]) // 2)  # Each pair is two sequences.
        return training_step(model, inputs, *rest)

    trainer.training_step = counted_step
    with tensor_cores(runtime.device), reusing_memory(runtime.device):
        trainer.train()


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))

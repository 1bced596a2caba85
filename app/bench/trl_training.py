"""A contender: one of TRL's trainers, with a lap at the end of every step."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from ...device.runtime import Runtime
from ...device.training import tensor_cores
from .turns import Clock


def run(command: str, flags: dict[str, Any], unit: str, steps_per_lap: int, options: dict[str, Any]) -> None:
    """`flags` are Kindling's, and `options` what TRL needs beside them to do the same work as fast as it can."""
    runtime, kind = Runtime.choose(flags["device"], flags["dtype"]), command.upper()
    clock = Clock(runtime)
    work: list[int] = []

    class Laps(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if (state.global_step - 1) % steps_per_lap == 0:
                clock.lap(sum(work))
                work.clear()

    def spaces(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        work.append(sum(map(len, completion_ids)))
        return [float(reply[0]["content"].count(" ")) for reply in completions]

    precision = {"bf16": runtime.dtype == torch.bfloat16, "fp16": runtime.dtype == torch.float16}
    config = getattr(trl, f"{kind}Config")(
        flags["save_dir"],
        **precision | options,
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
    trainer = getattr(trl, f"{kind}Trainer")(
        flags["from_weight"], args=config, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Laps()], **extras
    )
    training_step = trainer.training_step

    def counted_step(model: Any, inputs: Any, *rest: Any) -> Any:
        if unit == "tokens":  # Packed without padding, each sequence's positions count up from 0; padding's stay there.
            positions = inputs["position_ids"]
            work.append(int((positions > 0).sum() + (positions == 1).sum()))
        elif command == "dpo":
            work.append(len(inputs["input_ids"]) // 2)
        return training_step(model, inputs, *rest)

    trainer.training_step = counted_step
    with tensor_cores(runtime.device):
        trainer.train()


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))

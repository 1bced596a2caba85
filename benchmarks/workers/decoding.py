"""The benchmark worker for decoding. Each round is one greedy reply to the same short prompt, including its prefill."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...app.commands.export import ExportSettings, export
from ...app.commands.export.llama_cpp import llama_server
from ...device.precision import dtype_name
from ...device.runtime import Runtime
from ...model.inference.sampling import Sampling
from ...model.inference.scheduler import generate
from ...model.loading import load
from .protocol import RoundTimer

GenerateOnce = Callable[[], int]  # This generates one reply, and returns its number of tokens.


class Workload(NamedTuple):
    folder: str
    prompt: list[int]
    max_new_tokens: int
    quantize: str | None


@contextmanager
def kindling(workload: Workload, runtime: Runtime) -> Iterator[GenerateOnce]:
    model = load(workload.folder, str(runtime.device), dtype_name(runtime.dtype), quantize=workload.quantize)
    sampling = Sampling(temperature=0, max_new_tokens=workload.max_new_tokens)
    yield lambda: len(generate(model, [workload.prompt], sampling)[0].ids)


@contextmanager
def transformers(workload: Workload, runtime: Runtime) -> Iterator[GenerateOnce]:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(workload.folder, dtype=runtime.dtype)
    model.to(runtime.device)
    input_ids = torch.tensor([workload.prompt], device=runtime.device)
    options = {
        "attention_mask": torch.ones_like(input_ids),
        "do_sample": False,
        "max_new_tokens": workload.max_new_tokens,
    }

    @torch.inference_mode()
    def generate_once() -> int:
        return len(model.generate(input_ids, **options)[0]) - len(workload.prompt)

    yield generate_once


@contextmanager
def llama_cpp(workload: Workload, runtime: Runtime) -> Iterator[GenerateOnce]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        floats = {torch.float32: "f32", torch.float16: "f16"}.get(runtime.dtype, "bf16")
        flags = {
            "load_from": workload.folder,
            "output": str(file),
            "quant": {None: floats, "int8": "q8_0", "int4": "q4_0"}[workload.quantize],
            "minutes": 0 if workload.quantize == "int4" else None,
            "verify": False,
        }
        export(ExportSettings.from_flat(flags))
        with llama_server(file, flags=() if runtime.is_accelerator else ("--device", "none")) as server:
            request = {
                "prompt": workload.prompt,
                "n_predict": workload.max_new_tokens,
                "temperature": 0,
                "cache_prompt": False,
            }
            yield lambda: server.call("/completion", request)["tokens_predicted"]


def run(engine: str, device: str, dtype: str, **workload: Any) -> None:
    runtime = Runtime.choose(device, dtype)
    engines = {"Kindling": kindling, "transformers": transformers, "llama.cpp": llama_cpp}
    with engines[engine](Workload(**workload), runtime) as generate_once:
        timer = RoundTimer(runtime)
        while True:
            timer.end_round(generate_once(), measure_memory=engine != "llama.cpp")  # llama.cpp is another process.


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))

"""The benchmark worker for decoding. Each round is a greedy reply to each of some short prompts, with their prefill."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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

GenerateOnce = Callable[[], int]  # This generates the replies, and returns their number of tokens.


class Workload(NamedTuple):
    folder: str
    prompts: list[list[int]]
    max_new_tokens: int
    quantize: str | None


@contextmanager
def kindling(workload: Workload, runtime: Runtime) -> Iterator[GenerateOnce]:
    model = load(workload.folder, str(runtime.device), dtype_name(runtime.dtype), quantize=workload.quantize)
    sampling = Sampling(temperature=0, max_new_tokens=workload.max_new_tokens)
    yield lambda: sum(len(reply.ids) for reply in generate(model, workload.prompts, sampling))


@contextmanager
def transformers(workload: Workload, runtime: Runtime) -> Iterator[GenerateOnce]:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(workload.folder, dtype=runtime.dtype)
    model.to(runtime.device)
    input_ids = torch.tensor(workload.prompts, device=runtime.device)
    options = {
        "attention_mask": torch.ones_like(input_ids),
        "do_sample": False,
        "max_new_tokens": workload.max_new_tokens,
    }

    @torch.inference_mode()
    def generate_once() -> int:
        return len(model.generate(input_ids, **options)[0]) - input_ids.size(1)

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
        slots = len(workload.prompts)
        options = ["--parallel", str(slots), "--cache-ram", "0"]
        if not runtime.is_accelerator:
            options += ["--device", "none", "--threads", str(torch.get_num_threads())]
        # In a batch, Kindling reads what the prompts begin with only once, and so llama.cpp may keep what it can.
        request = {"n_predict": workload.max_new_tokens, "temperature": 0, "cache_prompt": slots > 1}
        with (
            llama_server(file, context=256 * slots, flags=options, spin=True) as server,
            ThreadPoolExecutor(slots) as pool,
        ):

            def count_tokens(prompt: list[int]) -> int:
                return int(server.call("/completion", request | {"prompt": prompt})["tokens_predicted"])

            yield lambda: sum(pool.map(count_tokens, workload.prompts))


def run(engine: str, device: str, dtype: str, **workload: Any) -> None:
    runtime = Runtime.choose(device, dtype)
    engines = {"Kindling": kindling, "transformers": transformers, "llama.cpp": llama_cpp}
    with engines[engine](Workload(**workload), runtime) as generate_once:
        timer = RoundTimer(runtime)
        while True:
            timer.end_round(generate_once(), measure_memory=engine != "llama.cpp")  # llama.cpp is another process.


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))

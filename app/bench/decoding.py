"""The contenders in decoding. Each lap is one greedy reply to the same short prompt, reading the prompt included."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...device.precision import dtype_name
from ...device.runtime import Runtime
from ...model.export.llama_cpp import llama_server
from ...model.generation import generate
from ...model.lookup import load
from ...model.sampling import Sampling
from ..export import ExportSettings, export
from .turns import Clock

Replier = Iterator[Callable[[], int]]  # Yields a function that replies once, and returns the number of tokens.


@contextmanager
def kindling(folder: str, prompt: list[int], tokens: int, runtime: Runtime) -> Replier:
    model = load(folder, str(runtime.device), dtype_name(runtime.dtype))
    yield lambda: len(generate(model, [prompt], Sampling(temperature=0, max_new_tokens=tokens))[0].ids)


@contextmanager
def transformers(folder: str, prompt: list[int], tokens: int, runtime: Runtime) -> Replier:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=runtime.dtype)
    model, ids = model.to(runtime.device), torch.tensor([prompt], device=runtime.device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": tokens}
    yield torch.inference_mode()(lambda: model.generate(ids, **options).size(1) - len(prompt))


@contextmanager
def llama_cpp(folder: str, prompt: list[int], tokens: int, runtime: Runtime) -> Replier:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        quant = {torch.float32: "f32", torch.float16: "f16"}.get(runtime.dtype, "bf16")
        export(ExportSettings(load_from=folder, output=str(file), quant=quant, verify=False))
        with llama_server(file, flags=() if runtime.is_accelerator else ("--device", "none")) as server:
            request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "cache_prompt": False}
            yield lambda: server.call("/completion", request)["tokens_predicted"]


def run(engine: str, folder: str, prompt: list[int], tokens: int, device: str, dtype: str) -> None:
    runtime = Runtime.choose(device, dtype)
    engines = {"Kindling": kindling, "transformers": transformers, "llama.cpp": llama_cpp}
    with engines[engine](folder, prompt, tokens, runtime) as reply:
        clock = Clock(runtime)
        while True:
            clock.lap(reply(), measured=engine != "llama.cpp")  # Its memory is another process's.


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))

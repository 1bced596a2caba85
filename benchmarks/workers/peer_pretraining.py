"""The pretraining baselines, which train transformers' Qwen3 with AdamW.

The plain recipe is MiniMind's: one padded document in each row, and a cosine schedule. The packed recipe joins the
documents into full rows, and has Kindling's own warmup and decay.
"""

import json
import math
import random
import sys
import time
from collections.abc import Iterator
from itertools import chain, cycle, islice
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ...device.kernels.cross_entropy import IGNORED
from ...device.memory import peak_memory
from ...device.runtime import Runtime
from ...device.training import reusing_memory, tensor_cores
from ...trainer.planning.schedule import learning_rate_factor
from .protocol import RoundTimer

Row = tuple[list[int], list[int]]  # The input ids and the labels, which transformers shifts itself.


def padded_rows(documents: Iterator[list[int]], seq_len: int, separator: int) -> Iterator[Row]:
    for document in documents:
        ids = [separator, *document[: seq_len - 2], separator]
        padding = seq_len - len(ids)
        yield ids + [separator] * padding, ids + [IGNORED] * padding


def packed_rows(documents: Iterator[list[int]], seq_len: int, separator: int) -> Iterator[Row]:
    stream = chain.from_iterable([separator, *document] for document in documents)
    while ids := list(islice(stream, seq_len)):
        yield ids, ids


def cosine_factor(progress: float) -> float:
    return 0.1 + 0.45 * (1 + math.cos(math.pi * progress))


def train(
    folder: str,
    data: str,
    device: str,
    dtype: str,
    packs: bool,
    batch_size: int,
    learning_rate: float,
    seq_len: int,
    seconds: float,
    steps_per_round: int | None = None,
) -> None:
    """With `steps_per_round`, it is timed in turns with other workers."""
    runtime = Runtime.choose(device, dtype)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).to(runtime.device)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    scaler = runtime.grad_scaler()
    texts = [json.loads(line)["text"] for line in Path(data).read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(texts)
    make_rows, schedule = (packed_rows, learning_rate_factor) if packs else (padded_rows, cosine_factor)
    rows = make_rows(map(tokenizer.encode, cycle(texts)), seq_len, tokenizer.pad_token_id)

    timer, steps, tokens = RoundTimer(runtime), 0, 0
    start = time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        input_ids, labels = map(torch.tensor, zip(*islice(rows, batch_size), strict=True))
        tokens += int((labels[:, 1:] != IGNORED).sum())
        optimizer.param_groups[0]["lr"] = learning_rate * schedule(progress)
        with runtime.autocast():
            loss = model(runtime.put(input_ids), labels=runtime.put(labels), use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if steps_per_round and steps % steps_per_round == 0:
            timer.end_round(tokens)
            tokens = 0
        steps += 1
    runtime.synchronize()
    result = {"seconds": time.perf_counter() - start, "tokens": tokens, "peak_memory": peak_memory(runtime.device)}
    model.save_pretrained(folder)
    Path(folder, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    device = torch.device(arguments["device"])
    with tensor_cores(device), reusing_memory(device):
        train(**arguments)

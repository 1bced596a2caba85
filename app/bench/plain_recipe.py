"""The peer: the usual way to pretrain. transformers' Qwen3, one padded document to a row, AdamW, cosine."""

import json
import math
import random
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ...device.memory import peak_memory
from ...device.runtime import Runtime
from ...device.training import tensor_cores


def train(
    folder: str,
    data: str,
    device: str,
    dtype: str,
    batch_size: int,
    learning_rate: float,
    row_length: int,
    seconds: float,
) -> None:
    runtime = Runtime.choose(device, dtype)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).to(runtime.device)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), learning_rate, fused=True), runtime.grad_scaler()
    texts = [json.loads(line)["text"] for line in Path(data).read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(texts)

    seen = tokens = 0
    start = time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        ids = torch.full((batch_size, row_length), tokenizer.pad_token_id)
        labels = torch.full_like(ids, -100)
        for row in range(batch_size):
            document = tokenizer.encode(texts[(seen + row) % len(texts)])[: row_length - 2]
            ids[row, 1 : len(document) + 1] = torch.tensor(document)  # The padding token also marks its start and end.
            labels[row, : len(document) + 2] = ids[row, : len(document) + 2]
            tokens += len(document) + 1
        seen += batch_size
        optimizer.param_groups[0]["lr"] = learning_rate * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))
        with runtime.autocast():
            loss = model(runtime.put(ids), labels=runtime.put(labels), use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    runtime.synchronize()
    result = {"seconds": time.perf_counter() - start, "tokens": tokens, "peak_memory": peak_memory(runtime.device)}
    model.save_pretrained(folder)
    Path(folder, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    with tensor_cores(torch.device(job["device"])):
        train(**job)

"""Write tests/stored/mlx: tiny models that mlx-lm quantized, an adapter that it trained, and its logits for each.

The tests do not need mlx-lm. To write the samples again: pip install "mlx[cpu]" mlx-lm, and run this file.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import mlx.core as mx
import mlx_lm
import transformers

from families import family_model, perturbed
from support import ROOT, random_ids, stock_model, stories, tokenizer, write_rows

STORED = ROOT / "tests/stored/mlx"
LAYER_SETTINGS = [
    *({"bits": bits, "group_size": 32} for bits in (4, 2, 3, 5, 6, 8)),
    {"mode": "mxfp4", "bits": 4, "group_size": 32},
    {"mode": "nvfp4", "bits": 4, "group_size": 16},
    {"mode": "mxfp8", "bits": 8, "group_size": 32},
    False,
]


def save_source(name, folder):
    """Save the plain model, with the older spellings of some fields, which are the ones that mlx-lm reads."""
    fields = {"rope_theta": 1e4}
    if name in ("llama", "qwen3 moe"):
        stock_model(name, folder)
        fields |= {"num_experts": 4, "head_dim": 16} if name == "qwen3 moe" else {}
    elif name == "qwen3.5":
        text = family_model(name, full_attention_interval=2).config.to_dict()
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
        perturbed(transformers.Qwen3_5ForConditionalGeneration(config)).save_pretrained(folder)
    else:
        family_model(name).save_pretrained(folder)
        fields |= {"block_dim": 64, "block_ff_dim": 96, "rope_theta": 1e6} if name == "lfm2" else {}
        fields |= {"layer_types": ["attention", "attention"]} if name == "granite4" else {}
    tokenizer().save(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def keep(folder, files, model):
    (STORED / folder).mkdir(parents=True)
    for file in files:
        shutil.copy(Path(folder, file), STORED / folder)
    logits = model(mx.array(random_ids(rows=1).tolist()))[0, -1]
    mx.save_safetensors(str(STORED / folder / "logits"), {"logits": logits})


def write_sample(name):
    folder = name.replace(" ", "_")
    save_source(name, Path(f"{folder}-plain"))
    settings = cycle(LAYER_SETTINGS)
    by_layer = (lambda *_: next(settings)) if name == "llama" else None
    mlx_lm.convert(f"{folder}-plain", folder, quantize=True, q_bits=4, q_group_size=32, quant_predicate=by_layer)
    keep(folder, ["config.json", "model.safetensors"], mlx_lm.load(folder)[0])


def write_adapter(base):
    flags = f"--model {base} --adapter-path {base}-adapter --train --data . --iters 4 --num-layers 1"
    subprocess.run([sys.executable, "-m", "mlx_lm", "lora", *flags.split(), "--learning-rate=3e-3"], check=True)
    model = mlx_lm.load(base, adapter_path=f"{base}-adapter")[0]
    keep(f"{base}-adapter", ["adapter_config.json", "adapters.safetensors"], model)


if __name__ == "__main__":
    shutil.rmtree(STORED, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for family in ("llama", "qwen3 moe", "qwen3.5", "lfm2", "granite4"):
            write_sample(family)
        for split in ("train", "valid"):
            write_rows(Path(f"{split}.jsonl"), [{"text": text[:60]} for text in stories(8)])
        for family in ("qwen3.5", "granite4", "llama"):
            write_adapter(family)

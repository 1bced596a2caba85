import re
import signal
import subprocess
from collections import Counter
from math import prod

import gguf
import pytest
import torch

from families import save_family
from kindling.formats.blocks import LEVELS, Blocks, block_bytes
from kindling.formats.gguf.container import GgufFile
from kindling.formats.gguf.tensor_types import choose_types
from kindling.formats.lookup import open_model
from kindling.formats.rounding import round_to_nearest
from kindling.model import load
from kindling.model.loading import save
from kindling.trainer import calibration
from kindling.trainer.calibration.gptq import damped, gptq
from kindling.trainer.calibration.rounding import InputStatistics
from kindling.trainer.loop import Loop
from simulated import simulate
from support import (
    MOE,
    attempt,
    config,
    exchange,
    exported,
    kindling,
    logits,
    program,
    random_ids,
    random_model,
    refusal,
    sampled,
    snapshot,
    stories,
    write_rows,
)


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(calibration, "MIN_TOKENS", 2048)


def kl(model, reference, ids):
    p, q = (logits(load(name), ids).log_softmax(dim=-1) for name in (reference, model))
    return float((p.exp() * (p - q)).sum(dim=-1).mean())


def types_in(path):
    return {name: stored.tensor_type.name for name, stored in GgufFile.open(path).tensors.items()}


@pytest.mark.parametrize("block_type", LEVELS)
def test_the_gguf_package_reads_our_blocks_as_we_do(block_type):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(len(LEVELS[block_type]), (5, 3, 32), generator=generator)
    blocks = Blocks.pack(block_type, codes, torch.randn(5, 3, 1, generator=generator))
    theirs = gguf.dequantize(blocks.data.flatten(1).numpy(), gguf.GGMLQuantizationType[block_type])
    assert torch.equal(blocks.codes.long(), codes) and (blocks.dequantize().numpy() == theirs).all()


@pytest.mark.parametrize("block_type", LEVELS)
def test_gptq_changes_the_outputs_less_than_rounding_to_nearest_and_the_weights_more(block_type):
    torch.manual_seed(0)
    weight, x = torch.randn(40, 160), torch.randn(1000, 160) @ torch.randn(160, 160)
    weight[0], x[:, 7] = 0, 0
    ours = gptq(weight, damped(x.T @ x, 0.01), block_type).dequantize() - weight
    nearest = round_to_nearest(weight, block_type).dequantize() - weight
    assert (x @ ours.T).norm() < 0.8 * (x @ nearest.T).norm()
    assert ours.norm() > nearest.norm()


def test_a_matrix_makes_up_for_the_error_in_its_inputs():
    torch.manual_seed(0)
    weight, exact = torch.randn(16, 32), torch.randn(1000, 32)
    actual = 0.7 * exact
    fitted = InputStatistics(torch.cat([exact, actual])).round(weight, "Q8_0").dequantize()
    assert (actual @ fitted.T - exact @ weight.T).norm() < 0.15 * ((actual - exact) @ weight.T).norm()


@pytest.mark.parametrize("requested", ["Q4_0", "IQ4_NL"])
@pytest.mark.parametrize("vocab_size", [512, 50_000])
def test_most_weights_keep_the_type_that_was_asked_for(requested, vocab_size):
    shape = config(vocab_size=vocab_size, num_hidden_layers=6)
    types, shapes, sizes = choose_types(shape, requested), shape.shapes(), Counter()
    for name in types.keys() - {"model.embed_tokens.weight"}:
        sizes[types[name]] += prod(shapes[name])
    assert 0.5 < sizes[requested] / sizes.total() < 1
    assert block_bytes(types["model.layers.5.self_attn.v_proj.weight"]) > 18


@pytest.mark.parametrize("quant", ["q4_0", "iq4_nl"])
def test_calibration_beats_llama_quantize_in_no_more_bytes(quant, tuned, tmp_path, monkeypatch):

    kindling("export", load_from=tuned, quant="f32", output="f32.gguf", verify=0)
    subprocess.run([program("llama-quantize"), "f32.gguf", "peer.gguf", quant], check=True, capture_output=True)
    trained = []
    distill_scales = calibration.distill_scales
    monkeypatch.setattr(calibration, "distill_scales", lambda *a: trained.append(distill_scales(*a)) or trained[0])
    assert exported(load_from=tuned, quant=quant, output="ours.gguf") < 0.1

    assert (tmp_path / "ours.gguf").stat().st_size <= (tmp_path / "peer.gguf").stat().st_size
    ids = [load(tuned).tokenizer.encode(" ".join(stories(5, seed=9)))[:60]]
    assert kl("ours.gguf", tuned, ids) < 0.7 * kl("peer.gguf", tuned, ids)
    written = open_model("ours.gguf", tmp_path).weights
    assert len(trained[0]) == 14
    assert all(torch.equal(written[name], blocks.dequantize()) for name, blocks in trained[0].items())


@pytest.mark.parametrize(
    ("family",),
    sampled(
        zip(["granite4 mamba", "qwen3.5", "gemma4", "experts"]), lambda name: name in ("granite4 mamba", "experts")
    ),
)
def test_other_families_are_calibrated_and_run_in_llama_cpp(family, tmp_path):
    program("llama-server")
    save(random_model(**MOE), tmp_path / "model") if family == "experts" else save_family(family, tmp_path / "model")
    exported(load_from="model", quant="iq4_nl", output="calibrated.gguf")
    kindling("export", load_from="model", quant="q4_0", minutes=0, output="plain.gguf", verify=0)
    assert "IQ4_NL" in types_in(tmp_path / "calibrated.gguf").values()
    # Random weights leave calibration little to gain, but a misplaced block would cost many times as much.
    assert kl("calibrated.gguf", "model", random_ids(8)) < 1.5 * kl("plain.gguf", "model", random_ids(8))


def test_a_simulated_gpu_calibrates_in_half_precision(tuned):
    with simulate("rtx4090"):
        said = kindling("export", load_from=tuned, quant="iq4_nl", output="model.gguf", verify=0).err
    before, after = map(float, re.search(r"held-out KL (\S+) -> ([\d.]+)", said).groups())
    assert after <= before < 0.05


def test_a_k_quant_gets_an_importance_matrix(tmp_path):
    program("llama-quantize")
    save(random_model(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1), tmp_path / "model")
    for minutes in (0, 1):
        kindling("export", load_from="model", quant="q4_k_m", minutes=minutes, output=f"{minutes}.gguf", verify=0)
    plain, calibrated = (GgufFile.open(tmp_path / f"{minutes}.gguf") for minutes in (0, 1))
    assert calibrated.keys["quantize.imatrix.entries_count"] == 8
    assert str(tmp_path) not in str(calibrated.keys)
    assert not torch.equal(*(file.read("blk.0.ffn_up.weight") for file in (plain, calibrated)))


def test_a_width_that_32_does_not_divide_gets_a_wider_type_and_a_notice(tmp_path):
    save(random_model(intermediate_size=80), tmp_path / "model")
    said = kindling("export", load_from="model", quant="iq4_nl", output="model.gguf", verify=0).err
    assert "2 tensors will stay f16" in said
    assert types_in(tmp_path / "model.gguf")["blk.0.ffn_down.weight"] == "F16"


def test_the_export_says_what_the_task_has_lost(tuned, tmp_path, monkeypatch):
    rows = [{"messages": exchange(f"{word} {n}", word)} for n in range(40) for word in ("fox", "kite")]
    flags = {"data_path": write_rows(tmp_path / "labels.jsonl", rows), "val_fraction": 0.2, "max_steps": 60}
    kindling("sft", from_weight=tuned, learning_rate=0.003, replay=0, **flags)
    said = kindling("export", quant="iq4_nl", verify=0).err
    assert re.search(r"On \d+ held-out rows: exact answers 100.0% -> 100.0%", said) and "worse" not in said

    def ruin(saved, *_):
        return {name: blocks.with_scales(blocks.scales * 0) for name, blocks in saved.blocks.items()}

    monkeypatch.setattr(calibration, "distill_scales", ruin)
    (tmp_path / "labels.jsonl").unlink()
    said = kindling("export", quant="q4_0", verify=0).err
    assert re.search(r"worse at the model's task. On \d+ training rows: exact answers 100.0% ->", said)


def test_the_given_text_is_calibrated_on(tuned, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("0123456789 " * 500)
    seen, round_model = [], calibration.round_model
    monkeypatch.setattr(calibration, "round_model", lambda *a: seen.append(a[2]) or round_model(*a))
    kindling("export", load_from=tuned, quant="q4_0", calibration_path="text.txt", output="model.gguf", verify=0)
    assert 0.2 < sum("0123456789" in load(tuned).tokenizer.decode(row) for row in seen[0].tolist()) / len(seen[0]) < 0.8


def test_a_model_that_does_not_fit_is_rounded_on_the_given_text(tmp_path, monkeypatch):
    save(random_model(), tmp_path / "model")
    (tmp_path / "text.txt").write_text("\n\n".join(stories(100)))
    monkeypatch.setattr(calibration, "free_memory", lambda _: 1000)
    flags = {"load_from": "model", "quant": "iq4_nl", "output": "model.gguf", "verify": 0}
    assert "--calibration_path" in refusal("export", **flags)
    said = kindling("export", **flags, calibration_path="text.txt").err
    assert "without general text" in said and "was not measured" in said
    assert "IQ4_NL" in types_in(tmp_path / "model.gguf").values()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quant": "q4_0", "calibration_path": "short.txt"}, "calibration needs 2,000"),
        ({"quant": "q4_0", "calibration_path": "missing.txt"}, "missing.txt"),
        ({"quant": "q4_0", "calibration_path": "short.txt", "minutes": 0}, "without any text"),
        ({"minutes": 5}, "below 8 bits"),
    ],
)
def test_a_calibration_that_cannot_work_is_refused(flags, message, tuned, tmp_path):
    (tmp_path / "short.txt").write_text("Once upon a time.")
    assert message in refusal("export", load_from=tuned, output="model.gguf", **flags)
    assert not (tmp_path / "model.gguf").exists()


def test_a_stop_in_the_middle_leaves_the_earlier_export(tuned, tmp_path, monkeypatch):
    flags = {"load_from": tuned, "quant": "q4_0", "output": "export/model.gguf", "verify": 0}
    kindling("export", **flags, minutes=0)
    before = snapshot(tmp_path / "export")
    monkeypatch.setattr(Loop, "step", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert attempt("export", **flags, overwrite=1).status == 128 + signal.SIGTERM
    assert snapshot(tmp_path / "export") == before


def test_a_model_with_no_chat_template_writes_plain_text_to_calibrate_on(pretrained):
    kindling("export", load_from=pretrained, quant="f32", output="plain.gguf", verify=0)
    assert not open_model("plain.gguf", pretrained).tokenizer.template
    assert "Cost:" in kindling("export", load_from="plain.gguf", quant="q4_0", output="small.gguf", verify=0).err


def test_a_weight_that_is_not_a_number_is_named(tmp_path):
    model = random_model()
    model.backbone.norm.weight.data[0] = float("nan")
    save(model, tmp_path / "model")
    assert "model.norm.weight" in refusal("export", load_from="model", quant="iq4_nl", verify=0)

import base64
import re
import shutil

from kindling.app.commands.report.curves import History, draw_curves
from support import kindling, read_run, refusal


def test_a_report_holds_every_run_and_needs_nothing_else(tuned, pretrained, tmp_path):
    for source in (pretrained, tuned):
        shutil.copytree(source, tmp_path / "out" / source.name)
    with (tmp_path / "out/full_sft/samples.jsonl").open("a") as file:
        file.write('{"step": 12, "text": "<script>alert(1)</script>"}\n{"step": 13, "te')
    kindling("report")
    page, run = (tmp_path / "out/report.html").read_text(encoding="utf-8"), read_run(tuned)
    assert re.findall(r"<h2>(\w+)", page) == ["pretrain", "full_sft"]
    assert f"<td>{run['before']['val_bpb']:.3f}</td><td>{run['after']['val_bpb']:.3f}</td>" in page
    assert all(part in page for part in ("tokens/s", "peak memory", "learning_rate", "&lt;script&gt;alert"))
    assert not re.search(r"<script|<link|https?:", page)
    pictures = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    assert len(pictures) == page.count("src=") == 9
    assert len([title for title in re.findall("<figcaption>(.*?)<", page) if "general text" in title]) == 1
    assert b"<svg" in base64.b64decode(pictures[0])


def test_a_report_replaces_only_a_report(tuned, tmp_path):
    for _ in range(2):
        kindling(f"report {tuned}", output="page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count("<h2>") == 1
    (tmp_path / "page.html").write_text("mine")
    assert "--overwrite" in refusal(f"report {tuned}", output="page.html")
    assert "no training run" in refusal("report")


def test_a_validation_metric_gets_its_chart_once_it_has_been_measured_again():
    history = History([{"step": 1, "loss": 2.0}], before={"val_loss": 3.0, "val_bpb": 1.5}, best_step=0)
    assert list(draw_curves(history)) == ["loss (lower is better)"]
    history.metrics.append({"step": 2, "val_loss": 2.5, "val_bpb": 1.2})
    assert list(draw_curves(history)) == ["loss (lower is better)", "bits per byte (lower is better)"]

"""The notebook's cells run in a real kernel, on the CPU and with a tiny model."""

import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from support import ROOT, read_run


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Colab and Kaggle run Linux")
def test_the_notebook_installs_checks_tunes_and_exports(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    # pip only says what it would install, since this environment must keep its editable copy.
    for name, value in {"DRY_RUN": "1", "NO_INDEX": "1", "NO_BUILD_ISOLATION": "0", "REPORT": "pip.json"}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    notebook = nbformat.read(ROOT / "docs/free_gpu.ipynb", as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    tiny = {
        "SOURCE": str(ROOT),
        "MODEL": str(tuned),
        "DOCTOR_FLAGS": "--dtype float32 --compile 0",
        "TRAINING_FLAGS": "--max_steps 3",
        "QUESTION": 'What\'s $HOME (in "quotes")?',
    }
    parameters.source += "".join(f"\n{name} = {value!r}" for name, value in tiny.items())
    for cell in notebook.cells:
        if cell.source.startswith("!"):  # A command that fails does not stop a notebook.
            cell.source += "\nassert _exit_code == 0"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "error:" not in printed.lower(), printed
    assert "All checks passed" in printed
    assert '"name": "kindling-lm"' in (tmp_path / "pip.json").read_text(encoding="utf-8")
    assert read_run(tmp_path / "out/lora")["status"] == "finished"
    assert (tmp_path / "out/lora-q8_0.gguf").read_bytes().startswith(b"GGUF")

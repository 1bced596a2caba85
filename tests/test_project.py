import ast
import subprocess
import sys
import tomllib

import pytest

from kindling.app.cli import COMMANDS
from support import ROOT, program

LAYERS = ["device", "model", "dataset", "chat", "eval", "trainer", "app"]


def sources(layer):
    return sorted((ROOT / layer).rglob("*.py"))


def imported_layers(path):
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not (node.module or "").startswith("kindling"), f"{path} should import relatively"
            if node.level == depth:
                yield node.module.split(".")[0]


def test_imports_run_one_way():
    imports = {layer: {found for path in sources(layer) for found in imported_layers(path)} for layer in LAYERS}
    assert "trainer" in imports["app"]
    for place, layer in enumerate(LAYERS):
        assert imports[layer] <= set(LAYERS[: place + 1]), layer


def test_every_package_is_listed_for_installing():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(["kindling", *path.parent.relative_to(ROOT).parts]) for layer in LAYERS for path in sources(layer)
    }
    assert set(listed) == found


def test_help_imports_no_torch():
    code = "import sys; from kindling.app.cli import main; main(['--help']); assert 'torch' not in sys.modules"
    listing = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(name in listing for name in COMMANDS)


@pytest.mark.parametrize("script", [*sources("scripts"), ROOT / "web_demo.py"], ids=lambda path: path.name)
def test_each_script_is_its_command(script, monkeypatch, capsys):
    import runpy

    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    command = script.read_text().split("`")[1].split(" --")[0]
    assert stop.value.code == 0
    assert f"usage: {command} " in capsys.readouterr().out


def test_an_old_python_gets_a_clear_message(tmp_path):
    old = tmp_path / "python-old"
    old.write_text(f"#!{sys.executable}\nimport sys\nsys.version_info = (3, 9, 6)\nexec(sys.argv[2])\n")
    old.chmod(0o755)
    command = [program("make"), "-C", ROOT, "install", f"PYTHON={old}", f"VENV={tmp_path / 'venv'}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "needs Python 3.11 or newer" in done.stderr
    assert "is 3.9" in done.stderr
    assert not (tmp_path / "venv").exists()


def test_the_workflow_is_valid(tmp_path):
    workflow, broken = ROOT / ".github/workflows/test.yml", tmp_path / "broken.yml"
    broken.write_text(workflow.read_text().replace("matrix.os", "matrix.system"))
    assert [subprocess.run([program("actionlint"), path]).returncode for path in (workflow, broken)] == [0, 1]

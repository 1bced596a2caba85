import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest

from kindling.app.cli.commands import COMMANDS
from kindling.app.cli.flag_page import flag_page
from support import ROOT, program

LAYERS = ["base", "device", "text", "formats", "model", "dataset", "chat", "eval", "trainer", "app", "benchmarks"]


def sources(layer):
    return sorted((ROOT / layer).rglob("*.py"))


def imports(root, path):
    """Yield each module that a file imports from the project, in a function or not, as the parts of its path."""
    folder = path.relative_to(root).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not (node.module or "").startswith("kindling"), f"{path} should import relatively"
        if isinstance(node, ast.ImportFrom) and node.level:
            module = (*folder[: len(folder) + 1 - node.level], *(node.module.split(".") if node.module else ()))
            for alias in node.names:
                named = root.joinpath(*module, alias.name)
                if named.is_dir() or named.with_suffix(".py").is_file():
                    yield (*module, alias.name)
                else:
                    yield (*module, "__init__") if root.joinpath(*module).is_dir() else module


def ring(root, paths):
    """Return a ring of imports among the files and sub-folders of any one folder, or None."""
    graph = defaultdict(set)
    for path in paths:
        importer = path.relative_to(root).with_suffix("").parts
        for imported in imports(root, path):
            depth = 1 + next(
                place for place, (ours, theirs) in enumerate(zip(importer, imported, strict=False)) if ours != theirs
            )
            graph["/".join(importer[:depth])].add("/".join(imported[:depth]))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_each_layer_imports_only_those_below_it():
    used = {layer: {module[0] for path in sources(layer) for module in imports(ROOT, path)} for layer in LAYERS}
    assert "trainer" in used["app"]
    for place, layer in enumerate(LAYERS):
        assert used[layer] <= set(LAYERS[: place + 1]), layer


@pytest.mark.parametrize("layer", LAYERS)
def test_no_files_or_folders_import_each_other_at_any_depth(layer):
    assert ring(ROOT, sources(layer)) is None


def test_only_the_benchmarks_own_tests_import_them():
    tests = {path: path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py")}
    assert {path.parent.name for path in tests if re.search(r"from kindling\.benchmarks", tests[path])} == {
        "benchmarks"
    }


def test_a_ring_is_found_through_an_import_in_a_function(tmp_path):
    files = {"top/a/one.py": "from ..b.two import x", "top/b/two.py": "", "top/b/three.py": ""}
    for name, code in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    assert ring(tmp_path, tmp_path.rglob("*.py")) is None
    (tmp_path / "top/b/three.py").write_text("def late():\n    from ..a import one")
    assert set(ring(tmp_path, tmp_path.rglob("*.py"))) == {"top/a", "top/b"}


def test_only_the_files_that_build_a_backbone_ask_which_kind_it_is():
    asks = re.compile(r"isinstance\([^()]*\b(Transformer|HfBackbone|ModelConfig|HfConfig)\b")
    asking = {path for layer in LAYERS for path in sources(layer) if asks.search(path.read_text(encoding="utf-8"))}
    assert {path for path in asking if "hf" not in path.parts[-2:]} == {ROOT / "model/loading.py"}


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


def test_chatting_does_not_wait_for_the_compiler_to_be_imported(tuned):
    code = (
        "import sys; from kindling.app.cli import main; main(sys.argv[1:]); "
        "assert not {'torch._dynamo', 'llguidance'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, "chat", f"--load_from={tuned}", "--prompt=a"], check=True)


@pytest.mark.parametrize("script", [*sources("scripts"), ROOT / "web_demo.py"], ids=lambda path: path.name)
def test_each_script_is_its_command(script, monkeypatch, capsys):
    import runpy

    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    command = script.read_text().split("`")[1].split(" --")[0]
    assert stop.value.code == 0
    assert f"usage: {command} " in capsys.readouterr().out


def imports_and_uses(source, module, name):
    """Return whether the code imports this name from this module, and then uses it."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {(node.module, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    return (module, name) in imported and any(isinstance(node, ast.Name) and node.id == name for node in nodes)


@pytest.mark.parametrize("script", [*sources("scripts"), ROOT / "web_demo.py"], ids=lambda path: path.name)
def test_each_script_leads_to_its_code_by_an_import(script):
    source = script.read_text(encoding="utf-8")
    name = source.split("`")[1].split()[1]
    module, action = f"kindling.{COMMANDS[name].module}", COMMANDS[name].action
    assert imports_and_uses(source, module, action)
    assert not imports_and_uses(f"from kindling.app.cli import run\nrun({name!r})", module, action)


def stand_in_python(path, version=(3, 13, 1), macos=None, machine="arm64"):
    """Write a program that claims to be this Python. As a venv, it writes a file that names it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"#!{sys.executable}\n"
        "import os, platform, subprocess, sys\n"
        f"sys.version_info, sys.executable = {version}, {str(path)!r}\n"
        f"platform.system = lambda: {'Darwin' if macos else 'Linux'!r}\n"
        f"platform.machine, platform.mac_ver = lambda: {machine!r}, lambda: [{macos!r}]\n"
        "if sys.argv[1] == '-c':\n"
        "    exec(sys.argv[2])\n"
        "elif sys.argv[2] == 'venv':\n"
        "    os.makedirs(sys.argv[3] + '/bin')\n"
        "    open(sys.argv[3] + '/bin/python', 'w').write(sys.executable)\n"
    )
    path.chmod(0o755)
    return path


def make(target, venv, *variables, path):
    command = [program("make"), "-C", ROOT, target, f"VENV={venv}", *variables]
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": ":".join(map(str, path))})


@pytest.mark.parametrize(
    ("python", "translated", "words"),
    [
        ({"version": (3, 9, 6)}, "", ["needs Python 3.11 or newer", "is 3.9", "python@3.13"]),
        ({"version": (3, 15, 0)}, "", ["no wheel for a Python newer than 3.14", "is 3.15", "python@3.13"]),
        ({"macos": "13.6.1", "version": (3, 9, 6)}, "0", ["macOS 14 or newer", "this is 13.6.1"]),
        ({"macos": "15.1", "machine": "x86_64"}, "", ["no wheel for Intel Macs", "Linux container"]),
        ({"macos": "15.1", "machine": "x86_64"}, "1", ["under Rosetta", "arch -arm64 make"]),
    ],
)
@pytest.mark.parametrize("named", [True, False])
def test_a_python_without_a_wheel_gets_a_clear_message(python, translated, words, named, tmp_path):
    unsuitable = stand_in_python(tmp_path / "python3", **python)
    (tmp_path / "sysctl").write_text(f"#!/bin/sh\necho {translated}\n")
    (tmp_path / "sysctl").chmod(0o755)
    done = make("install", tmp_path / "venv", *[f"PYTHON={unsuitable}"] * named, path=[tmp_path])
    assert done.returncode
    assert all(phrase in done.stderr for phrase in words), done.stderr
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize(
    ("name", "python"),
    [("python3.11", {"version": (3, 11, 0)}), ("python3", {"version": (3, 14, 9), "macos": "14.0"})],
)
def test_make_passes_over_a_python_without_a_wheel(name, python, tmp_path):
    too_new = stand_in_python(tmp_path / "first/python3", version=(3, 15, 0))
    suitable = stand_in_python(tmp_path / "second folder" / name, **python)
    made = tmp_path / "venv/bin/python"
    done = make(made, tmp_path / "venv", path=[too_new.parent, suitable.parent])
    assert (done.returncode, done.stderr) == (0, "")
    assert made.read_text() == str(suitable)


def test_make_says_when_there_is_no_python_or_the_environment_has_the_wrong_one(tmp_path):
    assert "no python3 on PATH" in make("install", tmp_path / "venv", path=[tmp_path]).stderr
    stand_in_python(tmp_path / "venv/bin/python", version=(3, 15, 0))
    done = make("install", tmp_path / "venv", path=[tmp_path])
    assert done.returncode
    assert "is 3.15" in done.stderr
    assert f"delete {tmp_path / 'venv'}" in done.stderr


def test_the_workflow_is_valid(tmp_path):
    workflow, broken = ROOT / ".github/workflows/test.yml", tmp_path / "broken.yml"
    broken.write_text(workflow.read_text().replace("matrix.os", "matrix.system"))
    assert [subprocess.run([program("actionlint"), path]).returncode for path in (workflow, broken)] == [0, 1]


def test_the_page_of_flags_is_current():
    assert (ROOT / "docs/flags.md").read_text(encoding="utf-8") == flag_page(), "run make docs"


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                page.name,
                anchor,
            )


def test_the_wheel_holds_every_file_of_the_source(tmp_path):
    for name in LAYERS:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    files = {f"kindling/{path.relative_to(tmp_path).as_posix()}" for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files

"""The rest of Kindling knows a network only as a `Backbone`, and there is one definition of ours."""

import ast
from pathlib import Path

import pytest
from torch import nn

from kindling.model import Sampling, generate
from kindling.model.backbone import Backbone
from kindling.model.transformer import Block, new_model
from kindling.trainer import starting_model
from support import ROOT, TINY, kindling, random_model, read_rows

OUTSIDE_MODEL = ["device", "dataset", "chat", "eval", "trainer", "app", "scripts"]
INTERFACE = {*dir(Backbone), *Backbone.__annotations__, *vars(nn.Module())}
# These are nn.Module's too, but they lead to a model's parts by name.
PUBLIC_INTERFACE = {name for name in INTERFACE if not name.startswith("_")} - {"get_submodule", "get_parameter"}


def attributes_used(source):
    """Return the attributes that the code uses on `backbone`, and on any variable that it is assigned to."""
    nodes, names = list(ast.walk(ast.parse(source))), {"backbone"}

    def is_backbone(node):
        return getattr(node, "attr", None) == "backbone" or getattr(node, "id", None) in names

    for node in nodes:
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
            is_unpacked = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
            pairs = zip(target.elts, value.elts, strict=False) if is_unpacked else [(target, value)]
            names |= {name.id for name, part in pairs if isinstance(name, ast.Name) and is_backbone(part)}
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_backbone(node.value)}


def test_nothing_outside_model_reaches_into_a_models_insides():
    paths = [path for folder in OUTSIDE_MODEL for path in (ROOT / folder).rglob("*.py")]
    used = {path: attributes_used(path.read_text(encoding="utf-8")) for path in paths}
    assert {"blocks", "logits", "config", "state_dict"} <= set().union(*used.values())
    assert {path: names - PUBLIC_INTERFACE for path, names in used.items() if names - PUBLIC_INTERFACE} == {}


@pytest.mark.parametrize(
    "source",
    [
        "self.model.backbone.layers[0]",
        "backbone.embed_tokens.weight",
        "network = model.backbone\nnetwork.norm",
        "runtime, network = model.runtime, model.backbone\nnetwork.lm_head",
        "model.backbone._modules",
    ],
)
def test_reaching_into_a_model_would_be_noticed(source):
    assert attributes_used(source) - PUBLIC_INTERFACE


class Wrapped(Backbone):
    """A second kind of backbone. It computes what our transformer does, and has none of its attribute names."""

    def __init__(self, inner, scale=1):
        super().__init__()
        self.config, self.inner, self.scale = inner.config, inner, scale

    def forward(self, ids, attend=None, positions=None):
        output = self.inner(ids, attend, positions)
        return output._replace(hidden=self.scale * output.hidden)

    @property
    def head(self):
        return self.inner.head

    def scores(self, hidden):
        return self.inner.scores(hidden)

    @property
    def blocks(self):
        return self.inner.blocks

    @property
    def dtype(self):
        return self.inner.dtype

    def new_cache(self, device, dtype):
        return self.inner.new_cache(device, dtype)

    def parameter_kind(self, name):
        return self.inner.parameter_kind(name.removeprefix("inner."))


@pytest.fixture
def train(files):
    """Return a function that trains a new model, and returns each step's loss and the reply that it then samples."""

    def run():
        flags = {"data_path": files / "chats.jsonl", "tokenizer": files / "tokenizer", "from_weight": "none"}
        kindling("sft", **flags | TINY, max_steps=8, batch_size=2, log_interval=1, overwrite=1)
        metrics, samples = (read_rows(Path("out/full_sft", name)) for name in ("metrics.jsonl", "samples.jsonl"))
        return [row["loss"] for row in metrics], samples[-1]["text"]

    return run


def test_another_backbone_trains_through_the_loop(train, monkeypatch):
    losses, sample = train()
    assert losses[-1] < losses[0]
    monkeypatch.setattr(starting_model, "new_model", lambda *arguments: Wrapped(new_model(*arguments)))
    assert train() == (losses, sample)
    monkeypatch.setattr(starting_model, "new_model", lambda *arguments: Wrapped(new_model(*arguments), scale=-1))
    assert train()[0] != pytest.approx(losses, abs=1e-3)


def test_another_backbone_generates():
    model = random_model(tie_word_embeddings=False)
    ours = model.backbone
    assert not any(hasattr(Wrapped(ours), name) for name, _ in ours.named_children())

    def replies(backbone):
        model.backbone = backbone
        return [reply.ids for reply in generate(model, [[5], [6, 7, 8]], Sampling(temperature=0, max_new_tokens=12))]

    assert replies(Wrapped(ours)) == replies(ours) != replies(Wrapped(ours, scale=-1))


def test_an_edit_to_the_block_changes_what_is_trained(train, monkeypatch):
    """test_generation.py makes the same edit, and finds it in what is decoded."""
    forward, (losses, _) = Block.forward, train()
    monkeypatch.setattr(Block, "forward", lambda block, x, *rest: forward(block, x, *rest))
    assert train()[0] == losses
    monkeypatch.setattr(Block, "forward", lambda block, x, *rest: forward(block, x.tanh(), *rest))
    assert train()[0] != pytest.approx(losses, abs=1e-5)

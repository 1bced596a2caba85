import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from kindling.trainer.algorithms.pretrain import PretrainSettings
from kindling.trainer.planning.initialization import NEIGHBORS, choose_embedding_init, cooccurrence_embeddings
from support import interrupted, kindling, read_run, refusal, stories, write_rows


def weights(folder):
    return load_file(folder / "model.safetensors")


def text_of_four_classes():
    """Token t is in class t % 4. The classes follow each other in turn, and each token in a class is equally likely."""
    members = torch.randint(0, 10, (64, 64), generator=torch.Generator().manual_seed(0))
    return 4 * members + torch.arange(64) % 4


def test_tokens_with_the_same_neighbors_get_the_same_direction():
    table = cooccurrence_embeddings(text_of_four_classes(), vocab_size=48, width=16, seed=0)
    cosines = table @ table.T / 16
    torch.testing.assert_close(cosines.diagonal(), torch.ones(48))
    classes = torch.arange(40) % 4
    same_class = classes[:, None] == classes
    assert cosines[:40, :40][same_class].min() > 0.9
    assert cosines[:40, :40][~same_class].max() < 0.5
    assert cosines[40:, 40:].triu(1).max() < 0.9  # Tokens that the text lacks can still be told apart.


def test_the_vectors_have_the_angles_of_the_dense_count_matrix():
    input_ids = text_of_four_classes()
    scales = (input_ids.flatten().bincount() + 1).rsqrt()
    blocks = []
    for distances, weight in NEIGHBORS.items():
        counts = torch.zeros(40, 40)
        for row in input_ids.tolist():
            for distance in distances:
                for first, second in zip(row, row[distance:], strict=False):
                    counts[first, second] += 1
        block = weight * (counts * scales[:, None] * scales).sqrt()
        blocks += [block, block.T]
    expected = F.normalize(torch.cat(blocks, dim=1))
    table = cooccurrence_embeddings(input_ids, vocab_size=40, width=64, seed=0)  # At this width nothing is cut off.
    torch.testing.assert_close(table @ table.T / 64, expected @ expected.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("data_path", "tokens", "epochs", "expected"),
    [
        (("books",), 10**6, 1, "cooccurrence"),
        (("books",), 10**8, 0.01, "cooccurrence"),
        (("books",), 10**8, 1, "random"),
        (("books",), 600_000, 2, "random"),
        (("books",), 10**4, 1, "random"),
        ((), 10**6, 1, "random"),
    ],
)
def test_counts_are_the_default_only_for_a_short_run_on_enough_text(data_path, tokens, epochs, expected):
    assert choose_embedding_init(PretrainSettings().updated(data_path=data_path), tokens, epochs) == expected


def test_a_resumed_run_is_not_initialized_again(pretraining, tmp_path, monkeypatch):
    flags = pretraining | {"embedding_init": "cooccurrence", "max_steps": 6, "batch_size": 4}
    assert "Embeddings: from the neighbors" in kindling("pretrain", **flags, save_weight="whole").err
    interrupted(monkeypatch, "pretrain", 3, signal.SIGINT, **flags)
    assert "Embeddings:" not in kindling("pretrain", from_resume=1).err
    assert read_run(tmp_path / "out/pretrain")["settings"]["embedding_init"] == "cooccurrence"
    torch.testing.assert_close(weights(tmp_path / "out/pretrain"), weights(tmp_path / "out/whole"), atol=0, rtol=0)
    assert "is for a new model" in refusal("pretrain", from_weight="whole", embedding_init="random")


def test_held_out_text_is_not_counted(pretraining, tmp_path):
    flags = pretraining | {"embedding_init": "cooccurrence", "max_steps": 1, "keep": "last"}
    for name, seed in (("one", 1), ("other", 2)):
        held_out = write_rows(tmp_path / f"{name}.jsonl", [{"text": text} for text in stories(20, seed)])
        kindling("pretrain", **flags, val_path=held_out, save_weight=name)
    torch.testing.assert_close(weights(tmp_path / "out/one"), weights(tmp_path / "out/other"), atol=0, rtol=0)

import pytest

from families import FAMILIES, save_family
from support import exported, program

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.3, 1.6, 2.0, 2.5, 3.0],
    "long_factor": [1.5, 3.0, 5.0, 8.0, 12.0, 20.0],
}
GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
# Each family as its published models are, where that differs from the tiny model in FAMILIES.
SHAPES = {name: (name, {}) for name in FAMILIES} | {
    "gemma3": ("gemma3", {"rope_parameters": GEMMA_3_ROPE}),
    "gemma4": ("gemma4", {"use_double_wide_mlp": True}),
    "gemma4 large": (
        "gemma4",
        {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": True, "block_multiple_of": 32, "intermediate_size": 130}),
    "granite4 mamba": ("granite4 mamba", {"position_embedding_type": "nope"}),
    "phi3": (
        "phi3",
        {"sliding_window": None, "rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    ),
    "mistral": ("mistral", {"sliding_window": 100}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_family_runs_the_same_in_llama_cpp(shape, tmp_path):
    program("llama-server")
    name, changes = SHAPES[shape]
    save_family(name, tmp_path / "stock", **changes)
    assert exported(load_from="stock") < 1e-5

"""Tiny random models of the families that transformers runs, made and saved by transformers."""

import torch

from support import tokenizer

WINDOW = 8  # Much shorter than any row in the tests.
SIZES = {
    "vocab_size": 520,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3 = SLIDING | {"head_dim": 32, "query_pre_attn_scalar": 32}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 520,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 3.0,
}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3, "residual_multiplier": 0.4, "logits_scaling": 4}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention", "attention"],
    "position_embedding_type": "rope",
    "shared_intermediate_size": 96,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
MINISTRAL_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}

# The name in the tests: transformers' model_type, and the fields that differ from SIZES.
FAMILIES = {
    "gemma3": ("gemma3_text", GEMMA_3),
    "gemma4": ("gemma4_text", GEMMA_4),
    "qwen3.5": ("qwen3_5_text", QWEN_3_5),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granite4": ("granitemoehybrid", GRANITE_4),
    "granite4 mamba": ("granitemoehybrid", GRANITE_4 | {"layer_types": ["mamba", "attention"]}),
    "olmo2": ("olmo2", {}),
    "phi3": ("phi3", {"sliding_window": WINDOW, "original_max_position_embeddings": 512}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 16}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL_ROPE}),
}
# Nothing was written for these. Each is unlike the families above in some way.
OTHERS = {
    "gpt2": ("gpt2", {}),  # Learned positions, dropout, and matrices that are stored transposed.
    "gemma2": ("gemma2", GEMMA_3 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),  # Its experts are stored one by one, and run stacked.
    "phi2": ("phi", {}),  # Its head has a bias.
    "bloom": ("bloom", {}),  # It has attention code of its own.
    "mamba": ("mamba", {"state_size": 8}),  # It has no attention, and reads its layers' weights directly.
}


def family_model(name, **changes):
    """Every weight is large enough to matter, norms and biases too, so that a misplaced one shows in the logits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, fields = (FAMILIES | OTHERS)[name]
    torch.manual_seed(0)
    return perturbed(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | fields | changes)))


def perturbed(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    return model.eval()


def save_family(name, folder, **changes):
    model = family_model(name, **changes)
    model.save_pretrained(folder)
    tokenizer().save(folder)
    return model

"""A tiny embedding model that knows a few synonyms, and takes no notice of any other word."""

import json

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

SYNONYMS = ["car automobile", "price cost", "doctor physician", "hours open", "refund reimbursement", "hello ahoy"]


def save_embedder(folder, seed=0, pooling="mean_tokens", **config):
    words = ["[UNK]", "[CLS]", *" ".join(SYNONYMS).split()]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="[CLS] $A", special_tokens=[("[CLS]", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]", cls_token="[CLS]").save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    network = BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=256, **sizes | config))
    with torch.no_grad():
        table = network.embeddings
        for unused in (table.position_embeddings.weight, table.token_type_embeddings.weight):
            unused.zero_()
        table.word_embeddings.weight[:2] = 0
        table.word_embeddings.weight[3::2] = table.word_embeddings.weight[2::2]
    network.save_pretrained(folder)
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling")]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 256}))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    return str(folder)

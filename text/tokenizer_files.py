"""Read a tokenizer's files as transformers does. Importing its AutoTokenizer would slow the start of every chat."""

import json
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.files import RUN_FILE, read_json
from .template import without_defaults

Json = dict[str, Any]

# A folder without tokenizer.json has its vocabulary in one of these, which transformers converts.
SLOW_FILES = ("tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json", "config.json"),
    *(*SLOW_FILES, "merges.txt"),
)
ADDED_TOKEN_DEFAULTS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}


def read_tokenizer_files(folder: Path) -> tuple[Json, dict[str, str], str | None, bytes | None, tuple[str, ...]]:
    """Return the fields of a `Tokenizer`."""
    definition = _read_definition(folder)
    config = _read_optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Older versions of transformers kept the special tokens apart.
        config |= _read_optional(folder / "special_tokens_map.json")
    _add_missing_tokens(definition, config.get("added_tokens_decoder", {}))

    tokens = tokens_by_id(definition)
    stop_tokens = _configured_tokens(folder, "eos_token_id", tokens)
    roles = _read_roles(config, set(tokens.values()))
    if "eos_token" not in roles:  # GPT-2 leaves its special tokens to its tokenizer class, and to config.json.
        defaults = {"bos_token": _configured_tokens(folder, "bos_token_id", tokens), "eos_token": stop_tokens}
        roles = {role: found[0] for role, found in defaults.items() if found} | roles
    if "eos_token" not in roles and "sep_token" in roles:  # BERT's tokenizer ends a text with this.
        roles = {"bos_token": roles.get("cls_token", roles["sep_token"]), "eos_token": roles["sep_token"]} | roles
    if "eos_token" not in roles:
        raise UserError(
            f"{folder} names no end token that is in its vocabulary, so a reply could never end. "
            "Set eos_token in tokenizer_config.json."
        )
    _make_special(definition, tokens, roles["eos_token"], stop_tokens)

    sentencepiece_file = folder / "tokenizer.model"
    sentencepiece = sentencepiece_file.read_bytes() if sentencepiece_file.is_file() else None
    template = _read_chat_template(folder, config)
    if (folder / RUN_FILE).is_file():  # In a copy that lacks this file, only the template has the defaults.
        template = without_defaults(template)
    return definition, roles, template, sentencepiece, stop_tokens


def tokens_by_id(definition: Json) -> dict[int, str]:
    """Return every token of a tokenizer.json. BPE maps its tokens to ids, and Unigram lists them with their scores."""
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):
        tokens = {index: token for index, (token, _) in enumerate(vocabulary)}
    else:
        tokens = {index: token for token, index in vocabulary.items()}
    return tokens | {token["id"]: token["content"] for token in definition["added_tokens"]}


def _read_definition(folder: Path) -> Json:
    """Return the contents of tokenizer.json, which transformers makes if the folder has only the older files."""
    if (folder / "tokenizer.json").is_file():
        definition = read_json(folder / "tokenizer.json")
    elif any((folder / name).is_file() for name in SLOW_FILES):
        definition = _convert_slow_tokenizer(folder)
    else:
        raise UserError(
            f"{folder} has no tokenizer.json. Give a folder that `kindling tokenizer` or transformers saved."
        )
    model = definition.get("model", {})
    if "merges" in model:
        model.setdefault("type", "BPE")  # The oldest files name no type.
    if not isinstance(model.get("vocab"), dict | list) or not model["vocab"]:
        raise UserError(f"{folder}: tokenizer.json has no vocabulary. Copy it from the model's source again.")
    definition.setdefault("added_tokens", [])
    return definition


def _convert_slow_tokenizer(folder: Path) -> Json:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        definition: Json = json.loads(tokenizer.backend_tokenizer.to_str())
    except (ValueError, OSError, ImportError, AttributeError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{folder} has no tokenizer.json, and transformers cannot make one: {reason} Add that file."
        ) from None
    return definition


def _add_missing_tokens(definition: Json, added_tokens_decoder: dict[str, Json]) -> None:
    """Add the tokens that only tokenizer_config.json lists."""
    added = definition["added_tokens"]
    known_ids = {token["id"] for token in added}
    for index in sorted(map(int, added_tokens_decoder)):
        if index not in known_ids:
            token = added_tokens_decoder[str(index)]
            options = {name: token.get(name, default) for name, default in ADDED_TOKEN_DEFAULTS.items()}
            added.append({"id": index, "content": token["content"], **options})


def _read_roles(config: Json, vocabulary: set[str]) -> dict[str, str]:
    """Return the named special tokens, such as bos_token. Chat templates can use any of them."""
    roles = {}
    for role, value in config.items():
        token = value.get("content") if isinstance(value, dict) else value
        if role.endswith("_token") and isinstance(token, str) and token in vocabulary:
            roles[role] = token
    return roles


def _configured_tokens(folder: Path, key: str, tokens: dict[int, str]) -> tuple[str, ...]:
    """Return the tokens whose ids generation_config.json gives under `key`, or else config.json."""
    config = _read_optional(folder / "config.json")
    for source in (_read_optional(folder / "generation_config.json"), config, config.get("text_config") or {}):
        if (value := source.get(key)) is not None:
            ids = value if isinstance(value, list) else [value]
            return tuple(tokens[index] for index in ids if isinstance(index, int) and index in tokens)
    return ()


def _make_special(definition: Json, tokens: dict[int, str], eos_token: str, stop_tokens: tuple[str, ...]) -> None:
    """Make control tokens of the EOS token and of added tokens that end a reply, so that no text can forge them."""
    added = definition["added_tokens"]
    if all(token["content"] != eos_token for token in added):
        index = next(index for index, token in tokens.items() if token == eos_token)
        added.append({"id": index, "content": eos_token, **ADDED_TOKEN_DEFAULTS})
    for token in added:
        if token["content"] in (eos_token, *stop_tokens) and not token["content"].isspace():
            token["special"] = True


def _read_chat_template(folder: Path, config: Json) -> str | None:
    """Return chat_template.jinja, the default one in tokenizer_config.json, or that of a multimodal processor."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template: str | list[dict[str, str]] | None = config.get("chat_template")
    template = template or _read_optional(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _read_optional(path: Path) -> Json:
    return read_json(path) if path.is_file() else {}

"""What becomes of a request's fields that the server does not have. Clients send those of many other servers."""

import json
import logging
from collections.abc import Collection
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

log = logging.getLogger(__name__)

# OpenAI's own, which have no effect on the reply.
METADATA = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Other servers' names for settings that the server has.
ALIASES = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "stop_sequences": "stop",
    "think": "open_thinking",
    "enable_thinking": "open_thinking",
}
# These would change the reply. Each is accepted only if it is empty, or has the value here, which turns it off.
UNSUPPORTED: dict[str, object] = {
    "modalities": ["text"],
    "verbosity": "medium",
    "thinking": {"type": "disabled"},
    "reasoning_format": "auto",
    "top_n_sigma": -1,
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "do_sample"), True),
    **dict.fromkeys(("best_of", "typical_p", "typ_p", "tfs_z", "length_penalty"), 1),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_tokens"), 0),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "include_stop_str_in_output", "background"), False),
    **dict.fromkeys(("suffix", "audio", "functions", "function_call", "web_search_options", "system")),
    **dict.fromkeys(("grammar", "json_schema", "format", "structured_outputs", "options", "lora", "samplers")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "chat_template")),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "truncate_prompt_tokens", "documents")),
}


def own_fields(fields: dict[str, Any], known: Collection[str], elsewhere: Collection[str]) -> dict[str, Any]:
    """Return the `known` fields that are set. Raise `ValueError` for another that is meant to change the reply.

    That is also one that looks like a slip of the pen, or that only routes `elsewhere` have. Any other is ignored.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    for alias in ALIASES.keys() & given.keys():
        given.setdefault(ALIASES[alias], given.pop(alias))
    if given.get("continue_final_message") is True:  # vLLM wants to be told both.
        given.pop("add_generation_prompt", None)
    for name in [name for name in given if name not in known and name not in METADATA]:
        value = given[name]
        if name in UNSUPPORTED:
            if value not in (UNSUPPORTED[name], "", [], {}):
                off = "" if UNSUPPORTED[name] is None else f", except as {json.dumps(UNSUPPORTED[name])}"
                raise ValueError(f"{name} is not supported by this server{off}")
        elif name in elsewhere:
            raise ValueError(f"{name} belongs to another route")
        elif close := get_close_matches(name[:100], known, n=1, cutoff=0.85):
            raise ValueError(f"{name[:100]} is not a field of this route. Did you mean {close[0]}?")
        else:
            _report_ignored(name[:100])
    return {name: value for name, value in given.items() if name in known}


@lru_cache(maxsize=1000)
def _report_ignored(name: str) -> None:
    log.info(f"Ignoring the field {name!r}, which this server does not know.")

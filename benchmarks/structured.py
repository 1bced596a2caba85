"""Sample replies under ten JSON Schemas, validate them, and compare their speed with that of free decoding.

Each constrained reply has a free twin with the same prompt, which is made to run for as many tokens. The two batches
take their steps by turns, so they always have the same shape, and a change in the machine's speed reaches both.
"""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from ..app.inference_settings import SourceSettings
from ..base.errors import UserError
from ..chat.json_schema import Schema
from ..chat.structured import text_grammar
from ..model.inference.completion import Completion, TokenOptions
from ..model.inference.sampling import Sampling
from ..model.inference.scheduler import Scheduler, generate
from ..model.language_model import LanguageModel
from ..text.renderer import Renderer
from .report import Report
from .settings import BenchSettings

log = logging.getLogger(__name__)

BATCH_ROWS = 16  # The server's default.
# Top-p would sort the vocabulary for every token, and that time would hide the grammar's.
SAMPLING = Sampling(temperature=0.7, top_p=1, max_new_tokens=96, seed=0)


def _record(**properties: Schema) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _list(items: Schema, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


def _text(most: int) -> Schema:
    return {"type": "string", "maxLength": most}


def _integer(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


STRING = {"type": "string"}
PETS = {"cat": _record(lives=_integer(1, 9)), "dog": _record(breed=STRING, owner={"type": ["string", "null"]})}
# Each task's request, and the schema of its reply.
TASKS: dict[str, tuple[str, Schema]] = {
    "enum": ("Is 'I loved it' positive?", _record(sentiment={"enum": ["positive", "neutral", "negative"]})),
    "flat": ("Invent a person.", _record(name=STRING, age=_integer(0, 120), student={"type": "boolean"})),
    "nested": ("Invent a shop.", _record(name=STRING, address=_record(city=STRING, street=_record(name=STRING)))),
    "strings": ("List some fruits.", _list(STRING, 5)),
    "records": ("Write a shopping list.", _record(items=_list(_record(item=_text(20), count=_integer(1, 9)), 3))),
    "numbers": ("Give a point and its weight.", _record(point=_list(_integer(-99, 99), 3), weight={"type": "number"})),
    "formats": (
        "Invent an order.",
        _record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}, date={"type": "string", "format": "date"}),
    ),
    "union": ("Invent a pet.", _record(pet={"anyOf": [{"$ref": f"#/$defs/{pet}"} for pet in PETS]}) | {"$defs": PETS}),
    "Chinese enum": (
        "北京今天的天气怎么样？",
        _record(城市={"enum": ["北京", "上海"]}, 天气={"enum": ["晴", "多云", "雨"]}),
    ),
    "Chinese text": ("介绍一种动物。", _record(名字={"type": "string", "pattern": "^[一-龥]{1,4}$"}, 介绍=_text(12))),
}


def bench_structured(settings: BenchSettings) -> Report:
    if not find_spec("jsonschema"):
        raise UserError("This benchmark validates the replies with jsonschema. Run `pip install jsonschema`.")
    model = SourceSettings(load_from=settings.load_from).load(settings.hardware.runtime())
    generate(model, [model.tokenizer.encode("Hello")], Sampling(max_new_tokens=2))  # This loads the kernels.
    tasks = [list(TASKS)[index % len(TASKS)] for index in range(settings.replies)]
    replies, seconds = _generate(model, tasks)
    rows = [
        _row(task, [reply for reply, its_task in zip(replies, tasks, strict=True) if its_task == task])
        for task in TASKS
    ]
    finished, valid, tokens = (sum(row[key] for row in rows) for key in ("finished", "valid", "tokens"))
    rate = tokens / (seconds["constrained"] + seconds["compiling"])
    free_rate = tokens / seconds["free"]
    setup = (
        f"{settings.load_from} on {model.runtime}: batches of {BATCH_ROWS}, temperature {SAMPLING.temperature}, "
        f"at most {SAMPLING.max_new_tokens} tokens. Reading the prompts is not timed."
    )
    verdict = (
        f"{finished} of {len(replies)} replies finished, and {valid} of those are valid.\n"
        f"They came at {rate:.1f} tokens/s, which is {rate / free_rate:.1%} of free decoding's {free_rate:.1f}. "
        f"That includes {seconds['compiling']:.1f} seconds of compiling, with a new grammar for each reply."
    )
    figures = {"finished": finished, "valid": valid, "tokens_per_second": rate, "speed_ratio": rate / free_rate}
    return Report(setup, rows, figures, verdict)


def _generate(model: LanguageModel, tasks: list[str]) -> tuple[list[Completion], dict[str, float]]:
    """Return the constrained replies, and the seconds that each kind of work took."""
    seconds = dict.fromkeys(("compiling", "constrained", "free"), 0.0)

    @contextmanager
    def timed(work: str) -> Iterator[None]:
        model.runtime.synchronize()
        start = time.perf_counter()
        yield
        seconds[work] += time.perf_counter() - start

    renderer = Renderer(model.tokenizer)
    decoders = {name: Scheduler(model, BATCH_ROWS, use_drafts=False) for name in ("constrained", "free")}
    constrained, free = decoders.values()
    twins = {}
    for stream_id, task in enumerate(tasks):
        request, schema = TASKS[task]
        prompt = renderer.prompt([{"role": "user", "content": f"{request} Answer in JSON."}], thinking=False)
        with timed("compiling"):
            options = TokenOptions(text_grammar(model.tokenizer, schema))
        reply = constrained.add(prompt, SAMPLING, stream_id=stream_id, options=options)
        twins[reply] = free.add(prompt, SAMPLING, stream_id=stream_id)
        reply.keep_cache = twins[reply].keep_cache = True  # A twin goes on past a stop token. Both leave below.

    log.info(f"Sampling {len(tasks)} replies, and as many free ones.")
    order = list(decoders)
    while constrained.busy:
        order.reverse()
        for name in order:
            decoders[name].prefill()
            with timed(name):
                decoders[name].decode()
        for reply in [reply for reply in constrained.running if reply.finish]:
            assert len(twins[reply].ids) == len(reply.ids)
            constrained.remove(reply)
            free.remove(twins[reply])
    return list(twins), seconds


def _row(task: str, replies: list[Completion]) -> dict[str, Any]:
    finished = [reply.text for reply in replies if reply.finish == "stop"]
    return {
        "schema": task,
        "replies": len(replies),
        "finished": len(finished),
        "valid": sum(_is_valid(text, TASKS[task][1]) for text in finished),
        "distinct": len(set(finished)),
        "tokens": sum(len(reply.ids) for reply in replies),
    }


def _is_valid(text: str, schema: Schema) -> bool:
    from jsonschema import Draft202012Validator as Validator

    try:
        value = json.loads(text)
    except ValueError:
        return False
    return bool(Validator(schema, format_checker=Validator.FORMAT_CHECKER).is_valid(value))

"""Measure what drafts from the prompt gain, on replies that are generated one at a time, with them and without."""

import time
from collections import Counter
from itertools import islice

from ..app.inference_settings import DocumentSettings, SourceSettings
from ..base.errors import UserError
from ..chat.conversation import Assistant, Exchange
from ..chat.json_schema import read_schema
from ..dataset.records import Problem
from ..model.inference.sampling import Sampling
from ..model.inference.scheduler import Scheduler
from .report import Report
from .sample import read_records
from .settings import BenchSettings

KINDS = ("drafts", "plain")


def bench_drafts(settings: BenchSettings) -> Report:
    if not settings.prompts_path:
        raise UserError("Give the questions as --prompts_path, with --documents or --json_schema if they need one.")
    source = SourceSettings(load_from=settings.load_from)
    assistant = Assistant(
        model := source.load(settings.hardware.runtime()),
        Sampling(temperature=0, max_new_tokens=128),
        system=model.lineage.system,
        documents=settings.convert(DocumentSettings).open(source.save_dir, settings.hardware),
        schema=read_schema(settings.json_schema) if settings.json_schema else None,
    )
    problems = (record for record in read_records("grpo", settings.prompts_path) if isinstance(record, Problem))
    prompts = [assistant.prompt(problem.prompt) for problem in islice(problems, settings.replies)]
    totals: dict[str, Counter[str]] = {kind: Counter() for kind in KINDS}
    same = 0
    for index, prompt in enumerate([*prompts[:1], *prompts]):  # The first is also the warmup.
        texts = set()
        for kind in KINDS[:: 1 if index % 2 else -1]:
            scheduler = Scheduler(model, use_drafts=kind == "drafts")
            completion, steps, start = Exchange(scheduler, prompt).completion, 0, time.perf_counter()
            scheduler.prefill()
            read = time.perf_counter()
            while not completion.finish:
                scheduler.decode()
                steps += 1
            seconds = {"prompt_s": read - start, "reply_s": time.perf_counter() - read}
            totals[kind].update(seconds | {"tokens": len(completion.ids), "steps": steps} if index else {})
            texts.add(completion.text)
        same += index > 0 and len(texts) == 1
    drafts, plain = totals.values()
    if not plain["tokens"]:
        raise UserError(f"No question of {settings.prompts_path} needed the model. Give other questions or documents.")
    speedup = plain["reply_s"] / drafts["reply_s"]
    overall = (plain["prompt_s"] + plain["reply_s"]) / (drafts["prompt_s"] + drafts["reply_s"])
    rows = [{"by": kind} | {name: round(value, 2) for name, value in totals[kind].items()} for kind in KINDS]
    verdict = (
        f"With drafts, replies are decoded {speedup:.2f} times as fast, or {overall:.2f} with reading the prompts. "
        f"{same} of {len(prompts)} have the same text."
    )
    figures: dict[str, float | None] = {"speedup": speedup, "speedup_with_prompts": overall}
    figures["same_text"] = same / len(prompts)
    return Report(f"{settings.load_from} on {model.runtime}, greedy.", rows, figures, verdict)

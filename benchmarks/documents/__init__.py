"""Measure the search of documents: how often the right passage comes first, and its speed and memory at a large size.

The articles and questions come from a file in SQuAD's layout, such as XQuAD. The large collection is those articles
again, among others that are made of their sentences' words, drawn at random.
"""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count, cycle
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any, NamedTuple, TypeVar

from ...app.inference_settings import DocumentSettings
from ...base.errors import UserError
from ...base.files import read_json
from ...dataset.documents.search.index import DocumentIndex
from ...dataset.documents.search.passages import Passage
from ...dataset.files.paths import MIN_FILE_AGE
from ...device.memory import process_peak_memory
from ...device.settings import DeviceSettings
from ..report import Report, megabytes
from ..settings import BenchSettings
from .files import WRITERS, save_article

DEFAULT_MEGABYTES = 50
FILLER_PARAGRAPHS = 100
ASKED_AT_ONCE = 100  # These questions are also asked before the vectors are made.

T = TypeVar("T")


class Question(NamedTuple):
    text: str
    answer: str
    paragraph: str  # The one that it was asked about.


class Article(NamedTuple):
    title: str
    paragraphs: list[str]
    questions: list[Question]


def bench_documents(settings: BenchSettings) -> Report:
    articles = _read_articles(settings.data.data_path)
    questions = [question for article in articles for question in article.questions]
    largest = settings.megabytes if "megabytes" in settings.given() else DEFAULT_MEGABYTES
    if settings.save_documents:
        _save_for_evaluation(articles, Path(settings.save_documents).expanduser())
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "documents")
        size = _save_articles(articles, folder)
        fillers = zip(count(), cycle(WRITERS), _filler_articles(articles))
        for run, target in enumerate((0, largest * 1e5, largest * 1e6)):
            while size < target:
                number, extension, paragraphs = next(fillers)
                save_article(folder / f"filler-{number}{extension}", f"Filler {number}", paragraphs)
                size += _text_bytes(paragraphs)
            time.sleep(MIN_FILE_AGE)  # Newer files are read again each time.
            # A process of its own has a peak memory of its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                measured = worker.submit(_measure, settings, folder, Path(temporary, f"out-{run}"), questions).result()
            rows.append({"MB_of_text": round(size / 1e6, 1)} | measured)
    figures = {"right_passage_first": rows[0]["right_first"]}
    figures |= {name: rows[-1][name] for name in ("index_s", "embed_s", "extra_MB", "slowest_search_ms")}
    verdict = "\n".join(f"{name.replace('_', ' ')}: {value}" for name, value in figures.items())
    setup = f"{len(articles)} articles as PDF, DOCX, HTML and Markdown in turn, and {len(questions):,} questions."
    return Report(setup, rows, figures, verdict)


def _measure(settings: BenchSettings, folder: Path, save_dir: Path, questions: list[Question]) -> dict[str, Any]:
    """`index_s` is the wait for the first question, without the loading of the model, and `embed_s` is the rest."""
    memory_before = process_peak_memory()
    search, hardware = settings.convert(DocumentSettings, documents=(str(folder),)), settings.convert(DeviceSettings)
    search.embedder(hardware)

    def open_index() -> DocumentIndex:
        documents = search.open(str(save_dir), hardware)
        assert documents
        return documents.index

    index, index_seconds = _timed(open_index)
    sample = Random(0).sample(questions, min(len(questions), ASKED_AT_ONCE))
    right_at_once = fmean(any(_is_right(each, asked) for each in index.search(asked.text, 1)) for asked in sample)
    _, embed_seconds = _timed(index.wait_for_vectors)
    del index
    index, cached_seconds = _timed(open_index)
    found, search_seconds = zip(*(_timed(partial(index.search, each.text, 3)) for each in questions), strict=True)
    hits = [[_is_right(each, question) for each in best] for best, question in zip(found, questions, strict=True)]
    memory_after = process_peak_memory()
    return {
        "passages": sum(1 for _ in index.passages()),
        "right_at_once": round(right_at_once, 3),
        "right_first": round(fmean(any(found[:1]) for found in hits), 3),
        "right_in_three": round(fmean(map(any, hits)), 3),
        "index_s": round(index_seconds, 2),
        "embed_s": round(embed_seconds, 2),
        "cached_s": round(cached_seconds, 2),
        "extra_MB": megabytes(memory_after - memory_before if memory_after and memory_before else None),
        "median_search_ms": round(1000 * median(search_seconds), 1),
        "slowest_search_ms": round(1000 * max(search_seconds), 1),
    }


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _is_right(passage: Passage, question: Question) -> bool:
    """Return whether the passage holds the answer, and is the question's paragraph, a part of it or more."""
    text, answer, paragraph = (
        "".join(filter(str.isalnum, each)) for each in (passage.text, question.answer, question.paragraph)
    )
    return answer in text and (paragraph in text or text[:80] in paragraph or text[-80:] in paragraph)


def _read_articles(paths: tuple[str, ...]) -> list[Article]:
    remedy = "Give one JSON file of articles and questions in SQuAD's layout as --data_path, such as xquad.en.json."
    if len(paths) != 1:
        raise UserError(remedy)
    try:
        return [
            Article(
                article["title"].replace("_", " "),
                [paragraph["context"] for paragraph in article["paragraphs"]],
                [
                    Question(asked["question"], asked["answers"][0]["text"], paragraph["context"])
                    for paragraph in article["paragraphs"]
                    for asked in paragraph["qas"]
                ],
            )
            for article in read_json(Path(paths[0]).expanduser())["data"]
        ]
    except (LookupError, TypeError) as error:
        raise UserError(f"{paths[0]} has another layout ({error!r}). {remedy}") from None


def _save_articles(articles: list[Article], folder: Path) -> int:
    """Save each article in the next of the formats, and return the size of their text."""
    folder.mkdir(parents=True)
    for number, (article, extension) in enumerate(zip(articles, cycle(WRITERS)), start=1):
        save_article(folder / f"article-{number:02}{extension}", article.title, article.paragraphs)
    return sum(_text_bytes(article.paragraphs) for article in articles)


def _save_for_evaluation(articles: list[Article], folder: Path) -> None:
    if folder.exists():
        raise UserError(f"{folder} already exists. Name a new folder as --save_documents.")
    _save_articles(articles, folder / "documents")
    rows = ({"question": each.text, "answer": each.answer} for article in articles for each in article.questions)
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _filler_articles(articles: list[Article]) -> Iterator[list[str]]:
    """Yield paragraphs of the articles' own words, so that every word of a question has its share of matches."""
    rng = Random(0)
    words = [word for article in articles for paragraph in article.paragraphs for word in paragraph.split()]
    while True:
        yield [" ".join(rng.choices(words, k=rng.randrange(60, 180))) + "." for _ in range(FILLER_PARAGRAPHS)]


def _text_bytes(paragraphs: list[str]) -> int:
    return sum(len(paragraph.encode()) for paragraph in paragraphs)

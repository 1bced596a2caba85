"""Refuse data that resembles a known layout, but would teach the model something else than it means."""

import re

from ..records import Choice, Conversation, Passage, Problem, Record, messages_of
from .fields import FALSE_WORDS, TRUE_WORDS, BadField, as_word
from .row import Row
from .steps import outcome_labels_error

RATING_NAME = re.compile(
    r"(is_|human_|user_|answer_|response_)?"
    r"(label|kto_tag|rating|feedback|vote|thumbs(_up)?|verdict|quality|judge?ment|score|reward|good|correct|helpful)"
)
BAD_RATINGS = set(
    """bad poor wrong incorrect rejected reject undesirable unhelpful not_helpful dislike disliked thumbs_down downvote
    hallucinated 👎""".split()
)
# These could also be a category, so they rate a reply only in a column that holds nothing but ratings.
LOW_RATINGS = {*FALSE_WORDS, "-1", "negative", "down", "fail"}
ALL_RATINGS = {*LOW_RATINGS, *TRUE_WORDS, "positive", "up", "pass", ""}
MEDIA_NAME = re.compile(r"(image|img|photo|picture|figure|screenshot|video|audio)s?(_\w+|\d)?|file_?(name|path)")
MEDIA_VALUE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|avi|mov|webm|wav|flac|ogg)\b|^data:\w+/", re.I)
IMAGE_PLACEHOLDER = re.compile(r"\A<image>|\n<image>\s*\Z|<img>[^<]+</img>")  # LLaVA's, and Qwen-VL's.


def check_fields(row: Row) -> None:
    """Raise if a row's fields show that no stage can use it."""
    label = row.fields.get("label", row.fields.get("kto_tag"))
    if isinstance(label, bool | str) and str(label).lower() in ("true", "false") and not row.has("steps"):
        if row.has("messages") or row.has("prompt", "response"):
            raise _rating_error("a label of true or false")
    elif "numbers" in row.fields and re.search(r"\bnumber0\b", str(row.fields.get("question"))):
        raise BadField(
            "question",
            "has number placeholders (number0, number1) in place of its numbers, so no stage can learn from it",
            "Use a version with the numbers filled in.",
        )
    elif "is_correct" in row.fields or any(isinstance(v, dict) and "is_correct" in v for v in row.fields.values()):
        raise outcome_labels_error()


def check_unread(row: Row, record: Record) -> None:
    """Raise if what the record leaves out of its row is a bad rating of the reply, or a picture that it is about."""
    if isinstance(record, Passage):
        return
    has_reply = isinstance(record, Conversation) or (isinstance(record, Problem) and bool(record.answers))
    for name, value in row.fields.items():
        if name in row.used:
            continue
        if has_reply and RATING_NAME.fullmatch(name):
            rating = as_word(value)
            if rating in BAD_RATINGS or (rating in LOW_RATINGS and row.preview.words(name) <= ALL_RATINGS):
                raise _rating_error(f"a {name} of {rating}")
        if MEDIA_NAME.fullmatch(name) and _is_media(value, name):
            raise _media_error(name)
    turns = [] if isinstance(record, Choice) else messages_of(record)
    if any(turn["role"] == "user" and IMAGE_PLACEHOLDER.search(turn["content"]) for turn in turns):
        raise _media_error("the prompt")


def _is_media(value: object, name: str) -> bool:
    if isinstance(value, dict | list):
        return any(_is_media(inner, name) for inner in (value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return isinstance(value, bytes)
    # A picture's address often has no extension. A video's is more often where the text came from.
    return bool(MEDIA_VALUE.search(value) or (name[:2] == "im" and "://" in value))


def _rating_error(rating: str) -> BadField:
    return BadField(
        "the record",
        f"is an unpaired rating (one reply, and {rating}), which no stage can use",
        "DPO needs chosen and rejected; for SFT, keep the good rows and remove the rating. "
        "If it does not rate the reply, name the fields to read with --columns.",
    )


def _media_error(name: str) -> BadField:
    return BadField(
        name,
        "refers to an image, a sound or a video, and only text can be used",
        "If the text makes sense without it, name the fields to read with --columns.",
    )

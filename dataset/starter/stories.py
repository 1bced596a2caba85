"""Generated text to pretrain on: short stories, and pages of facts."""

from random import Random
from typing import NamedTuple

from .world import ANIMALS, COLOURS, DAYS, MOODS, NAMES, PLACES, THINGS, TOPICS

OPENINGS = [
    "Once upon a time there was a {mood} {animal} named {name}.",
    "A {mood} {animal} named {name} lived near the {home}.",
    "There was once a {animal} called {name}, who was very {mood}.",
]
PLOTS = [
    "One {day}, {name} lost a {colour} {thing}. {friend} found it in the {place}, and {name} thanked {friend}.",
    "On {day}, {name} found a {colour} {thing} in the {place}. "
    "It belonged to {friend}, so {name} gave the {thing} back.",
    "{name} wanted a {colour} {thing}. {friend} made one in the {place}, and gave the {thing} to {name} on {day}.",
    "{name} and {friend} went to the {place} with a {colour} {thing}. It began to rain, so they took the {thing} home.",
]
ENDINGS = [
    "The {animal} was glad to have such a friend.",
    "Then the {animal} fell fast asleep.",
    "They were friends from that day on.",
]
SCENES = [
    "{name} has a {colour} {thing} in the {place}.",
    "{name} left a {colour} {thing} in the {place}.",
    "In the {place}, {name} has a {colour} {thing}.",
]


def story(rng: Random, animal: str | None = None) -> str:
    name, friend = rng.sample(NAMES, 2)
    home, place = rng.sample(PLACES, 2)
    words = {"mood": MOODS, "day": DAYS, "colour": COLOURS, "thing": THINGS, "animal": [animal] if animal else ANIMALS}
    text = " ".join(rng.choice(part) for part in (OPENINGS, PLOTS, ENDINGS))
    text = text.format(
        name=name, friend=friend, home=home, place=place, **{key: rng.choice(words[key]) for key in words}
    )
    return text.replace(" a owl", " an owl")


def page_of_facts(rng: Random) -> str:
    topics = rng.choices(TOPICS, [len(topic.facts) for topic in TOPICS], k=8)
    return " ".join(topic.statement.format(*rng.choice(list(topic.facts.items()))) for topic in topics)


def page_of_scenes(rng: Random) -> str:
    """Each scene is told and then told again, which teaches a model to look back at what it has just read."""
    sentences = []
    for _ in range(4):
        told, retold = scene(rng)
        sentences += [told, *(reading.reply for reading in rng.sample(retold, 3))]
    return " ".join(sentences)


class Reading(NamedTuple):
    question: str
    reply: str
    answer: str


def scene(rng: Random) -> tuple[str, list[Reading]]:
    """A sentence, and what can be asked about it."""
    name, colour, thing, place = (rng.choice(words) for words in (NAMES, COLOURS, THINGS, PLACES))
    told = rng.choice(SCENES).format(name=name, colour=colour, thing=thing, place=place)
    return told, [
        Reading(f"What {rng.choice(['colour', 'color'])} is the {thing}?", f"The {thing} is {colour}.", colour),
        Reading(f"Where is the {thing}?", f"The {thing} is in the {place}.", place),
        Reading(
            rng.choice([f"Who has the {thing}?", f"Whose {thing} is it?"]), f"The {thing} belongs to {name}.", name
        ),
    ]


def document(rng: Random) -> str:
    return rng.choice([story, story, page_of_facts, page_of_scenes, page_of_scenes])(rng)

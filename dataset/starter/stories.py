"""Generated text to pretrain on: short stories, and pages of facts."""

from random import Random

from .world import ANIMALS, COLOURS, DAYS, MOODS, NAMES, PLACES, THINGS, TOPICS

OPENINGS = [
    "Once upon a time there was a {mood} {animal} named {name}.",
    "A {mood} {animal} named {name} lived near the {home}.",
    "There was once a {animal} called {name}, who was very {mood}.",
]
PLOTS = [
    "One {day}, {name} lost a {colour} {thing}. {friend} found it in the {place}, and {name} thanked {friend}.",
    "On {day}, {name} found a {colour} {thing} in the {place}. It belonged to {friend}, so {name} gave the {thing} back.",
    "{name} wanted a {colour} {thing}. {friend} made one in the {place}, and gave the {thing} to {name} on {day}.",
    "{name} and {friend} went to the {place} with a {colour} {thing}. It began to rain, so they took the {thing} home.",
]
ENDINGS = ["The {animal} was glad to have such a friend.", "Then the {animal} fell fast asleep.", "They were friends from that day on."]


def story(rng: Random, animal: str | None = None) -> str:
    name, friend = rng.sample(NAMES, 2)
    home, place = rng.sample(PLACES, 2)
    words = {"mood": MOODS, "day": DAYS, "colour": COLOURS, "thing": THINGS, "animal": [animal] if animal else ANIMALS}
    text = " ".join(rng.choice(part) for part in (OPENINGS, PLOTS, ENDINGS))
    text = text.format(name=name, friend=friend, home=home, place=place, **{key: rng.choice(words[key]) for key in words})
    return text.replace(" a owl", " an owl")


def page_of_facts(rng: Random) -> str:
    topics = rng.choices(TOPICS, [len(topic.facts) for topic in TOPICS], k=8)
    return " ".join(topic.statement.format(*rng.choice(list(topic.facts.items()))) for topic in topics)


def document(rng: Random) -> str:
    return story(rng) if rng.random() < 0.6 else page_of_facts(rng)

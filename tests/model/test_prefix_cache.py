"""A kept KV cache, and a prompt that is read between other replies' steps, save work and change no reply."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest

from families import save_family
from kindling.model import Sampling, generate, load
from kindling.model.inference import prefill
from kindling.model.inference.scheduler import CPU_TOKENS_BETWEEN_STEPS, Scheduler
from kindling.model.prefix_cache import PrefixCache
from support import random_ids, random_model

GREEDY = Sampling(temperature=0, max_new_tokens=8)
FIRST, SECOND, THIRD = random_ids(3, 150).tolist()
KEYS_AND_VALUES = ("own", "gemma4")  # The second has sliding windows, and layers of two shapes.
RECURRENT = ("lfm2", "qwen3.5")


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def make(name):
        if name == "own":
            return random_model(tie_word_embeddings=False, max_position_embeddings=512)
        folder = tmp_path_factory.mktemp("family")
        save_family(name, folder)
        return load(folder)

    return make


def caching(model, max_bytes=1 << 30):
    return replace(model, prefix_cache=PrefixCache(max_bytes))


def reply(model, prompt):
    """Return the completion, after checking it against that of the same model without a prefix cache."""
    (completion,) = generate(model, [prompt], GREEDY)
    assert completion.ids == generate(replace(model, prefix_cache=None), [prompt], GREEDY)[0].ids
    return completion


@pytest.mark.parametrize("name", KEYS_AND_VALUES + RECURRENT)
def test_the_next_turn_reads_only_its_new_tokens(name, model_of, monkeypatch):
    model = caching(model_of(name))
    first = reply(model, FIRST)
    conversation = FIRST + first.ids + SECOND[:9]
    assert first.reused == 0
    assert reply(model, conversation).reused == first.length - 1

    read = []
    scheduler = Scheduler(model)
    monkeypatch.setattr(scheduler.runner, "prefill", lambda rows, chunks, starts: read.extend(chunks[0]))
    scheduler.add(conversation + THIRD[:5], GREEDY)
    scheduler.step()
    assert 0 < len(read) <= 4 + (name in RECURRENT) * (9 + prefill.RECURRENT_MARGIN)


@pytest.mark.parametrize("name", KEYS_AND_VALUES)
def test_any_shared_beginning_is_used(name, model_of):
    model = caching(model_of(name))
    reply(model, FIRST)
    assert reply(model, FIRST[:70] + SECOND[:20]).reused == 70
    assert reply(model, FIRST).reused == len(FIRST) - 1
    assert reply(model, FIRST[:1]).reused == 0
    assert reply(model, THIRD).reused == 0


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_state_is_kept_before_a_prompts_end_and_where_prompts_part(name, model_of):
    model = caching(model_of(name))
    reply(model, FIRST)
    assert reply(model, FIRST[:-4] + SECOND[:9]).reused == len(FIRST) - 1 - prefill.RECURRENT_MARGIN
    assert reply(model, FIRST[:70] + SECOND[:20]).reused == 0
    assert reply(model, FIRST[:70] + THIRD[:20]).reused == 70


def test_a_wrong_state_would_change_the_reply(model_of):
    model = caching(model_of("own"))
    reply(model, FIRST)
    model.prefix_cache.add(SECOND, model.prefix_cache.find(FIRST).state)
    with pytest.raises(AssertionError):
        reply(model, SECOND)


def test_a_family_that_cannot_resume_keeps_nothing(model_of):
    model = caching(model_of("mamba"))
    reply(model, FIRST[:20])
    assert reply(model, FIRST[:30]).reused == 0 == model.prefix_cache.nbytes


def test_the_cache_stays_within_its_limit_and_drops_what_was_used_least_recently(model_of):
    token_bytes = Scheduler(model_of("own")).runner.cache.bytes_per_token
    model = caching(model_of("own"), 100 * token_bytes)
    for prompt in (FIRST[:40], SECOND[:40], FIRST[:40], THIRD[:40]):
        reply(model, prompt)
        assert 0 < model.prefix_cache.nbytes <= 100 * token_bytes
    assert model.prefix_cache.find(FIRST).length == 40
    assert model.prefix_cache.find(SECOND) is None
    reply(model, SECOND)
    assert reply(model, SECOND).reused == 100  # Of a sequence that does not fit, the beginning is kept.


def test_a_stopped_reply_leaves_its_prompt_in_the_cache(model_of):
    model = caching(model_of("own"))
    scheduler = Scheduler(model)
    scheduler.add(FIRST, GREEDY)
    scheduler.step()
    assert reply(model, FIRST).reused == len(FIRST) - 1


@pytest.mark.parametrize("name", [*KEYS_AND_VALUES, *RECURRENT, "mamba"])
def test_a_reply_keeps_flowing_while_long_prompts_are_read(name, model_of):
    model = model_of(name)
    scheduler = Scheduler(caching(model), interleave=True)
    flowing = scheduler.add(THIRD[:5], GREEDY)
    scheduler.step()
    late = [scheduler.add(prompt, GREEDY) for prompt in (FIRST + SECOND, FIRST + SECOND, FIRST + THIRD[:50], [30])]
    computed = [0]
    while scheduler.busy:
        scheduler.step()
        if not flowing.finish:
            computed.append(sum(each.cached - each.reused for each in late))
    for completion in (flowing, *late):
        assert completion.ids == generate(model, [completion.prompt], GREEDY)[0].ids
    if name != "mamba":  # Its own cache takes a prompt only whole.
        assert max(b - a for a, b in pairwise(computed)) <= 2 * CPU_TOKENS_BETWEEN_STEPS + 4
        assert any(completion.reused for completion in late)

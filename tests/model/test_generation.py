from collections import Counter

import pytest
import torch

from kindling.chat.conversation import Assistant
from kindling.device.runtime import Runtime
from kindling.formats.config import Yarn
from kindling.model import Sampling, generate
from kindling.model.inference import prefill
from kindling.model.inference.completion import TextStream, TokenOptions
from kindling.model.inference.context import PromptTooLong, raw_prompt
from kindling.model.inference.sampling import distribution, next_tokens, penalize_repeats
from kindling.model.inference.scheduler import Scheduler
from kindling.model.transformer import Block
from kindling.text.renderer import Renderer
from simulated import simulate
from support import MOE, exchange, logits, random_ids, random_model, with_capabilities

GREEDY = Sampling(temperature=0, max_new_tokens=12)
PROMPTS = [random_ids(1, 40)[0, start:stop].tolist() for start, stop in ((0, 1), (3, 9), (3, 9), (5, 38))]


def uncached(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits(model, [ids])[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("shape", [{}, MOE], ids=["dense", "moe"])
def test_cached_and_batched_equals_uncached_and_alone(shape, monkeypatch):
    monkeypatch.setattr(prefill, "PREFILL_CHUNK", 16)
    model = random_model(tie_word_embeddings=False, **shape)
    for prompt, completion in zip(PROMPTS, generate(model, PROMPTS, GREEDY), strict=True):
        assert len(set(completion.ids)) > 2
        assert completion.ids == uncached(model, prompt, len(completion.ids))


def test_sequences_may_join_and_leave_a_running_batch():
    model = random_model(tie_word_embeddings=False)
    scheduler = Scheduler(model, max_rows=2)
    leaver, *others = (scheduler.add(prompt, GREEDY) for prompt in PROMPTS)
    scheduler.step()
    scheduler.remove(leaver)
    while scheduler.busy:
        assert len(scheduler.step()) <= 2
    assert len(leaver.ids) == 1
    assert [other.ids for other in others] == [uncached(model, prompt, 12) for prompt in PROMPTS[1:]]


def test_a_seed_gives_the_same_text_whatever_else_is_in_the_batch():
    model = random_model()

    def first(prompts, seed):
        return generate(model, prompts, Sampling(temperature=2, top_p=1, max_new_tokens=10, seed=seed))[0].ids

    assert first(PROMPTS, 1) == first(PROMPTS[:1], 1) != first(PROMPTS[:1], 2)


def test_samples_of_one_prompt_differ_from_the_first_token():
    flat = Sampling(temperature=100, top_p=1, max_new_tokens=1, seed=0)
    assert len({completion.ids[0] for completion in generate(random_model(), [[5, 6]] * 64, flat)}) > 50


def test_the_stream_equals_the_whole_reply():
    model, sampling = random_model(), Sampling(temperature=3, max_new_tokens=60, seed=0)
    pieces = [event.text for event in Assistant(model, sampling).continue_text("Once")]
    prompt = model.tokenizer.encode("Once")
    assert "".join(pieces) == model.tokenizer.decode(generate(model, [prompt], sampling)[0].ids)


def test_generation_ends_at_the_context_and_a_longer_prompt_is_refused():
    model = random_model(max_position_embeddings=36)
    (completion,) = generate(model, PROMPTS[3:], GREEDY)
    assert (completion.length, completion.finish) == (36, "length")
    with pytest.raises(PromptTooLong, match=r"40 tokens.*36 tokens"):
        generate(model, [[5] * 40], GREEDY)


LOGITS = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 2}, [0.625, 0.375]),
        ({"top_p": 0.75}, [0.625, 0.375, 0, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [0.25 / 0.365, 0.09 / 0.365, 0.0225 / 0.365, 0.0025 / 0.365]),
    ],
)
def test_each_control_shapes_the_distribution(settings, expected):
    probabilities, _ = distribution(LOGITS, Sampling(**{"temperature": 1, "top_p": 1} | settings))
    assert probabilities[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_draws_follow_the_distribution_and_never_land_on_an_excluded_token():
    draws = [(index + 0.5) / 1000 for index in range(1000)] + [1 - 1e-12]
    tokens = next_tokens(LOGITS.expand(1001, -1), Sampling(temperature=1, top_p=0.75), torch.tensor(draws))
    assert Counter(tokens.tolist()) == {0: 626, 1: 375}


@pytest.mark.parametrize("top_p", [0.5, 0.99])
def test_top_p_keeps_the_same_tokens_without_sorting_them_all(top_p):
    logits = torch.randn(3, 2000, generator=torch.Generator().manual_seed(0)) * torch.tensor([[2], [4], [8]])
    found, tokens = distribution(logits, Sampling(top_p=top_p))
    expected, all_tokens = distribution(logits, Sampling(top_p=top_p, top_k=2000))
    assert tokens.size(1) < 2000
    torch.testing.assert_close(
        *(torch.zeros(3, 2000).scatter(1, *pair) for pair in ((tokens, found), (all_tokens, expected)))
    )


def test_the_repetition_penalty_lowers_logits_of_either_sign():
    assert penalize_repeats(torch.tensor([[2.0, -2.0, 2.0]]), torch.tensor([[0, 1, 0]]), 2).tolist() == [[1, -4, 2]]


@pytest.mark.parametrize("top_k", [0, 3])
def test_min_p_leaves_out_what_is_far_less_likely_than_the_best(top_k):
    rows, draws = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().expand(80, -1), (torch.arange(80) + 0.5) / 80
    tokens = next_tokens(rows, Sampling(temperature=1, top_p=1, top_k=top_k, min_p=0.5), draws)
    assert tokens.bincount().tolist() == [50, 30]


def test_penalties_and_biases_follow_openais_formula():
    model, prompt, bias = random_model(), [7, 8, 9], {20: 1.5}
    scheduler = Scheduler(model)
    sampling = Sampling(temperature=0, max_new_tokens=30, presence_penalty=-0.5, frequency_penalty=0.3)
    completion = scheduler.add(prompt, sampling, options=TokenOptions(logit_bias=bias))
    while scheduler.busy:
        scheduler.step()
    for step, row in enumerate(logits(model, [prompt + completion.ids])[0, 2:-1]):
        counts = torch.tensor(completion.ids[:step], dtype=torch.long).bincount(minlength=512)
        row[20] += 1.5
        assert completion.ids[step] == (row + 0.5 * (counts > 0) - 0.3 * counts).argmax()
    assert 1 < len(set(completion.ids)) < len(completion.ids)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_raw_prompt_has_the_ids_that_the_renderer_gives(kind):
    model = random_model(kind)
    renderer, messages = Renderer(model.tokenizer), exchange("Hi there", " 你好", "Go on")
    assert raw_prompt(model, renderer.text(messages)) == renderer.encode_chat(messages)


def test_a_character_split_over_tokens_is_released_whole():
    text = TextStream()
    assert [text.feed(bytes([byte])) for byte in "🦉七".encode()] == ["", "", "", "🦉", "", "", "七"]


def test_a_stop_string_split_over_tokens_is_cut_off():
    text = TextStream(["END"])
    assert [text.feed(piece) for piece in (b"an E", b"el E", b"ND more")] == ["an ", "Eel ", ""]
    assert text.stopped


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("shape", [{}, {"model_type": "qwen2"}, {"model_type": "llama", "rope_scaling": Yarn(4, 64)}])
def test_a_decoding_step_gives_the_logits_of_a_whole_pass(shape, rows):
    model = random_model(hidden_size=256, intermediate_size=512, **shape)
    scheduler, prompts = Scheduler(model), [list(range(5, 12 + 9 * row)) for row in range(rows)]
    for prompt in prompts:
        scheduler.add(prompt, GREEDY)
        scheduler.prefill()
    found = scheduler.runner.decode([prompt[-1] for prompt in prompts], [len(prompt) - 1 for prompt in prompts])
    expected = torch.stack([logits(model, [prompt])[0, -1] for prompt in prompts])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_an_edit_to_the_block_changes_what_is_decoded(monkeypatch):
    model, forward = random_model(tie_word_embeddings=False), Block.forward
    before = generate(model, PROMPTS[:1], GREEDY)[0].ids
    monkeypatch.setattr(Block, "forward", lambda block, x, *rest: forward(block, x.tanh(), *rest))
    assert generate(model, PROMPTS[:1], GREEDY)[0].ids == uncached(model, PROMPTS[0], 12) != before


def test_a_prompt_that_is_read_with_others_or_copied_gives_what_it_would_alone():
    model, prompts = random_model(max_position_embeddings=2048), [[7, 8, 9], [3] * 700, [7, 8, 9], [4, 5], [3] * 600]
    together = [completion.ids for completion in generate(model, prompts, GREEDY)]
    assert together == [generate(model, [prompt], GREEDY)[0].ids for prompt in prompts]


def alike_prompts(count=9, shared=50):
    """Prompts with a common beginning, and from 1 to `count` tokens of their own."""
    beginning = random_ids(1, shared)[0].tolist()
    return [beginning + list(range(20 + 9 * row, 21 + 10 * row)) for row in range(count)]


@pytest.mark.parametrize("shape", [{}, MOE, {"model_type": "qwen2"}], ids=["dense", "moe", "qwen2"])
def test_a_shared_beginning_does_not_change_the_replies(shape, monkeypatch):
    monkeypatch.setattr(prefill, "PREFILL_CHUNK", 4)
    monkeypatch.setattr("kindling.model.inference.scheduler.MAX_BATCH_ROWS", 4)
    with_capabilities(monkeypatch, working_set=3000)  # Attention then takes the rows in several slices.
    model, prompts = random_model(tie_word_embeddings=False, **shape), alike_prompts(6)
    prompts += [prompts[2], prompts[2][:-1], prompts[0][:-1]]
    replies = [completion.ids for completion in generate(model, prompts, GREEDY)]
    assert replies == [uncached(model, prompt, len(ids)) for prompt, ids in zip(prompts, replies, strict=True)]
    assert replies[0] != uncached(model, prompts[0][50:], len(replies[0]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_a_shared_beginning_is_computed_and_stored_once(dtype, tolerance):
    model, prompts = random_model(runtime=Runtime(torch.device("cpu"), dtype)), alike_prompts(shared=200)
    processed = []
    model.backbone.embed_tokens.register_forward_hook(lambda _, inputs, __: processed.append(inputs[0].numel()))

    def run(shared):
        processed.clear()
        scheduler = Scheduler(model, record_log_probs=True)
        completions = [scheduler.add(prompt, Sampling(temperature=0, max_new_tokens=1)) for prompt in prompts]
        if shared:
            scheduler.plan_batch()
        scheduler.step()
        return [each.log_probs[0] for each in completions], sum(processed), scheduler.runner.cache.block.size(4)

    plain_log_probs, plain_tokens, plain_slots = run(shared=False)
    log_probs, tokens, slots = run(shared=True)
    assert log_probs == pytest.approx(plain_log_probs, abs=tolerance)
    assert 200 + 45 <= tokens < 200 + 2 * 45  # The prompts have 45 tokens of their own, which are padded.
    assert plain_tokens >= 9 * 200 + 45
    assert (slots, plain_slots) == (16, 256)


@pytest.mark.parametrize("device", ["rtx4090", "m4"])
def test_a_shared_beginning_survives_the_padding_and_graphs_of_an_accelerator(device):
    model, prompts = random_model(tie_word_embeddings=False), alike_prompts(5)
    sampling = Sampling(temperature=0, max_new_tokens=3)
    with simulate(device):
        replies = [completion.ids for completion in generate(model, prompts, sampling)]
    assert replies == [uncached(model, prompt, 3) for prompt in prompts]


def test_a_reply_can_be_continued_after_a_shared_beginning():
    model = random_model(tie_word_embeddings=False)
    scheduler = Scheduler(model)
    first, _ = (scheduler.add(prompt, GREEDY) for prompt in alike_prompts(2))
    first.keep_cache = True
    scheduler.plan_batch()
    while not first.finish:
        scheduler.step()
    second = scheduler.add([*first.prompt, *first.ids, 7, 8], GREEDY, after=first)
    while scheduler.busy:
        scheduler.step()
    assert second.ids == uncached(model, second.prompt, len(second.ids))


def test_a_batch_has_only_as_many_rows_as_memory_allows(monkeypatch):
    row_bytes = 2 * 2 * 2 * 8 * 32 * 4  # Layers, keys and values, heads, head_dim, 9 + 12 slots rounded up, float32.
    monkeypatch.setattr("kindling.model.runner.free_memory", lambda _: 4 * 5 * row_bytes)
    scheduler = Scheduler(random_model())
    for prompt in alike_prompts():
        scheduler.add(prompt, GREEDY)
    scheduler.plan_batch()
    assert len(scheduler.step()) == 4

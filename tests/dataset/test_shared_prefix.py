import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kindling.dataset.labeled import likelihood_group, step_labels, steps_group
from kindling.dataset.records import Pair, Solution
from kindling.dataset.tokenizing import tokenize_record
from kindling.device.kernels.cross_entropy import IGNORED
from kindling.model.batching.shared_prefix import LabeledCompletion, next_token_group, pack_groups
from kindling.model.forward import completion_log_probs
from kindling.text.renderer import Renderer
from parrot import WITH_CALLS
from support import exchange, logits, random_model, tokenizer

IDS = st.lists(st.integers(0, 511), min_size=1, max_size=90)
MODEL = random_model()


@settings(max_examples=25)
@given(
    st.lists(st.tuples(IDS, st.lists(IDS, min_size=1, max_size=3)), min_size=1, max_size=5), st.sampled_from([1, 64])
)
def test_a_completion_scores_as_it_would_alone(groups, multiple):
    prefix_groups = [
        next_token_group(prompt, [LabeledCompletion(reply, reply) for reply in replies]) for prompt, replies in groups
    ]
    alone = [
        logits(MODEL, [prompt + reply])[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(reply)), reply].sum()
        for prompt, replies in groups
        for reply in replies
    ]
    batch = pack_groups(prefix_groups, multiple)
    torch.testing.assert_close(
        completion_log_probs(MODEL, batch.to(MODEL.runtime)), torch.stack(alone), atol=1e-3, rtol=1e-5
    )
    assert batch.num_tokens == sum(len(prompt) - 1 + sum(map(len, replies)) for prompt, replies in groups)


def labeled(completion):
    return tokenizer().decode(label for label in completion.labels if label != IGNORED)


def test_only_a_pairs_last_replies_are_labeled_and_no_tool_result_is():
    pair = Pair(exchange("Hi", "earlier", "multiply"), WITH_CALLS[0][1:], exchange("", "41")[1:])
    (encoded,) = tokenize_record(pair, Renderer(tokenizer()))
    chosen, rejected = map(labeled, likelihood_group(encoded, 512).completions)
    assert (chosen.endswith("</tool_call>It is 42."), rejected) == (True, "41")
    assert [
        len(completion.input_ids) for completion in likelihood_group(encoded, encoded.prompt_len + 4).completions
    ] == [4, 3]


def test_each_whole_step_has_one_label_at_its_end():
    steps = ["7", "a much longer second step", "cut off here"]
    (encoded,) = tokenize_record(Solution(exchange("Why?"), steps, [True, False, True]), Renderer(tokenizer()))
    ((ids, labels),) = steps_group(encoded, len(encoded.ids) - 1).completions
    ends = [
        (tokenizer().decode(ids[: place + 1]).split("\n")[-2:], label)
        for place, label in enumerate(labels)
        if label != IGNORED
    ]
    assert ends == [([steps[0], ""], 1), ([steps[1], ""], 0)]
    assert step_labels([encoded], len(encoded.ids) - 1).tolist() == [1, 0]

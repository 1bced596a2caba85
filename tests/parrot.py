"""A real model that has learnt a few conversations by heart, so that tests know what it will say."""

from kindling.text.messages import CALCULATOR, tool_call
from support import exchange, kindling, write_rows

SPLIT_CHARACTERS = "a 🐉 is a 龍"  # The tokenizer has seen neither, so each takes several tokens.
MARKUP = "<img src=x onerror=alert(1)> ![a](//x.invalid/a) **b** 2*3*4"
CALL = {"role": "assistant", "content": "", "tool_calls": [tool_call("calculate_math", {"expression": "6*7"})]}
RESULT = {"role": "tool", "content": "42"}
PLAIN = [
    exchange("ping", "pong", "again", "pong twice"),
    exchange("again", "never before"),
    exchange("dragon", SPLIT_CHARACTERS),
    exchange("count", "one two END three"),
    exchange("markup", MARKUP),
    [*exchange("think"), {"role": "assistant", "content": "Done.", "reasoning_content": "Hmm."}],
]
WITH_CALLS = [
    [*exchange("multiply"), CALL, RESULT, {"role": "assistant", "content": "It is 42."}],
    [*exchange("forever"), CALL, RESULT, CALL, RESULT, CALL],
]


def train_parrot(folder, tokenizer):
    rows = [{"messages": messages} for messages in PLAIN]
    rows += [{"messages": messages, "tools": [CALCULATOR]} for messages in PLAIN + WITH_CALLS]
    flags = {"hidden_size": 64, "num_hidden_layers": 2, "max_seq_len": 512, "batch_size": 2, "max_steps": 300}
    flags |= {"data_path": write_rows(folder / "chats.jsonl", rows), "val_fraction": 0, "tokenizer": tokenizer}
    kindling("sft", **flags, from_weight="none", save_dir=folder, save_weight="parrot", device="cpu")
    return folder / "parrot"

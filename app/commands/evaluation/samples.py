"""Show each model's replies to a few prompts, which is what `kindling eval` does without a --task."""

from ..chat import ChatSettings, responder
from .settings import EvalSettings

CHAT_PROMPTS = [
    "Who are you?",
    "What is the capital of France?",
    "What is 318 times 27?",
    "Why is the sky blue?",
    "Tell me a story about a fox.",
]
COMPLETION_PROMPTS = ["Once upon a time", "The capital of France is", "She opened the door and"]


def show_samples(settings: EvalSettings) -> None:
    for name in settings.load_from:
        chat = settings.convert(ChatSettings, load_from=name)
        model = settings.load(name)
        prompts = CHAT_PROMPTS if model.lineage.chats else COMPLETION_PROMPTS
        for prompt in prompts:
            print(f"\n{name} > {prompt}", flush=True)
            responder(model, chat, [])(prompt)

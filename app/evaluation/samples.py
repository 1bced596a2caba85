"""With no task: what each model says to a few prompts."""

from ..terminal import ChatSettings, responder
from .settings import EvalSettings

QUESTIONS = [
    "Who are you?",
    "What is the capital of France?",
    "What is 318 times 27?",
    "Why is the sky blue?",
    "Tell me a story about a fox.",
]
OPENINGS = ["Once upon a time", "The capital of France is", "She opened the door and"]


def show_samples(settings: EvalSettings) -> None:
    for name in settings.load_from:
        chat = settings.part(ChatSettings, load_from=name)
        model = chat.load()
        for prompt in QUESTIONS if model.lineage.chats else OPENINGS:
            print(f"\n{name} > {prompt}", flush=True)
            responder(model, chat, [])(prompt)

"""`kindling serve`: OpenAI's API for one model."""

import os
from dataclasses import dataclass

from ...model.sampling import Sampling
from ...model.settings import redefault, setting
from ..listening import AddressSettings, Guard, run_app
from ..loading import ModelSettings
from .engine import Engine
from .routes import make_app


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Sampling, AddressSettings, ModelSettings):
    max_new_tokens: int = redefault(Sampling, "max_new_tokens", 2048)
    api_key: str | None = setting(None, "required on every route but /health; also read from KINDLING_API_KEY")
    max_batch: int = setting(16, "replies that are generated together", least=1)
    max_queue: int = setting(64, "replies that may wait for a place; more get status 429", least=0)


def serve(settings: ServeSettings) -> None:
    key = settings.api_key or os.environ.get("KINDLING_API_KEY")
    with settings.listen(key, "--api_key") as listener:
        model = settings.load()
        with Engine(model, settings.max_batch, settings.max_queue) as engine:
            app = Guard(make_app(engine, settings.name, settings.part(Sampling)), local_only=not key, api_key=key)
            run_app(app, listener, lambda address: f"Serving {settings.name} on {model.runtime}, at {address}/v1")

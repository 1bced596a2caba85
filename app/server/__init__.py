"""`kindling serve` serves one model through an OpenAI-compatible API."""

import logging
import os
import re
from dataclasses import dataclass
from functools import cache, partial

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ...base.errors import UserError
from ...base.settings import Settings, setting
from ...device.settings import DeviceSettings
from ...model.inference.sampling import Sampling
from ...model.loading import load_saved
from ...text.messages import excerpt
from ..inference_settings import DocumentSettings, PrefixCacheSettings, SourceSettings
from ..listening import AddressSettings, GuardMiddleware, run_app
from .engine import Engine
from .routes import make_app

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Settings):
    TITLE = "Server"

    api_key: str | None = setting(
        None, "the key that every route except /health requires; also read from KINDLING_API_KEY"
    )
    cors_origins: tuple[str, ...] = setting(
        (), "the sites whose pages may call the server, such as http://localhost:3000; * needs a key"
    )
    max_batch: int = setting(16, "the maximum number of replies generated in one batch", least=1)
    max_queue: int = setting(64, "the maximum number of queued replies; further requests get status 429", least=0)
    system: str | None = setting(
        None, 'the system prompt for requests without one; by default the one from training; "" for none'
    )
    address: AddressSettings = AddressSettings()
    model: SourceSettings = SourceSettings()
    prefix_cache: PrefixCacheSettings = PrefixCacheSettings()
    sampling: Sampling = Sampling(max_new_tokens=2048)
    search: DocumentSettings = DocumentSettings()
    hardware: DeviceSettings = DeviceSettings()


def serve(settings: ServeSettings) -> None:
    settings.search.check_flags(also_used=["embedding_model"])
    api_key = settings.api_key or os.environ.get("KINDLING_API_KEY")
    origins = _checked_origins(settings.cors_origins, api_key)
    with settings.address.listen(api_key, "--api_key") as listener:
        model = load_saved(
            settings.model.open_with_system(settings.system).require("text"), settings.hardware.runtime()
        )
        if model.lineage.system:
            log.info(f"A request without a system message gets this one: {excerpt(model.lineage.system)}")
        settings.search.require_chat(model)
        documents = settings.search.open(settings.model.save_dir, settings.hardware, in_background=True)
        embedder = cache(partial(settings.search.embedder, settings.hardware))
        if "embedding_model" in settings.given():
            embedder()  # The default one is loaded only if a client asks for it.
        with Engine(settings.prefix_cache.attach(model), settings.max_batch, settings.max_queue) as engine:
            app = make_app(engine, settings.model.name, settings.sampling, documents, embedder)
            guarded: ASGIApp = GuardMiddleware(app, local_only=not api_key, api_key=api_key, origins=origins)
            if origins:  # This goes outside the guard, because a browser's preflight request carries no key.
                guarded = CORSMiddleware(
                    guarded, origins, allow_methods=["GET", "POST"], allow_headers=["*"], allow_private_network=True
                )
            run_app(guarded, listener, lambda url: f"Serving {settings.model.name} on {model.runtime}, at {url}/v1")


def _checked_origins(given: tuple[str, ...], api_key: str | None) -> list[str]:
    """Return the origins as browsers write them."""
    origins = [origin.lower().removesuffix("/") for origin in given]
    for origin in origins:
        if origin == "*" and not api_key:
            raise UserError("--cors_origins * lets every site that you visit use the model, so it needs --api_key.")
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#*@,\s]+", origin):
            raise UserError(
                f"--cors_origins takes a scheme, a host and no path, as in http://localhost:3000, not {origin!r}."
            )
    return origins

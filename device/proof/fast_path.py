"""A fast path is a second way to compute something, which is used only where it has been proved.

The first time that one is reached with a new type or new sizes, it is tried on random numbers of those sizes. So
no list says which paths a run will use, and none can be used untried.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from ...base.errors import UserError
from ..memory import is_out_of_memory
from ..precision import compute_dtype
from .ledger import Ledger, Proof
from .trial import Arguments, Case, Claim, Result, Trial, describe_error

MODE_VARIABLE = "KINDLING_FAST_PATHS"


class FastPath(Claim[*Arguments, Result]):
    """Calling it runs `fast` where that has passed its trial, and `plain` elsewhere."""

    def __call__(self, *arguments: *Arguments, fallback: Callable[[*Arguments], Result] | None = None) -> Result:
        """Compute the result. The first argument is a tensor. `fallback` is a slower path to prefer to `plain`."""
        if torch.compiler.is_compiling():  # Sizes are symbolic here. An uncompiled step came first, and ran the trials.
            return (self.fast if _has_never_failed(self.name) else fallback or self.plain)(*arguments)
        return self.run(self.case_of(*arguments), *arguments, fallback=fallback)

    def run(self, case: Case, *arguments: *Arguments, fallback: Callable[[*Arguments], Result] | None = None) -> Result:
        """Compute the result in a given case. A kernel that passed its trial and raises all the same is dropped too."""
        if not self.works(case, *arguments):
            return (fallback or self.plain)(*arguments)
        try:
            return self.fast(*arguments)
        except RuntimeError as error:
            if is_out_of_memory(error) or _mode() == "all":
                raise
            proof = Proof(self.name, str(case), "raised", describe_error(error))
        result = (fallback or self.plain)(*arguments)  # If this raises too, the path was not at fault.
        _is_on[self.name, case] = False
        ledger(case.device).report(proof)
        return result

    def case_of(self, *arguments: *Arguments) -> Case:
        first = cast(tuple[Any, ...], arguments)[0]
        dtype, product_dtype = first.dtype, compute_dtype(first)
        sizes = tuple(self.sizes(*arguments).items())
        training = self.always_trains or torch.is_grad_enabled()
        return Case(first.device, dtype, sizes, training, None if product_dtype is dtype else product_dtype)

    def works(self, case: Case, *arguments: Any) -> bool:
        """Return whether the path is on in this case. If it is off for a fault, say so."""
        if torch.compiler.is_compiling():
            return _has_never_failed(self.name)
        is_on = _is_on.get((self.name, case))
        if is_on is None:
            proof = self.prove(case, *arguments)
            ledger(case.device).report(proof)
            is_on = _is_on[self.name, case] = proof.outcome == "passed"
        return is_on

    def prove(self, case: Case, *arguments: Any) -> Proof:
        """Return what the trial of this case shows, without reporting it."""
        if (mode := _mode()) != "proved":
            return Proof(
                self.name, str(case), "passed" if mode == "all" else "unavailable", f"{MODE_VARIABLE} is {mode}"
            )
        with _lock:
            proof = ledger(case.device).proof(self.name, str(case), Trial(self, case, arguments).run)
        if proof.outcome == "raised":
            _require_working(case.device, proof)
        return proof


_lock = threading.RLock()
_is_on: dict[tuple[str, Case], bool] = {}
_ledgers: dict[torch.device, Ledger] = {}
_open_ledger = partial(Ledger, folder=None)


def keep_proofs_in(save_dir: str | Path | None, afresh: bool = False) -> None:
    """From now on, read and write the proofs in this folder's cache. With None, they last only for the process."""
    global _open_ledger
    folder = None if save_dir is None else Path(save_dir).expanduser().absolute() / ".cache"
    with _lock:
        _open_ledger = partial(Ledger, folder=folder, afresh=afresh)
        _ledgers.clear()
        _is_on.clear()


def ledger(device: torch.device) -> Ledger:
    if device not in _ledgers:
        _ledgers[device] = _open_ledger(device)
    return _ledgers[device]


def without_culprit(attempt: Callable[[], Result], error: RuntimeError) -> Result:
    """Repeat work that raised in an unknown place, such as its backward pass, with each fast path off in turn.

    The path without which it succeeds stays off. If there is none, the error is raised again.
    """
    names = [name for (name, _), is_on in reversed(_is_on.items()) if is_on and _mode() == "proved"]
    for name in dict.fromkeys(names):
        suspects = [key for key, is_on in _is_on.items() if is_on and key[0] == name]
        _is_on.update(dict.fromkeys(suspects, False))
        try:
            result = attempt()
        except RuntimeError as failure:
            _is_on.update(dict.fromkeys(suspects, True))
            if is_out_of_memory(failure):
                raise
        else:
            for _, case in suspects:
                ledger(case.device).report(Proof(name, "after its trial", "raised", describe_error(error)))
            return result
    raise error


def _mode() -> str:
    mode = os.environ.get(MODE_VARIABLE) or "proved"
    if mode not in ("proved", "all", "none"):
        raise UserError(f"{MODE_VARIABLE} is {mode!r}. Set it to proved, all or none.")
    return mode


def _require_working(device: torch.device, proof: Proof) -> None:
    """After an illegal memory access, CUDA refuses all further work until the process ends."""
    try:
        torch.ones((), device=device).item()
    except RuntimeError:
        raise UserError(
            f"The trial of {proof.path} ({proof.case}) left {device} unusable: {proof.reason}. "
            "Run the command again, and it will go on without that."
        ) from None


def _has_never_failed(name: str) -> bool:
    """Return whether the path has been reached, and is on in every case in which it was."""
    results = [is_on for (path, _), is_on in _is_on.items() if path == name]
    return bool(results) and all(results)


_has_never_failed._dynamo_marked_constant = True  # type: ignore[attr-defined]

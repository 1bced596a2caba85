"""What each fast path's trials have shown. The results are kept in a file, so that a later run need not repeat them."""

import hashlib
import json
import logging
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch

from ...base.extras import installed_version
from ..capabilities import capabilities
from ..installation import device_name, driver_name

log = logging.getLogger(__name__)

# An unavailable path is one that the device never had, which is nobody's fault and is not reported.
Outcome = Literal["passed", "unavailable", "slow", "raised", "wrong", "crashed"]


class Proof(NamedTuple):
    """The result of trying one fast path at one type and set of sizes."""

    path: str
    case: str
    outcome: Outcome
    reason: str = ""  # Why the path is off, such as "it raised RuntimeError: no kernel image".

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("raised", "wrong", "crashed")


class Ledger:
    """One device's proofs. Each is appended to the file as a line, so processes can share it without a lock."""

    def __init__(self, device: torch.device, folder: Path | None, afresh: bool = False) -> None:
        """With `afresh`, only the stored crashes count, since trying those paths again would end the process."""
        self.device = device
        self.proofs: dict[tuple[str, str], Proof] = {}
        self._reported: set[str] = set()
        self.file = folder and folder / f"fast-paths-{_fingerprint(device)}.jsonl"
        if self.file and self.file.is_file():
            self.proofs = {
                key: proof for key, proof in _read(self.file).items() if proof.outcome == "crashed" or not afresh
            }

    def proof(self, path: str, case: str, trial: Callable[[], Proof]) -> Proof:
        """Return the stored proof, or else run the trial and store its result."""
        if (path, case) in self.proofs:
            return self.proofs[path, case]
        # A GPU's kernel can abort the process. This line is then the last word, and the next run does without it.
        if self.file and capabilities(self.device).accelerator:
            remedy = f"to try it again, delete .cache/{self.file.name} in --save_dir"
            self._append(Proof(path, case, "crashed", f"an earlier run ended during its trial ({remedy})"))
        try:
            proof = trial()
        except BaseException:
            self._append(Proof(path, case, "passed"), is_void=True)
            raise
        self._append(proof)
        self.proofs[path, case] = proof
        return proof

    def report(self, proof: Proof) -> None:
        """Say in one line, once for each path, that it is off and why."""
        if proof.outcome in ("passed", "unavailable") or proof.path in self._reported:
            return
        self._reported.add(proof.path)
        log.warning(
            f"Going on without {proof.path} ({proof.case}): {proof.reason}. To report it, paste this line: "
            f"kindling {installed_version('kindling-lm')}, torch {torch.__version__}, {platform.platform()}, "
            f"{device_name(self.device)}, {driver_name(self.device)}"
        )

    def _append(self, proof: Proof, is_void: bool = False) -> None:
        if self.file is None:
            return
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("a", encoding="utf-8") as file:  # A line break comes first, to end any half line.
                file.write("\n" + json.dumps(proof._asdict() | {"void": is_void, "process": _process(os.getpid())}))
        except OSError as error:
            log.info(f"{self.file.parent} cannot be written ({error.strerror}), so fast paths are tried in every run.")
            self.file = None


def _fingerprint(device: torch.device) -> str:
    """Return a hash of all that a proof depends on, besides its case."""
    software = (_source_hash(), torch.__version__, driver_name(device), installed_version("bitsandbytes"))
    return hashlib.sha256(repr((device_name(device), capabilities(device), software)).encode()).hexdigest()[:16]


@cache
def _source_hash() -> str:
    """Return a hash of the fast paths and of the equations that they stand for, so that an edit voids the proofs."""
    root = Path(__file__).parents[2]
    layers = (root / layer for layer in ("device", "model", "trainer"))
    files = sorted(file for layer in layers for file in layer.rglob("*") if file.suffix in (".py", ".cpp"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _process(pid: int) -> list[float] | None:
    """Return what identifies a running process. In a container, every run may get the same number."""
    try:
        return [pid, psutil.Process(pid).create_time()]
    except psutil.Error:
        return None


def _read(file: Path) -> dict[tuple[str, str], Proof]:
    """Return the last word on each case. A trial that was interrupted, is under way or left half a line has none."""
    proofs = {}
    for line in file.read_bytes().splitlines():
        with suppress(ValueError, TypeError, LookupError):
            entry = json.loads(line)
            proof = Proof(*(entry[name] for name in Proof._fields))
            proofs[proof.path, proof.case] = proof
            if entry["void"] or (proof.outcome == "crashed" and _process(entry["process"][0]) == entry["process"]):
                del proofs[proof.path, proof.case]
    return proofs

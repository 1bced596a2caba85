"""What `kindling doctor` found, and how it is printed."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import groupby

from ....base.wording import plural
from ....device.capabilities import Capabilities
from ....device.proof.ledger import Proof
from .capacity import SPEED_PRESET
from .checks import Faults

WHEN_MEMORY_RUNS_OUT = {
    "killed": "the system ends the process",
    "raises": "torch raises an error",
    "swaps": "the system swaps, so training sets a cap",
    "spills": "the driver spills into main memory, so training sets a cap",
}


@dataclass
class Diagnosis:
    """The field names are the keys of the --json output."""

    machine: dict[str, str]
    capabilities: dict[str, str]
    unusable_gpus: list[str]
    checks: dict[str, Faults] = field(default_factory=dict)  # By group.
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each group that was not checked.
    fast_paths: list[Proof] = field(default_factory=list)
    tokens_per_second: dict[str, int] = field(default_factory=dict)
    fits: dict[str, str] = field(default_factory=dict)

    @property
    def faults(self) -> list[str]:
        """Name each check that failed, and then the first faulty case of each fast path."""
        found = [(name, group, fault) for group, faults in self.checks.items() for name, fault in faults.items()]
        for path, proofs in self._proofs_by_path().items():
            found += [(path, proof.case, proof.reason) for proof in proofs if proof.is_fault][:1]
        return [f"{name} ({case}): {fault}" for name, case, fault in found if fault]

    def _proofs_by_path(self) -> dict[str, list[Proof]]:
        in_order = sorted(self.fast_paths, key=lambda proof: proof.path.lower())
        return {path: list(proofs) for path, proofs in groupby(in_order, key=lambda proof: proof.path)}

    def to_json(self) -> str:
        proofs = [proof._asdict() for proof in self.fast_paths]
        return json.dumps(asdict(self) | {"fast_paths": proofs, "faults": self.faults}, indent=2)

    def __str__(self) -> str:
        checks = {group: _summarize(faults) for group, faults in self.checks.items()}
        skipped = {group: f"not checked: {reason}" for group, reason in self.skipped.items()}
        paths = {path: _tally(proofs) for path, proofs in self._proofs_by_path().items()}
        speeds = {name: f"{rate:,} tokens/s" for name, rate in self.tokens_per_second.items()}
        sections = {
            "Machine": self.machine,
            "Capabilities": self.capabilities,
            "Fast paths (--json gives each case)": paths,
            "Checks (--json names each one)": checks | skipped,
            f"Training speed, --preset {SPEED_PRESET}": speeds,
            "The largest that fits, by estimate": self.fits,
        }
        blocks = [_section(title, rows) for title, rows in sections.items() if rows]
        return "\n\n".join([*blocks, *self.unusable_gpus, self._bug_report()])

    def _bug_report(self) -> str:
        """Return a few lines to paste into an issue. They name no file and no user."""
        machine = self.machine
        lines = [
            f"kindling {machine['kindling']}, torch {machine['torch']}, {machine['system']}",
            f"{machine['device']}; {machine['driver']}; {machine['memory']}",
            "; ".join(f"{name}: {value}" for name, value in self.capabilities.items()),
            *(f"Not used: {message.splitlines()[0]}" for message in self.unusable_gpus),
            *(f"Not checked: {group}, because {reason}" for group, reason in self.skipped.items()),
            *([f"FAILED: {fault}" for fault in self.faults] or ["All checks passed."]),
        ]
        return "\n  ".join(["For a bug report", *lines])


def describe_capabilities(capabilities: Capabilities) -> dict[str, str]:
    def listed(names: Mapping[str, bool]) -> str:
        return ", ".join(name for name, is_present in names.items() if is_present) or "none"

    kernels = {
        "varlen attention": capabilities.varlen_attention,
        "norm": capabilities.fused_norm,
        "norm backward": capabilities.fused_norm_backward,
        "AdamW": capabilities.fused_adamw,
        "grouped experts": capabilities.grouped_matmul,
        "CUDA graphs": capabilities.graphs,
    }
    types = {
        "float32": True,
        "bfloat16": bool(capabilities.native_bfloat16),
        "float16": capabilities.native_float16,
        "float64": capabilities.float64,
    }
    return {
        "native types": listed(types),
        "kernels offered": listed(kernels),
        "if memory runs out": WHEN_MEMORY_RUNS_OUT[capabilities.out_of_memory],
    }


def _tally(proofs: list[Proof]) -> str:
    """Say in how many of its cases a path is on, and why it is off in the first of the others."""
    off = sorted((proof for proof in proofs if proof.outcome != "passed"), key=lambda proof: not proof.is_fault)
    if not off:
        return f"on, in {plural(len(proofs), 'case')}"
    return f"off in {len(off)} of {plural(len(proofs), 'case')}: {off[0].reason} ({off[0].case})"


def _summarize(faults: Faults) -> str:
    failed = [name for name, fault in faults.items() if fault]
    passed = f"{len(faults) - len(failed)} of {len(faults)} passed"
    return f"{passed}; {', '.join(failed)} FAILED" if failed else passed


def _section(title: str, rows: Mapping[str, str]) -> str:
    width = max(22, *(len(name) + 2 for name in rows))
    return "\n".join([title, *(f"  {name:<{width}}{value}" for name, value in rows.items())])

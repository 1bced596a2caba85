"""Distillation: learn from a teacher's whole distribution over the next token, and not only from the label.

Teacher and student need the same vocabulary, and nothing else in common.
"""

from dataclasses import replace
from typing import Any

from ....dataset.starter import starter_chats
from ...algorithm import Stage
from .off_policy import Distillation, DistillationData
from .on_policy import OnPolicyData, OnPolicyDistillation
from .settings import DistillSettings

_OFF_POLICY: Stage[DistillSettings, Any] = Stage(
    name="distill",
    settings=DistillSettings,
    read_data=DistillationData,
    algorithm=Distillation,
    record_type=None,
    starter_data=starter_chats,
)
_ON_POLICY = replace(
    _OFF_POLICY, read_data=OnPolicyData, algorithm=OnPolicyDistillation, record_type="grpo", min_batch_size=8
)
DISTILL = replace(_OFF_POLICY, variants={"on_policy": _ON_POLICY})

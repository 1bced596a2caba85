"""On-policy distillation (Agarwal et al. 2024) has the student write the replies, so the data needs only prompts.

The student is corrected in the very states that its own mistakes lead to.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ....base.errors import UserError
from ....device.distributed.world import World
from ....device.kernels.cross_entropy import in_chunks
from ....eval.episodes.episode import Episode
from ....eval.statistics import ratio
from ....formats.adapter import fingerprint
from ....formats.lineage import Lineage
from ....model.batching.shared_prefix import collate_groups
from ....model.forward import labeled_states
from ....model.language_model import LanguageModel
from ....model.loading import load_saved
from ....model.lora import swapped_adapter
from ....text.messages import with_default_system
from ...algorithm import Evaluation, Loss, MicroBatch, Step, StepData
from ...data import DataSource
from ...rl.data import RlData
from ...rl.on_policy import MeanMetrics, OnPolicy
from ...rl.rollout import to_prefix_group
from .settings import DistillSettings, RolloutsOnly
from .teacher import divergence, open_checked_teacher


class OnPolicyData(RlData):
    def __init__(self, settings: DistillSettings, source: DataSource) -> None:
        self.teacher = open_checked_teacher(settings, source)
        teacher_fingerprint = fingerprint(self.teacher.weights)
        super().__init__(RolloutsOnly.of(settings), source, needs_reference=False, teacher=teacher_fingerprint)
        start = self.reference and fingerprint(self.reference.saved.weights)  # These are the weights under any adapter.
        is_rounded = settings.lora.base_dtype in ("int4", "nf4")
        self.teacher_is_base = bool(settings.lora.lora_rank) and start == teacher_fingerprint and not is_rounded
        other_parameters = 0 if self.teacher_is_base else self.teacher.config.parameters()
        (told,) = self.tokenizer.encode_batch([settings.teacher_system or ""])
        length = self.needs.rollout_length + len(told)
        if told and length > (context := self.teacher.config.max_position_embeddings):
            raise UserError(
                f"With --teacher_system the teacher reads up to {length:,} tokens, and its context is {context:,}. "
                "Shorten that, or --max_gen_len."
            )
        self.needs = replace(self.needs, reference=False, other_parameters=other_parameters, rollout_length=length)

    def trained_lineage(self, lineage: Lineage) -> Lineage:
        return replace(super().trained_lineage(lineage), starter=lineage.starter and self.teacher.lineage.starter)


@dataclass(frozen=True)
class TaughtBatch(MicroBatch):
    teacher_hidden: Tensor  # [labels, the teacher's width]


class OnPolicyDistillation(OnPolicy[Episode, TaughtBatch]):
    def __init__(self, settings: DistillSettings, data: OnPolicyData, model: LanguageModel, world: World) -> None:
        super().__init__(RolloutsOnly.of(settings), data, model, world)
        self.settings = settings
        self.teacher = model if data.teacher_is_base else load_saved(data.teacher, model.runtime)

    def prepare_step(self, step: Step) -> StepData[Episode]:
        metrics = MeanMetrics()
        episodes = [episode for (episode,) in self.sample_step(step, metrics)]
        return StepData([episodes], metrics.compute(self.world))

    def collate(self, examples: Sequence[Episode]) -> TaughtBatch:
        runtime = self.model.runtime
        tokens = collate_groups([to_prefix_group([each]) for each in examples], runtime)
        seen = tokens
        if self.settings.teacher_system is not None:
            seen = collate_groups([to_prefix_group([self._as_teacher_sees(each)]) for each in examples], runtime)
        lora = self.model.lora if self.teacher is self.model else None
        self.teacher.backbone.eval()
        with torch.no_grad(), runtime.autocast(), swapped_adapter(lora[0], None) if lora else nullcontext():
            teacher_hidden = labeled_states(self.teacher, seen).hidden
        return TaughtBatch(tokens, tokens.num_labels, teacher_hidden[: tokens.num_labels])

    def loss(self, batch: TaughtBatch) -> Loss:
        return Loss(self._divergences(batch).sum())

    def evaluate(self, batch_size: int) -> Evaluation:
        """Measure the divergence from the teacher per token, in a sampled reply to each held-out prompt."""
        episodes, means = self.sample_held_out(temperature=1), []
        if not self.data.prompts.held_out:
            return Evaluation({}, lambda: str(episodes[0]))
        for start in range(0, len(episodes), batch_size):
            some = episodes[start : start + batch_size]
            with torch.no_grad(), self.model.runtime.autocast():
                parts = self._divergences(self.collate(some)).split([len(each.log_probs) for each in some])
            means += [part.mean().item() for part in parts]
        score = ratio("val_loss", means, [1] * len(means)).beside(self.data.prompts.groups)
        return Evaluation({"val_loss": score.score}, lambda: str(episodes[0]), score)

    def _divergences(self, batch: TaughtBatch) -> Tensor:
        def of_chunk(hidden: Tensor, teacher_hidden: Tensor) -> Tensor:
            return divergence(self.model.backbone.logits(hidden), self.teacher, teacher_hidden, self.settings)

        hidden = labeled_states(self.model, batch.tokens).hidden
        teacher_hidden = F.pad(batch.teacher_hidden, (0, 0, 0, len(hidden) - batch.count))
        chunk = self.model.runtime.logits_chunk(len(self.model.tokenizer))
        return in_chunks(of_chunk, chunk, hidden, teacher_hidden)[: batch.count]

    def _as_teacher_sees(self, episode: Episode) -> Episode:
        """Its own system prompt takes the place of the student's. The sampled tokens stay as they are."""
        turns = [turn for turn in episode.problem.prompt if turn["role"] != "system"]
        prompt = with_default_system(turns, self.settings.teacher_system)
        return replace(
            episode, prompt_ids=self.data.renderer.prompt(prompt, self.data.task.toolbox(episode.problem).schemas)
        )

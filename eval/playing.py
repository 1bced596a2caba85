"""`--task reward`: play an episode for each prompt, or each problem of an environment's, as training does."""

import logging
from statistics import fmean

from ..base.errors import UserError
from ..chat.conversation import Assistant
from ..dataset.prompts import MAX_HELD_OUT, blank_prompts, read_problems
from ..dataset.reader import Reader
from ..dataset.records import Problem
from ..model.inference.scheduler import Scheduler
from ..text.renderer import Renderer
from .episodes.episode import RolloutRequest, sample_episodes
from .episodes.rewards import score_episodes
from .episodes.task import RewardedTask, episode_seed
from .evaluation import Evaluation
from .statistics import RewardedReply, Score, ratio

log = logging.getLogger(__name__)


def measure_rewards(evaluation: Evaluation) -> Score:
    assert evaluation.saved
    settings, sampling, data = evaluation.settings, evaluation.sampling, evaluation.data("grpo")
    renderer = Renderer(evaluation.saved.tokenizer)
    calculator = "calculate_math" in evaluation.saved.lineage.tools if settings.tools is None else settings.tools
    default_rewards = [] if settings.episodes.reward_model_path else ["answer"]
    task = RewardedTask(settings.episodes, evaluation.save_dir, default_rewards, calculator)

    def check(problem: Problem) -> int:
        task.check(problem, renderer)
        return 0  # No length is needed.

    if task.prompt_is_optional and not evaluation.has_data:
        prompts = blank_prompts(data.system, range(-(settings.limit or MAX_HELD_OUT), 0), check)
    else:
        reader = Reader(data.files(), data, "sft" if task.to_problem else "grpo")
        prompts = read_problems(reader, check, task.to_problem, task.prompt_is_optional)[: settings.limit]
    task.prepare([prompt.problem for prompt in prompts], sampling.max_new_tokens)

    model, requests = evaluation.load_chat_model(), []
    for index, (problem, *_) in enumerate(prompts):
        assistant = Assistant(model, sampling, task.toolbox(problem), max_turns=settings.episodes.max_turns)
        seed = episode_seed("test", sampling.seed, index)
        requests.append(RolloutRequest(problem, assistant, index, task.environment, seed))
    episodes = [episode for (episode,) in sample_episodes(Scheduler(model), requests, group_size=1)]
    scores = score_episodes(task.rewards, episodes, model.runtime)
    totals = {index: total for index, total in enumerate(scores.total) if total is not None}
    if not totals:
        raise UserError("No reward applies to any reply: each returned None. Check --reward.")
    if len(totals) < len(episodes):
        log.warning(f"No reward applies to {len(episodes) - len(totals):,} of the replies, which are left out.")

    parts = scores.by_reward if len(task.rewards) > 1 else {}
    score = ratio(
        "reward",
        list(totals.values()),
        [1] * len(totals),
        **{f"reward/{name}": fmean(values) for name, values in parts.items() if values},
        solved=fmean(total >= 1 for total in totals.values()),
        cut_off=fmean(not episode.finished for episode in episodes),
        turns=fmean(len(episode.replies) for episode in episodes),
        reply_words=fmean(len(episode.reply.split()) for episode in episodes),
    )
    for index, total in totals.items():
        score.replies.append(RewardedReply(episodes[index].problem.question, episodes[index].transcript, total))
    return score.beside([prompts[index].fingerprint.text_hash for index in totals])

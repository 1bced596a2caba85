"""How to pretrain for many epochs on little text. benchmarks/learning.md has the sweeps behind these rules."""

import math
from typing import NamedTuple

REGULARIZED_EPOCHS = 1.5  # From here on, a new model would start to memorize.
FRESH_EPOCHS = 4  # Up to here, repeated text teaches nearly as much as new text (Muennighoff et al. 2023).
MAX_USEFUL_EPOCHS = 32  # Past this, even a regularized model gains next to nothing.
MIN_TIMESCALE_STEPS = 20  # With a shorter memory, the weights cannot grow enough to learn anything.


class Regularization(NamedTuple):
    """The fields are named after the flags that override them."""

    weight_decay: float
    decay_embeddings: bool
    average_weights: bool


NO_REGULARIZATION = Regularization(weight_decay=0.1, decay_embeddings=False, average_weights=False)


def max_useful_epochs(from_scratch: bool) -> int:
    """Return where a run that only time limits should end. A trained model is not regularized, so it ends sooner."""
    return MAX_USEFUL_EPOCHS if from_scratch else FRESH_EPOCHS


def regularization(epochs: float, steps_per_epoch: float, learning_rate: float) -> Regularization:
    """Return what keeps a new model from memorizing text that it sees this many times."""
    if epochs < REGULARIZED_EPOCHS:
        return NO_REGULARIZATION
    # Decay makes a weight forget an update in 1 / (learning rate x decay) steps. The best value of that is about one
    # epoch in a long run, whatever the size of the data, and more in a short one.
    timescale_in_epochs = max(1.0, math.sqrt(20 / epochs))
    timescale_in_steps = max(MIN_TIMESCALE_STEPS, timescale_in_epochs * steps_per_epoch)
    weight_decay = max(NO_REGULARIZATION.weight_decay, 1 / (learning_rate * timescale_in_steps))
    return Regularization(float(f"{weight_decay:.2g}"), decay_embeddings=True, average_weights=True)

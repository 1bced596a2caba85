"""Hold a model's matrices in few bits, for generation and as LoRA's frozen base."""

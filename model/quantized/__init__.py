"""Hold a model's matrices in few bits: int8 for generation, and half precision or nf4 for LoRA's frozen base."""

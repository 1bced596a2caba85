"""A model for other programs: a transformers folder, or a GGUF file for llama.cpp and Ollama."""

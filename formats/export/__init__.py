"""Export a model as a transformers folder, or as a GGUF file for llama.cpp and Ollama."""

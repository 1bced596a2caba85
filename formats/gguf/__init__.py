"""Read and write llama.cpp's GGUF files. Both directions use the same table for each model family."""

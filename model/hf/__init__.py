"""The second kind of backbone: any causal language model that transformers has. Importing it takes seconds."""

"""Recipes: a chain of commands in one TOML file. Those that come with Kindling lie here."""

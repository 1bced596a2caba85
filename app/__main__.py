"""`python -m kindling.app` is the `kindling` command."""

from .cli import main

if __name__ == "__main__":
    main()

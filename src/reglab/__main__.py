"""The entry point of `python -m reglab`."""

from reglab.cli.main import main

if __name__ == "__main__":
    main()

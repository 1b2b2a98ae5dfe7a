"""`python -m torchfit`."""

from torchfit._convert.command import main

if __name__ == "__main__":
    main()

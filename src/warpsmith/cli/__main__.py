"""`python -m warpsmith.cli`."""

from warpsmith.cli import main

if __name__ == "__main__":
    main()

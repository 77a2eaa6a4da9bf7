"""`python -m tfh5rl`."""

from tfh5rl.cli import main

if __name__ == "__main__":
    main(prog_name="tfh5rl")

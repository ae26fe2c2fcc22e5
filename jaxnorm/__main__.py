"""Check each norm's gradients and speed on this device, or with `bench` time one norm on your own shape."""

import argparse

from jaxnorm._commands import bench
from jaxnorm._commands.self_check import self_check


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxnorm", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    bench.add_arguments(own := commands.add_parser("bench", help=bench.__doc__, description=bench.__doc__))
    arguments = parser.parse_args()
    if arguments.command is None:
        return self_check()
    try:
        bench.run(arguments)
    except ValueError as error:
        own.error(str(error))


if __name__ == "__main__":
    main()

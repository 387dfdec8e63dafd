"""The command line. Each command is a module with ``add_arguments(parser)`` and ``run(options) -> bool``."""

import argparse
import json
import sys
from collections.abc import Sequence

from surgery.cli import demo, passes, plan, verify
from surgery.demo import InputError
from surgery.launch.pool import RankError

_COMMANDS = {
    "passes": passes,
    "verify": verify,
    "plan": plan,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 if the run failed or its result was wrong, and 2 for bad input."""
    parser = argparse.ArgumentParser(prog="surgery", epilog=main.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(argv)
    try:
        return 0 if _COMMANDS[options.command].run(options) else 1
    except (InputError, RankError) as error:
        print(f"surgery {options.command}: {error}", file=sys.stderr)
        if getattr(options, "json", False):
            print(json.dumps({"ok": False, "error": str(error)}, indent=2))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130

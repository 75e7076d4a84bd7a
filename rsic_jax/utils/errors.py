"""The exception that the command line prints without a traceback."""

from collections.abc import Sequence


class UserError(Exception):
    """An error in the user's input or environment. The message has the file, the cause and the fix.

    Messages put parameter names in backticks, as in `bands=3,2,1`. The command line replaces those
    with its flags.
    """


def format_list(items: Sequence[str], max_items: int = 10) -> str:
    """Returns the first `max_items` items on indented lines, and a count of the rest."""
    lines = list(items[:max_items])
    if len(items) > max_items:
        lines.append(f"and {len(items) - max_items:,} more")
    return "".join(f"\n  {line}" for line in lines)

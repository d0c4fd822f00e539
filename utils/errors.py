"""Mistakes that the user can mend, and how a script reports them."""

import difflib
import errno
import sys
from collections.abc import Callable, Iterable

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """A wrong path, flag, config or file. The message names the thing and the way out."""


def run_script(main: Callable[[], int | None]) -> None:
    """Exit with `main`'s status; a user's mistake gets its message, status 2 and no traceback."""
    try:
        sys.exit(main())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        if error.filename is None and error.errno not in _DISK_FULL:
            raise
        print(f"error: {error.filename or 'cannot write'}: {error.strerror}", file=sys.stderr)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(2)


def some(names: Iterable[object], limit: int = 10) -> str:
    """List the first `limit` names for a message, and count the others."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests what a mistyped word meant."""
    known = sorted(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {some(known, 20)}."

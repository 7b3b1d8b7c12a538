"""The errors that a user is expected to act on."""


class ForesegError(Exception):
    """Bad input or a run that cannot go on. The message names the cause and what to do.

    The command line prints it without a traceback and exits with status 2.
    """


class GateError(Exception):
    """A model was written, and falls short of a limit that the user set. The exit status is 1."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to stand in one of ours."""
    first, *more = (str(error).strip() or repr(error)).splitlines()
    line = more[0] if first.endswith(":") and more else first  # a heading says nothing
    return line.strip()[:300].rstrip(".") + "."

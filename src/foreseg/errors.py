"""The one kind of error that a user is expected to act on."""


class ForesegError(Exception):
    """Bad input or a run that cannot go on. The message names the cause and what to do.

    The command line prints it without a traceback and exits with status 2.
    """

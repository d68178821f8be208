"""The errors that the command line reports without a traceback."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause; the command exits 2."""


class Damaged(InputError):
    """A file that we wrote no longer reads as it should. The message gives the remedy."""


class NewerFormat(InputError):
    """A later release wrote this record. It must not be taken for a damaged one."""


class Interrupted(BaseException):
    """A signal stopped the work at a point that it resumes from. Like KeyboardInterrupt, it is no Exception."""


class Superseded(RuntimeError):
    """A newer worker has claimed this run."""


class Diverged(Exception):
    """Training blew up. A sweep records that as the run's result, and goes on."""

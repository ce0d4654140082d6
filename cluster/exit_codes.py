"""Exit codes of the command line, and the exceptions that map to them."""

USER_ERROR = 2  # `UserError`
DIVERGED = 3
LOST_RANK = 4
STOPPED = 75  # EX_TEMPFAIL: rerunning the same command resumes


class Stopped(Exception):
    """A signal stopped the job, and its progress is saved."""


class Diverged(FloatingPointError):
    """A loss or a weight is NaN or infinite."""


class LostRank(Exception):
    """Another rank of the job has exited or stopped responding."""

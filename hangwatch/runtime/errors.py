"""Errors that end a hangwatch command, and the exit statuses that are hangwatch's own."""

EXIT_HUNG = 124
EXIT_OWN_ERROR = 125
EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127


class HangwatchError(Exception):
    """An error to show to the user. Its message is one line with the cause and the remedy."""

    def __init__(self, message: str, status: int = EXIT_OWN_ERROR) -> None:
        super().__init__(message)
        self.status = status

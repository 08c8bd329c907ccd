"""How a check ends, if it does not pass. The texts hold no name of the user's."""

RUN_AGAIN = "If the data was changing, run the test again."


class FailedError(Exception):
    def __init__(self, problem: str, cure: str) -> None:
        super().__init__(problem)
        self.cure = cure


class UncheckedError(Exception):
    """Its message says why nothing is known."""


def require(holds: object, problem: str, cure: str) -> None:
    if not holds:
        raise FailedError(problem, cure)

"""Which generation a read wants, and on what conditions. No I/O."""

from typing import NamedTuple

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.server.gcs.refusals import NotModifiedError
from cacheproxy._daemon.server.gcs.requests import CONDITIONS, CUSTOMER_KEY, GcsRequest
from cacheproxy._daemon.server.s3.requests import whole_number
from cacheproxy._protocol.errors import PreconditionFailedError


class OtherGenerationError(PreconditionFailedError):
    """The request names a generation that is not the live one, which only the origin can have."""


class Wanted(NamedTuple):
    # The generation and the conditions, by their parameters' names.
    numbers: dict[str, str]
    key_headers: dict[str, str]

    @classmethod
    def of(cls, request: GcsRequest) -> "Wanted":
        given = request.parameters("generation", *CONDITIONS)
        numbers = {name: str(whole_number(text, name)) for name, text in given.items()}
        return cls(numbers, request.headers(CUSTOMER_KEY))

    @property
    def selection(self) -> dict[str, str]:
        """The query that names the generation, if one is named."""
        generation = self.numbers.get("generation", "0")
        return {} if generation == "0" else {"generation": generation}

    def check(self, info: ObjectInfo) -> None:
        """Raise unless the request may have this version."""
        numbers = self.numbers
        if not numbers:
            return
        if self.selection.get("generation", info.version) != info.version:
            raise OtherGenerationError(
                f"the origin has generation {info.version} in place of {numbers['generation']}"
            )
        actual = {
            "Generation": info.version,
            "Metageneration": dict(info.headers).get("x-goog-metageneration", "1"),
        }
        for name, number in actual.items():
            if (asked := numbers.get(f"if{name}Match", number)) != number:
                raise PreconditionFailedError(
                    f"the object's {name.lower()} is {number}, not {asked}: look it up again"
                )
        if any(numbers.get(f"if{name}NotMatch") == number for name, number in actual.items()):
            raise NotModifiedError

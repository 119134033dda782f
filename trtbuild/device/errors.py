"""Failures, each with the kind that says how the other side takes it."""

INPUT, ENGINE, REFUSAL, SPACE = "input", "engine", "refusal", "space"


class Failure(Exception):
    def __init__(self, message: str, kind: str = ENGINE) -> None:
        super().__init__(message)
        self.kind = kind

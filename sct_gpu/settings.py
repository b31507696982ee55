"""How a call runs, as opposed to what it computes."""

import numbers
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_positive(name: str, value: Any, *, infinite: bool = False) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not value > 0 or (value == float("inf") and not infinite):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    n_jobs: int | None = None
    chunk_size: int | None = None
    progress: bool | None = None
    round_counts: bool = False
    fractions: Literal["refuse", "allow"] = "refuse"
    check_values: bool = True  # off for a matrix that is only compared
    scratch: Path | None = None  # for unpacked input; by default the system's temporary folder

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, ("auto", "cuda", "cpu"))
        if self.n_jobs is not None and (not isinstance(self.n_jobs, numbers.Integral) or self.n_jobs == 0):
            raise ValueError(f"n_jobs must be a number of threads, or -1 for all, not {self.n_jobs!r}.")
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)

    @property
    def takes_fractions(self) -> bool:
        return self.round_counts or self.fractions == "allow"

    def unchecked(self) -> Self:
        return replace(self, round_counts=False, check_values=False)

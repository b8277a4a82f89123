"""The native module, built from python/src. It is private: `Array` trusts the addresses that it is given."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from ._arrays import Route
from ._inputs import Path, Reading

_Three: TypeAlias = tuple[object, object, object]
_Limits: TypeAlias = tuple[int, float, int | None]
_Windows: TypeAlias = list[tuple[list[float], list[float]]]

VERSION: str

@final
class Array:
    def __new__(
        cls,
        name: str,
        owner: object,
        address: int,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int],
        ordinal: int | None,
    ) -> Array: ...
    @staticmethod
    def from_numpy(name: str, array: NDArray[Any], from_list: bool) -> Array: ...
    @staticmethod
    def from_dlpack(name: str, capsule: object) -> Array: ...
    @property
    def shape(self) -> list[int]: ...
    def read(self) -> tuple[bytes, str]: ...

@final
class Input:
    @staticmethod
    def file(path: Path) -> Input: ...
    @staticmethod
    def json(name: str, lines: bytes) -> Input: ...
    @staticmethod
    def arrays(name: str, arrays: list[Array], other_fields: bytes | None) -> Input: ...
    @staticmethod
    def arrow(name: str, capsule: object) -> Input: ...

def score(
    student: Array, teacher: Array, optional: tuple[Array | None, ...], gaps: bool, route: Route
) -> list[Any]: ...
def token_logprobs(
    models: Sequence[tuple[Array, float, str | None]], ids: Array, mask: Array | None, route: Route
) -> list[Any]: ...
def select_frontier(
    disagreement: NDArray[np.float64],
    ids: _Three,
    visits: tuple[object, object, object, object],
    limits: tuple[int, int, int],
    min_score: float | None,
) -> list[tuple[Any, ...]]: ...
def accept_bridges(
    windows: _Windows, bridge_length: object, flags: _Three, limits: _Limits
) -> list[tuple[str, float | None]]: ...
def accept_trials(
    agreement: NDArray[np.float64], ids: _Three, starts: _Three, played: _Windows, flags: _Three, limits: _Limits
) -> list[tuple[str, float | None]]: ...
def training_pool(students: int, bridge_lengths: list[int], accepted: object) -> list[tuple[int | None, int]]: ...
def state_key(observation: str, actions: list[str]) -> str: ...
def diagnostic(seed: int, device: str) -> str: ...
def read_rollouts(inputs: list[Input], reading: Reading) -> dict[str, Any]: ...
def read_trials(inputs: list[Input], reading: Reading) -> list[dict[str, Any]]: ...
def check(
    rollouts: list[Input], trials: list[Input], reading: Reading, continuation_horizon: int, bridge_horizon: int | None
) -> tuple[str, str]: ...
def judge(
    rollouts: Input, trials: Input, reading: Reading, limits: _Limits
) -> tuple[list[dict[str, Any]], list[str]]: ...
def save(path: Path, lines: Iterable[str]) -> None: ...
def score_block(block: Input, reading: Reading) -> tuple[list[Any], list[str]]: ...
def label_block(
    block: Input, disagreement: list[float], evidence: list[str | None], reading: Reading
) -> tuple[list[str], list[str]]: ...
def select_among(
    responses: list[str], reading: Reading, limits: tuple[int, int, int], min_score: float | None
) -> list[tuple[Any, ...]]: ...
def run(arguments: list[str]) -> int: ...

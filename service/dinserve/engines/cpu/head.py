"""Running a head on the CPU, in whichever of its forms suits the call."""

from typing import Any, cast

import numpy as np

from dinserve.arrays import Floats
from dinserve.bundle.network import Network
from dinserve.kernels.simd import TILE
from dinserve.kernels.tiled_head import run_head
from dinserve.onnx_session import open_session

_WORTH_A_TILE = TILE // 2  # Candidates. A tile takes as long however few of its lanes are in use.
_WORTH_OWN_WEIGHTS = 4  # Candidates, which repay the making of one user's weights
_NOTHING_SHARED, _NO_OWNERS = np.empty((0, 0), np.float32), np.empty(0, np.int32)


class Head:
    def __init__(self, network: Network, with_kernel: bool) -> None:
        self._general = open_session(network.head)
        self._one_user: Any = network.one_user_head and open_session(network.one_user_head)
        self._tiled = network.tiled_head if with_kernel else None
        self._shared = self._tiled and self._tiled.shared and open_session(self._tiled.shared)

    def logits(self, feed: dict[str, Any]) -> Floats:
        """`feed` has the inputs of `Network.head`."""
        inputs = feed["inputs"]
        if self._tiled and len(inputs) >= _WORTH_A_TILE:
            shared = self._shared.run(None, {"user": feed["user"]})[0] if self._shared else _NOTHING_SHARED
            logits = run_head(*self._tiled[:-1], inputs, shared, feed.get("owners", _NO_OWNERS))
            return logits if logits.shape[1] > 1 else logits.ravel()
        is_alone = self._one_user and len(feed["user"]) == 1 and len(inputs) >= _WORTH_OWN_WEIGHTS
        session = self._one_user if is_alone else self._general
        return cast(Floats, session.run(["logits"], feed)[0])

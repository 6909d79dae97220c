"""How alike two versions rank one request's candidates, for a canary, a shadow and `dinserve compare`."""

import numpy as np

from dinserve.arrays import Floats

_MOST_RANKED = 128  # Candidates of one request whose pairs are counted


def agreement(current: Floats, new: Floats) -> dict[str, int]:
    """Of two versions' scores for one request. Pairs that the current one scores alike aren't counted."""
    above, also_above = (np.greater.outer(each[:_MOST_RANKED], each[:_MOST_RANKED]) for each in (current, new))
    if not (pairs := int(np.count_nonzero(above))):
        return {}
    top = int(current[new.argmax()] == current.max())
    return {
        "pairs": pairs,
        "agreeing_pairs": int(np.count_nonzero(above & also_above)),
        "rankings": 1,
        "agreeing_tops": top,
    }

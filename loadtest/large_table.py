"""Peak memory of exporting and serving a checkpoint with one large table, in each file format. Linux only.

python -m loadtest.large_table [GIB]
"""

import json
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

from tests.servers import DINSERVE, measured, running

_REFERENCE = Path(__file__).parents[1] / "tests" / "reference"
_WIDTH = 8  # That of item_id in the two reference cases that are enlarged
_FILES = ("weights.pt", "weights.safetensors", "weights.npz", "weights.h5")


def _write(path: Path, rows: int) -> None:
    """A reference case with more items, and so with the same scores."""
    import h5py
    import numpy as np
    import torch
    from safetensors.torch import save_file

    def enlarged(table: torch.Tensor) -> torch.Tensor:
        larger = torch.empty(rows, _WIDTH).uniform_(-0.3, 0.3)
        larger[: len(table)] = table
        return larger

    case = _REFERENCE / ("deepctr" if path.suffix == ".h5" else "deepctr-torch") / "default_dice"
    shutil.copytree(case, path.parent, dirs_exist_ok=True)
    config = path.with_name("model.json")
    text = json.dumps(json.loads(config.read_text()))
    config.write_text(text.replace('"vocabulary_size": 200', f'"vocabulary_size": {rows}'))
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            name = "sparse_seq_emb_hist_item_id/" * 2 + "embeddings:0"
            file[name] = enlarged(torch.from_numpy(file.pop(name)[()])).numpy()
        return
    tensors = torch.load(case / "weights.pt")
    tensors["embedding_dict.item_id.weight"] = enlarged(tensors["embedding_dict.item_id.weight"])
    if path.suffix == ".npz":
        np.savez(path, **{name: tensor.numpy() for name, tensor in tensors.items()})
    else:
        (torch.save if path.suffix == ".pt" else save_file)(tensors, path)


def _served(bundle: Path, line: str) -> tuple[float, int]:
    """The seconds until it is ready, and its peak in bytes."""
    with running([*DINSERVE, "serve", bundle, "--workers", "1"]) as server:
        expected = json.loads(line)
        scores = server.client.post("/predict", json=expected["request"]).json()["scores"]
        assert max(abs(one - other) for one, other in zip(scores, expected["scores"], strict=True)) < 1e-5
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return server.seconds_to_ready, int(status.partition("VmHWM:")[2].split()[0]) * 1024


def main() -> None:
    size = float(sys.argv[1] if sys.argv[1:] else 4) * 2**30
    print("| File | Export | Its peak | The server's peak | Ready in |\n| --- | --- | --- | --- | --- |")
    for name in _FILES:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, name)
            # In a process of its own, since a child's peak starts from its parent's.
            writing = multiprocessing.Process(target=_write, args=(path, int(size / 4 / _WIDTH)))
            writing.start()
            writing.join()
            options = ["--config", "model.json", "--check", "requests.jsonl", "--out", "bundle"]
            seconds, peak = measured([*DINSERVE, "export", name, *options], scratch)
            line = path.with_name("requests.jsonl").read_text().splitlines()[5]
            ready, serving_peak = _served(path.with_name("bundle"), line)
            peaks = (f"{each / path.stat().st_size:.2f}x |" for each in (peak, serving_peak))
            print(f"| `{name}` | {seconds:.0f} s |", *peaks, f"{ready:.1f} s |")


if __name__ == "__main__":
    main()

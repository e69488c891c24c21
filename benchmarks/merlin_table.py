"""The dicts that conversion is timed on. Run as a module, it times Merlin's TensorTable on them."""

import sys

import numpy as np

from benchmarks.timing import seconds


def numpy_dict(ragged: int, rows: int = 4096, flat: int = 40) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    data = {
        f"c{i}": rng.random(rows, np.float32) if i % 3 else rng.integers(0, 10**6, rows)
        for i in range(flat)
    }
    for i in range(ragged):
        offsets = np.append(0, rng.integers(0, 40, rows).cumsum())
        data |= {f"r{i}__values": rng.integers(0, 10**6, offsets[-1]), f"r{i}__offsets": offsets}
    return data


if __name__ == "__main__":
    import torch
    from merlin.table import TensorTable

    for line in sys.stdin:
        data = numpy_dict(int(line))

        def convert(data: dict[str, np.ndarray] = data) -> dict[str, torch.Tensor]:
            return TensorTable(data).as_tensor_type(torch.Tensor).to_dict()

        assert all(np.array_equal(tensor, data[key]) for key, tensor in convert().items())
        print(seconds(convert), flush=True)

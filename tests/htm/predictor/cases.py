"""What the predictor's tests share: made-up activity, and comparisons to the bit."""

import torch

from hybrid.htm import Config, Output


def config_of(columns, active, cells):
    thresholds = {"activation_threshold": 1, "matching_threshold": 1}
    return Config(columns=columns, active_columns=active, cells_per_column=cells, **thresholds)


TINY = config_of(11, 3, 3)


def activity(config, streams, steps, seed=0):
    """Columns in any order, with repeats and gaps. Each bursts, is silent, or has a few active cells."""
    generator = torch.Generator().manual_seed(seed)
    columns = torch.randint(-1, config.columns, (streams, steps, config.active_columns), generator=generator)
    shape = streams, steps, config.columns, config.cells_per_column
    density = torch.tensor([0, 0.1, 0.5, 1])[torch.randint(4, (*shape[:3], 1), generator=generator)]
    return Output(torch.zeros(streams, steps), columns.int(), torch.rand(shape, generator=generator) < density)


def each(output, change):
    return Output(*(None if tensor is None else change(tensor) for tensor in output))


def on(output, device):
    return each(output, lambda tensor: tensor.to(device))


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_device=False)

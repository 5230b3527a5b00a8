"""Stochastic rounding in torch ops. `test_16_bit_rows.py` shows that every version of `update` gives these bits."""

import pytest
import torch

from lightning_sharedemb.kernels.rounding import round_rows, salt
from tests.kernels.test_16_bit_rows import each_storage, every_value, same_bits


def test_salts_are_signed_64_bit_numbers_whose_bits_all_change():
    salts = torch.tensor(
        [[salt(seed, step) for step in range(64)] for seed in [*range(-30, 32), 2**63 - 1, 2**64 - 99]]
    )
    assert len(salts.unique()) == salts.numel()
    for changed in (salts[1:] ^ salts[:-1], salts[:, 1:] ^ salts[:, :-1]):
        shares = (changed.reshape(-1, 1) >> torch.arange(64) & 1).float().mean(0)
        assert (shares - 0.5).abs().max() < 5 * 0.5 / changed.numel() ** 0.5


def test_the_hashes_stay_as_they_are():
    """Otherwise a run that is resumed after an upgrade would not repeat."""
    rounded = round_rows(torch.full((2, 12), 257.0), torch.tensor([3, -(2**63)]), salt(1, 2), torch.bfloat16)
    assert salt(1, 2) == -1041056189838986770
    assert (rounded > 256).int().tolist() == [
        [0, 1, 0, 0, 0, 1, 1, 0, 1, 0, 1, 1],
        [0, 0, 1, 0, 1, 1, 0, 0, 1, 0, 0, 1],
    ]


@each_storage
def test_a_value_goes_to_one_of_its_neighbours_without_bias(storage):
    """Every 61st pair of neighbours, of both signs and from the subnormals up."""
    patterns = torch.arange(0, every_value(storage)[: 2**15].isfinite().sum() - 1, 61)
    patterns = torch.cat([patterns, patterns + 2**15])
    low, high = (every_value(storage)[patterns + offset].double() for offset in (0, 1))
    shares, draws = (torch.arange(len(low)) * 37 % 127 + 1) / 128, 2000
    rounded = round_rows((low + shares * (high - low)).expand(draws, -1), torch.arange(draws), salt(0, 0), storage)
    assert ((rounded == low) | (rounded == high)).all()
    errors = ((rounded == high).double().mean(0) - shares) / (shares * (1 - shares) / draws).sqrt()
    assert errors.abs().max() < 5 and errors.mean().abs() < 5 / len(errors) ** 0.5


@each_storage
@pytest.mark.parametrize("start", [1.5, -1.5, 0.0, 3 * 2.0**-20, -3 * 2.0**-20])
def test_steps_far_below_the_last_place_add_up(storage, start):
    rows, steps = torch.full((500, 64), start, dtype=storage), 200
    unit = (rows[0, 0].abs().view(torch.int16) + 1).view(storage).double() - abs(start)
    for step in range(steps):
        rows = round_rows(rows.double() + unit / 512, torch.arange(500), salt(7, step), storage)
    moved = (rows.double() - start).mean() / unit
    assert abs(moved - steps / 512) < 5 * (steps / 512 / rows.numel()) ** 0.5


@each_storage
@pytest.mark.parametrize("id_step", [1, 2**32])
def test_neighbouring_steps_ids_and_columns_round_independently(storage, id_step):
    halfway, ids = torch.full((256, 64), 1 + torch.finfo(storage).eps / 2), torch.arange(256) * id_step
    signs = torch.stack([(round_rows(halfway, ids, salt(0, step), storage) - halfway).sign() for step in range(32)])
    for shift in torch.cartesian_prod(*[torch.tensor([0, 1, 2, 16])] * 3).tolist()[1:]:
        assert (signs * signs.roll(shift, (0, 1, 2))).mean().abs() < 5 * (2 / signs.numel()) ** 0.5, shift
    # A pattern along the rows would show in the tails of their sums: the fourth moment of 64 coin flips is 3 - 2 / 64.
    assert abs((signs.sum(2) / 8).pow(4).mean() - (3 - 2 / 64)) < 5 * (96 / (32 * 256)) ** 0.5


@each_storage
def test_round_rows_takes_any_strides_and_no_rows(storage):
    values, ids = torch.randn(9, 7).T.requires_grad_(), torch.arange(14)[::2]
    assert same_bits(round_rows(values, ids, 1, storage), round_rows(values.contiguous(), ids.contiguous(), 1, storage))
    assert round_rows(values[:0], ids[:0], 1, storage).shape == (0, 9)


def test_rounding_to_a_dtype_without_16_bits_is_refused():
    with pytest.raises(ValueError, match=r"not to torch\.float32"):
        round_rows(torch.ones(1, 1), torch.arange(1), 0, torch.float32)

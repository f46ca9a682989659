"""The parts of `--size` that need no model to be run, and the advice for coarse schemes."""

import itertools

import numpy as np
import pytest

import nbquant as nq
from nbquant._base.patterns import matches
from nbquant.checkpoint import compress
from nbquant.checkpoint._sizing.allocation import Offer, allocate
from nbquant.checkpoint._sizing.patterns import layer_patterns
from nbquant.checkpoint._storage import Storage, store


@pytest.mark.parametrize("seed", range(10))
def test_the_allocation_is_near_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    counts, prices = [40, *rng.integers(1, 5, 6)], rng.lognormal(0, 1.5, 7)
    menus = [
        [Offer(str(bits), count * bits, count * price / 4**bits) for bits in (5, 2, 3, 4)]
        for count, price in zip(counts, prices, strict=True)
    ]
    budget = int(sum(counts) * rng.uniform(2, 5))
    totals = np.array([np.sum([o[1:] for o in each], 0) for each in itertools.product(*menus)])
    offers = allocate(menus, budget)
    assert all(offer in menu for offer, menu in zip(offers, menus, strict=True))
    assert sum(offer.bytes for offer in offers) <= budget
    assert sum(offer.kl for offer in offers) <= 1.1 * totals[totals[:, 0] <= budget, 1].min()
    assert allocate(menus, 2 * sum(counts) - 1) is None


def test_patterns_match_just_their_modules():
    rng = np.random.default_rng(0)
    roles = "attn.q", "attn.q_b", "attn.k", "mlp.up", "mlp.0.up", "a+b"
    names = [f"{list}.{i}.{role}" for list in ("h", "x.h") for i in range(12) for role in roles]
    schemes = {name: rng.choice(["int3", "int5", None]) for name in [*names, "head", "head_2"]}
    patterns = layer_patterns({name: scheme for name, scheme in schemes.items() if scheme})
    assert len(patterns) <= 2 * 2 * len(roles) + 2
    for name, scheme in schemes.items():
        found = [own for pattern, own in patterns if matches(f"{name}.weight", pattern)]
        assert found == [scheme] * bool(scheme)


@pytest.mark.parametrize(
    "scheme",
    [
        nq.Scheme("int3", "affine", block=32, scale_format="bfloat16"),
        nq.Scheme("int5", "symmetric", axis=0),
        nq.Scheme("float8_e4m3fn", block=(128, 128)),
        nq.MXFP4,
        nq.NVFP4,
    ],
    ids=str,
)
def test_sizes_are_those_of_the_stored_tensors(scheme):
    storage, weight = Storage.of(scheme), np.ones((133, 160), np.float32)
    stored, _ = store(weight, storage, 1.0 if scheme.tensor_scale else None)
    assert storage.sizes(133, 160) == {name: array.nbytes for name, array in stored.items()}


def test_a_name_can_have_its_own_options(model, out):
    layer = {"q_proj": "INT3-g32-asym", "o_proj": "int4-channel", "down_proj": "int4"}
    with pytest.warns(UserWarning, match="fused layers share a scheme"):
        summary = compress(model, out, "int4-g16-asym", layer=layer)
    found = {name.rpartition(".")[2]: scheme for name, scheme in summary.schemes.items()}
    assert {role: (s.format.bits, s.block, s.mapping) for role, s in found.items()} == {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), (3, 32, "affine")),
        **dict.fromkeys(("gate_proj", "up_proj"), (4, 16, "affine")),
        "o_proj": (4, None, "symmetric"),
        "down_proj": (4, found["down_proj"].block, "symmetric"),
    }
    assert found["down_proj"].block >= 32


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("-s int4-g32 --asymmetric", "int4-g32 has its own options"),
        ("-s int4-g0", "as in int4-g64-asym"),
        ("--layer q_proj=fp8-g32", "must be one of int2"),
    ],
)
def test_bad_names(cli, model, out, options, error):
    assert error in cli.fails("compress", model, out, *options.split())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("-s int3", "int3"),
        ("-s int2 --clip-search", "int2"),
        ("--layer o_proj=int3", None),
        ("", None),
    ],
)
def test_advice_on_a_scheme_that_ruins_models(cli, model, out, options, named):
    lines = [
        line
        for line in cli("compress", model, out, *options.split()).splitlines()
        if "ruin" in line
    ]
    assert len(lines) == bool(named)
    assert all(f"{named} is likely" in line and "--calibration" in line for line in lines)

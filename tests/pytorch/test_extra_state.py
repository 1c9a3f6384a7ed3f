import copyreg
import io
import pickle
import pickletools
import struct
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import DEVICE
from transformer_engine.common import recipe as recipes
from transformer_engine.common.recipe import DelayedScaling, Format, QParams
from transformer_engine.pytorch.extra_state import MAX_BYTES_PER_GEMM, Scales, read, write

NVIDIAS = (Path(__file__).parents[1] / "data/nvidia_2.21_delayed_extra_state.bin").read_bytes()
KEY = "fc._extra_state"


def random_scales(length, n=1):
    shapes = [(3 * n,), (length, 3 * n), (2 * n,), (length, 2 * n)]
    return Scales(*(torch.rand(shape) + 0.5 for shape in shapes))


def as_tensor(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def pickled(**changes):
    state = dict(recipe=DelayedScaling(amax_history_len=4), **random_scales(4)._asdict())
    return as_tensor(pickle.dumps(state | changes))


def unpickled(state):
    return pickle.loads(state.numpy().tobytes())


def assert_same(actual, expected):
    torch.testing.assert_close(tuple(actual), tuple(expected), rtol=0, atol=0)


@pytest.mark.parametrize(("length", "n"), [(1, 1), (1024, 1), (1024, 64), (2000, 2)])
def test_scales_round_trip_at_a_fixed_size(length, n):
    recipe, scales = DelayedScaling(3, Format.E4M3, length), random_scales(length, n)
    scales.amax_history_bwd[0, 0] = torch.inf
    state = write(recipe, Scales(*(t.to(DEVICE) for t in scales)), n)
    assert (len(state) == len(write(None, None, n))) == (length <= 1024)
    loaded = read(state.to(DEVICE), KEY, n)
    assert loaded[0] == recipe
    assert_same(loaded[1], scales)
    assert torch.equal(write(*loaded, n), state)
    plain = unpickled(state)
    assert plain["recipe"] == recipe and plain["extra_fp8_variables"]["num_gemms"] == n
    assert_same([plain[name] for name in Scales._fields], scales)


@pytest.mark.parametrize(
    "recipe",
    [
        None,
        recipes.Float8CurrentScaling(True),
        recipes.Float8BlockScaling(w_block_scaling_dim=1),
        recipes.MXFP8BlockScaling(fp8_format=Format.HYBRID),
        recipes.NVFP4BlockScaling(disable_rht=True),
    ],
)
def test_stateless_recipes(recipe):
    if recipe and recipe.float8_current_scaling():
        recipe.fp8_quant_fwd_inp = QParams(amax_epsilon=0.5)
    state = write(recipe, None, 1)
    assert read(state, KEY, 1) == (recipe, None)
    assert state.shape == write(DelayedScaling(), None, 1).shape
    assert (unpickled(state) or {}).get("recipe") == recipe


def test_subclasses_and_callables_are_not_written():
    class Mine(DelayedScaling):
        pass

    state = write(Mine(margin=2, amax_compute_algo=lambda history: history[0]), None, 1)
    assert unpickled(state)["recipe"] == DelayedScaling(margin=2)
    assert torch.equal(read(state, KEY, 1)[1].scale_fwd, torch.ones(3))
    custom = write(recipes.CustomRecipe(lambda role: None), None, 1)
    assert unpickled(custom)["recipe"] is None and read(custom, KEY, 1) == (None, None)
    words = {word for _, word, _ in pickletools.genops(state.numpy().tobytes())}
    assert not words & {"builtins", "copyreg"}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float16, torch.float32])
def test_nvidias_bytes(dtype):
    recipe, scales = read(as_tensor(NVIDIAS).to(dtype), KEY, 1)
    assert recipe == DelayedScaling(amax_history_len=4)
    assert_same(scales, [pickle.loads(NVIDIAS)[name] for name in Scales._fields])


@pytest.mark.parametrize("state", [None, torch.empty(0), as_tensor(pickle.dumps(None))])
def test_no_state(state):
    assert read(state, KEY, 1) == (None, None)


def test_megatrons_subclass_with_cuda_tensors_and_unbuilt_options():
    recipe, scales = DelayedScaling(amax_history_len=4), random_scales(4, 3)
    recipe.fp8_dpa, recipe.backward_override = True, "dequantized"
    state = dict(recipe=recipe, extra_fp8_variables={"local_recipes": [recipe]})
    data = pickle.dumps(state | scales._asdict(), 3)
    ours = b"transformer_engine.common.recipe\nDelayedScaling"
    data = data.replace(ours, b"megatron.core.extensions.transformer_engine\nTEDelayedScaling")
    data = data.replace(b"X\x03\x00\x00\x00cpuq\x03", b"\x8c\x06cuda:0q\x03")
    assert b"megatron" in data and b"cuda:0" in data
    loaded = read(as_tensor(data), KEY, 3)
    assert loaded[0] == DelayedScaling(amax_history_len=4, fp8_dpa=True)
    assert_same(loaded[1], scales)


def test_bytes_io_of_version_1():
    scales, stream = random_scales(5), io.BytesIO()
    torch.save(scales._asdict() | {"extra_fp8_variables": {"fp8_max_bwd": 448}}, stream)
    recipe, loaded = read(stream, KEY, 1)
    assert recipe == DelayedScaling(0, Format.E4M3, 5)
    assert_same(loaded, scales)


def test_ops_save_only_their_own_slots():
    recipe, scales = DelayedScaling(amax_history_len=4), random_scales(4)
    forward = dict(scale_fwd=scales[0][:2], amax_history_fwd=scales[1][:, :2], recipe=recipe)
    backward = dict(scale_bwd=scales[2][:1], amax_history_bwd=scales[3][:, :1], recipe=recipe)
    _, loaded = read(as_tensor(pickle.dumps(dict(forward=forward, backward=backward))), KEY, 1)
    for tensor, unused in zip(scales, (1, 0, 1, 0)):
        tensor[..., -1] = unused
    assert_same(loaded, scales)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (pickled(scale_fwd=torch.ones(6)), "shape"),
        (pickled(amax_history_bwd=torch.ones(5, 2)), "shape"),
        (pickled(scale_fwd=torch.ones(3).double()), "DoubleStorage"),
        (pickled(scale_bwd=torch.zeros(2)), "positive"),
        (pickled(scale_bwd=torch.full([2], torch.nan)), "finite"),
        (pickled(amax_history_fwd=-torch.ones(4, 3)), "negative"),
        (pickled(amax_history_fwd=torch.ones(3).expand(4, 3)), "storage"),
        (pickled(recipe="delayed"), "recipe"),
        (as_tensor(NVIDIAS[:900]), ""),
        (as_tensor(NVIDIAS) / 3, "not bytes"),
        (io.BytesIO(b"text"), ""),
        ("text", "str"),
    ],
)
def test_damage_is_refused(state, reason):
    with pytest.raises(ValueError, match=f"{KEY}.*{reason}"):
        read(state, KEY, 1)


@settings(max_examples=100)
@given(st.integers(0, len(NVIDIAS) - 1), st.integers(0, 255))
def test_a_changed_byte_is_refused_or_harmless(index, value):
    state = as_tensor(NVIDIAS)
    state[index] = value
    try:
        _, scales = read(state, KEY, 1)
    except ValueError as error:
        assert KEY in str(error)
    else:
        assert scales is None or scales.amax_history_fwd.shape == (4, 3)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_nothing_is_run(tmp_path):
    touch, saved = Call(open, str(tmp_path / "ran"), "w"), io.BytesIO()
    torch.save(touch, saved)
    nested = Call(torch.storage._load_from_bytes, pickle.dumps(touch))
    for state in (pickled(extra=touch), pickled(extra=nested), saved):
        with pytest.raises(ValueError, match=KEY):
            read(state, KEY, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", [DelayedScaling, Format.HYBRID])
def test_nothing_is_altered(target):
    attributes = pickle.dumps((None, {"marked": 1}), 2)[2:-1]
    data = pickle.dumps(target, 2)[:-1] + attributes + pickle.BUILD + pickle.STOP
    with pytest.raises(ValueError, match=KEY):
        read(as_tensor(data), KEY, 1)
    assert not hasattr(target, "marked")


def test_extension_codes_reach_nothing():
    """Python's unpicklers answer these from a process-wide cache, without `find_class`."""
    copyreg.add_extension("builtins", "dict", 240)
    try:
        data = pickle.dumps(dict, 2)
        assert pickle.loads(data) is dict
        with pytest.raises(ValueError, match="EXT1"):
            read(as_tensor(data[:-1] + b")R."), KEY, 1)
    finally:
        copyreg.remove_extension("builtins", "dict", 240)


def test_megatrons_name_for_the_storage_loader():
    scales = random_scales(4)
    data = pickle.dumps(dict(recipe=DelayedScaling(amax_history_len=4), **scales._asdict()), 3)
    theirs = b"megatron.core.safe_globals\nsafe_load_from_bytes"
    data = data.replace(b"torch.storage\n_load_from_bytes", theirs)
    assert theirs in data
    assert_same(read(as_tensor(data), KEY, 1)[1], scales)


def test_the_bytes_are_the_same_once_megatron_has_replaced_that_loader(monkeypatch):
    recipe, scales = DelayedScaling(amax_history_len=4), random_scales(4)
    expected = write(recipe, scales, 1)
    monkeypatch.setattr(torch.storage, "_load_from_bytes", lambda data: None)
    assert torch.equal(write(recipe, scales, 1), expected)


def doubled(levels, wrap=lambda inner: (inner, inner)):
    """A few bytes for each level in a pickle, and 2**levels leaves when unfolded."""
    value = 0
    for _ in range(levels):
        value = wrap(value)
    return value


def recipe_with(**attributes):
    recipe = DelayedScaling(amax_history_len=4)
    vars(recipe).update(attributes)
    return recipe


def archived(value, compression=None):
    torch.save(value, stream := io.BytesIO())
    if compression is None:
        return stream
    with (
        zipfile.ZipFile(stream) as source,
        zipfile.ZipFile(packed := io.BytesIO(), "w", compression) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return packed


def op_state(length, slots):
    history = torch.zeros(length * slots or 1).as_strided((length, slots), (slots, 1))
    recipe = DelayedScaling(amax_history_len=length)
    state = dict(recipe=recipe, scale_fwd=torch.ones(1)[:slots], amax_history_fwd=history)
    return pickle.dumps(dict(forward=state))


def one_storage_many_times():
    function, arguments = torch.zeros(2**14)._typed_storage().__reduce__()
    return pickle.dumps([Call(function, *arguments) for _ in range(1000)])


BIG = struct.pack("<Q", 2**26)
DOUBLINGS = b"K\x00" + b"q\x00h\x00\x86" * 60
OUT_OF_PROPORTION = {
    "bytearray": (lambda: b"\x80\x05\x96" + BIG, "bytearray8"),
    "bytes": (lambda: b"\x80\x05\x8e" + BIG, "bytes8"),
    "string": (lambda: b"\x80\x05\x8d" + BIG, "string8"),
    "integer": (lambda: b"\x8b" + BIG[:4], "long4"),
    "frame": (lambda: b"\x80\x05\x95" + BIG, "exhausted"),
    "memo index": (lambda: b"K\x00r" + BIG[:4] + b".", "expected a dict"),
    "many opcodes": (lambda: b"N" * 100_001, "opcodes"),
    "long text": (lambda: pickled(extra="x" * 2000), "characters"),
    "wide key": (lambda: b"}" + DOUBLINGS + b"Ns.", "keys"),
    "deep key": (lambda: b"})" + b"\x85" * 20_000 + b"Ns.", "keys"),
    "colliding keys": (lambda: pickled(extra={2**61 - 1: 0}), "keys"),
    "set member": (lambda: b"\x8f(" + DOUBLINGS + b"\x90.", "EMPTY_SET"),
    "wide option": (lambda: pickled(recipe=recipe_with(margin=doubled(60))), "margin"),
    "wide format": (
        lambda: pickled(recipe=recipe_with(fp8_format=Call(Format, doubled(60)))),
        "fp8_format",
    ),
    "nested recipes": (
        lambda: pickled(recipe=doubled(40, lambda r: recipe_with(margin=r, reduce_amax=r))),
        "margin",
    ),
    "one storage many times": (one_storage_many_times, "storages"),
    "history of no slots": (lambda: op_state(2**30, 0), "empty"),
    "history of stride 0": (lambda: pickled(scale_fwd=torch.ones(1).expand(2**30)), "storage"),
    "state of stride 0": (lambda: torch.zeros(1).expand(2**40), "limit"),
    "compressed archive": (
        lambda: archived([torch.zeros(2**21)], zipfile.ZIP_DEFLATED),
        "compressed",
    ),
    "call in an archive": (lambda: archived(Call(bytearray, 2**26)), "bytearray"),
}


@pytest.mark.parametrize("name", OUT_OF_PROPORTION)
def test_a_small_state_takes_little_memory(name):
    build, reason = OUT_OF_PROPORTION[name]
    state = as_tensor(state) if isinstance(state := build(), bytes) else state
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{KEY}.*{reason}"):
            read(state, KEY, 1)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_the_size_limit_holds_for_reading_and_writing():
    state = write(DelayedScaling(amax_history_len=800_000), None, 1)
    assert read(state, KEY, 1)[1].amax_history_fwd.shape == (800_000, 3)
    too_long = torch.zeros(MAX_BYTES_PER_GEMM + 1, dtype=torch.uint8)
    one_slot = torch.frombuffer(bytearray(op_state(900_000, 1)), dtype=torch.uint8)
    for state in too_long, io.BytesIO(too_long.numpy()), one_slot:
        with pytest.raises(ValueError, match=f"{KEY}.*limit"):
            read(state, KEY, 1)
    with pytest.raises(ValueError, match=r"amax_history_len.*limit"):
        write(DelayedScaling(amax_history_len=2**40), None, 1)


def test_version_1_with_global_buffers_that_share_a_storage():
    scales = random_scales(1024)
    buffers = {f"FWD_AMAX_{i}": [scales[1][0] for _ in range(500)] for i in range(2)}
    state = scales._asdict() | {"global_fp8_buffer": buffers, "extra_fp8_variables": {"a": [1]}}
    assert_same(read(archived(state), KEY, 1)[1], scales)

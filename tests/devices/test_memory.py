"""No float32 copy of the weights is held, and running out of memory halves the batch."""

import accelerate
import pandas as pd
import pytest
import torch
from builders import random_ids, tiny
from pairs import random_task
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import circuit_probe as cp
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs import room
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.hooks import upcasting
from circuit_probe.models.loading.live import take

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((6,) * 5)
PROMPTS = random_ids(12, 9)


class Upcasts(TorchDispatchMode):
    """The most bytes that were alive at once, of float32 copies of half-precision matrices."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_copy = func is torch.ops.aten._to_copy.default
        if is_copy and (args[0].dtype, result.dtype) == (torch.bfloat16, torch.float32):
            self.alive = [each for each in self.alive if not each[0].expired()]
            self.alive.append((StorageWeakRef(result.untyped_storage()), result.nbytes))
            self.peak = max(self.peak, sum(size for _, size in self.alive))
        return result


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "offloaded llama"])
def test_a_gradient_run_holds_one_float32_matrix_at_a_time(family):
    model = tiny(family.split()[-1]).bfloat16()
    expected = cp.patch(tiny(family.split()[-1]).bfloat16().float(), TASK, method="gradient")
    largest = max(2 * weight.nbytes for weight in model.parameters())
    if "offloaded" in family:
        accelerate.cpu_offload(model, torch.device("cpu"))
    with Upcasts() as upcasts:
        found = cp.patch(model, TASK, method="gradient")
    assert_same(found, expected)
    assert 0 < upcasts.peak < 2 * largest


def test_a_large_matrix_is_cast_in_blocks_with_the_same_gradient(monkeypatch):
    monkeypatch.setattr(upcasting, "_CPU_BLOCK", 24)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(s, generator=generator) for s in ((5, 8), (10, 8), (10,)))
    x, weight = x.requires_grad_(), weight.bfloat16()
    expected = x @ weight.float().T + bias
    with Upcasts() as upcasts:
        found = upcasting.linear(x, weight, bias)
        gradient = torch.autograd.grad(found.sin().sum(), x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sin().sum(), x))
    assert upcasts.peak == 24 * 4


def test_large_casts_take_turns_in_one_block_and_never_overwrite_a_live_copy():
    generator = torch.Generator().manual_seed(0)
    first, second = (torch.randn(512, 512, generator=generator).bfloat16().T for _ in range(2))
    x = torch.randn(3, 512, generator=generator).requires_grad_()
    row = upcasting.upcast(first, x)[7]
    freed = upcasting.upcast(second, x).data_ptr()
    found = upcasting.linear(upcasting.linear(x, first), second)
    assert upcasting.upcast(first, x).data_ptr() == freed  # Autograd holds no block.
    assert row.equal(first[7].float())
    expected = x @ first.float().T @ second.float().T
    gradients = (torch.autograd.grad(y.square().mean(), x) for y in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-4)


def test_writing_into_what_a_gradient_needs_is_still_an_error():
    x = torch.ones(3, requires_grad=True)
    with upcasting.remaking_copies():
        y = x.exp()
    with pytest.raises(RuntimeError, match="inplace"):
        y.add_(1).sum().backward()


def with_room_for(rows, error=None):
    """A model whose second layer runs out of memory, in the words of CUDA, on more rows."""
    model, sizes = tiny("llama"), []

    def allocate(module, args):
        sizes.append(len(args[0]))
        if len(args[0]) > rows:
            raise error or torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    model.model.layers[1].register_forward_pre_hook(allocate)
    return model, sizes


def with_passes(model):
    cp.run(model, PROMPTS, scores := cp.HeadScores())
    return scores.table(by_prompt=True)


CALLS = {
    "scores": lambda model: cp.score_heads(model, PROMPTS, by_prompt=True),
    "a batch size": lambda model: cp.score_heads(model=model, prompts=PROMPTS, batch_size=12),
    "a generator": lambda model: cp.token_losses(model, (ids for ids in PROMPTS.tolist())),
    "passes": with_passes,
    "ablation": lambda model: cp.ablate_heads(model, ["L0H1", "L1H0"], PROMPTS),
    "patching": lambda model: cp.patch(model, TASK, "mlp"),
    "edges": lambda model: cp.score_edges(model, TASK, steps=2).sort_values(["source", "target"]),
}


@pytest.mark.parametrize("call", CALLS)
def test_running_out_of_memory_halves_the_batch_and_changes_no_result(call):
    model, sizes = with_room_for(3)
    found, expected = (CALLS[call](m).reset_index(drop=True) for m in (model, tiny("llama")))
    assert_same(found, expected)
    assert max(sizes) > 3


def test_a_mac_runs_out_of_memory_in_words_of_its_own():
    model, _ = with_room_for(3, RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"))
    assert_same(cp.score_heads(model, PROMPTS), cp.score_heads(tiny("llama"), PROMPTS))


def test_another_error_is_not_tried_again():
    model, sizes = with_room_for(3, RuntimeError("Something else."))
    with pytest.raises(RuntimeError, match="Something else"):
        cp.score_heads(model, PROMPTS)
    assert sizes == [12]


@pytest.mark.parametrize("call", ["scores", "patching"])
def test_if_one_prompt_cannot_fit_the_error_says_what_would_help(call):
    with pytest.raises(cp.InputError, match=r'one prompt at a time.*dtype="auto".*2 GiB') as caught:
        CALLS[call](with_room_for(0)[0])
    assert isinstance(caught.value, torch.OutOfMemoryError)


def test_what_cannot_start_again_is_told_a_batch_size(monkeypatch):
    class Counting(cp.Pass):
        def on_attention(self, view):
            pass

    with pytest.raises(cp.InputError, match="batch_size=6"):
        cp.run(with_room_for(3)[0], PROMPTS, Counting())
    monkeypatch.setattr(room, "_REPLAYED_ITEMS", 5)
    with pytest.raises(cp.InputError, match="batch_size=6"):
        CALLS["a generator"](with_room_for(3)[0])


def test_an_accelerators_batch_follows_its_free_memory(monkeypatch):
    def sizes(session):
        session.trial.device = torch.device("cuda")
        found = room.Room(session.trial, session.anatomy)
        return found.tokens(16), found.bytes

    def with_free(n_bytes):
        monkeypatch.setattr(room, "free_bytes", lambda device: n_bytes)
        return in_session(take(tiny("llama")), Options(), sizes)

    small, large = with_free(2**22), with_free(2**25)
    assert large[0] // small[0] == large[1] // small[1] == 8
    assert with_free(100)[0] == 1

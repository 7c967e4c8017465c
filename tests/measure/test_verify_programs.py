"""Everything about a program other than its arithmetic."""

import copy

import pytest
import torch
import torch.nn.functional as F

from warpsmith.base.errors import InputError, Unsupported
from warpsmith.measure.verify import Verifier, verify
from warpsmith.measure.wide_forms import WIDE_FORMS


class Running(torch.nn.Module):
    def __init__(self, step=1.0):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += self.step * x.sum(0)
        return x.sin()


def test_buffers_must_advance_as_in_eager_and_are_put_back(device):
    model, x = Running().to(device), torch.randn(5, 8, device=device)
    buffer, state = model.total, torch.get_rng_state()
    assert verify(model, lambda x: model(x), (x,))
    assert verify(model, copy.deepcopy(model), (x,))
    assert verify(model, torch.nn.Sequential(copy.deepcopy(model)), (x,))
    assert "eager writes to total" in verify(model, torch.sin, (x,)).reason
    twice = Running(step=2.0).to(device)
    assert "total has an error" in verify(model, twice, (x,)).reason
    assert model.total is buffer and not buffer.any() and not twice.total.any()
    assert torch.equal(torch.get_rng_state(), state)


def test_writes_to_inputs_must_match_and_never_reach_the_example():
    def program(x, y):
        return x.add_(y).sum()

    x, y = torch.ones(40), torch.randn(40)
    assert verify(program, lambda x, y: x.copy_(x + y).sum(), (x, y))
    assert "eager writes to input[0]" in verify(program, lambda x, y: (x + y).sum(), (x, y)).reason
    spoiler = verify(torch.add, lambda x, y: y.add_(x).clone(), (x, y))
    assert "the candidate writes to input[1]" in spoiler.reason
    assert x.tolist() == [1] * 40


def test_aliasing_must_match():
    x = (torch.randn(4, 6),)
    assert "shares memory with input[0]" in verify(lambda x: x * 1.0, lambda x: x, x).reason
    assert "but in eager with input[0]" in verify(torch.t, lambda x: x.t().clone(), x).reason
    assert verify(torch.t, lambda x: x.permute(1, 0), x)
    assert not verify(lambda x: (x + 1, x + 1), lambda x: (x + 1,) * 2, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_result_must_outlive_the_next_call(dtype):
    x, buffer = torch.ones(5, dtype=dtype), torch.empty(5, dtype=dtype)
    verdict = verify(torch.neg, lambda x: torch.neg(x, out=buffer), (x,))
    assert not verdict and "overwrites the results" in verdict.reason


def test_draws_keep_strides_integers_masks_and_plain_arguments(device):
    keep = torch.rand(6, 13, device=device) < 0.5
    additive = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    example = {
        "transposed": torch.rand(13, 6, device=device).t(),
        "broadcast": torch.rand(1, 13, device=device).expand(6, 13),
        "stepped": torch.rand(12, 40, device=device)[::2, 1::3],
        "biased": additive + torch.rand(6, 13, device=device),
        "additive": additive,
        "zero_one": keep.float(),
        "ids": torch.randint(9, (6, 13), device=device),
        "count": 3,
    }
    seen = []

    def program(count, **tensors):
        return count * sum(tensors.values()).softmax(-1)

    def spy(**arguments):
        seen.append(arguments)
        return program(**arguments)

    assert verify(program, spy, example)
    assert len(seen) > 4
    for arguments in seen[1:]:
        assert arguments.pop("count") == 3
        for name, drawn in arguments.items():
            given = example[name]
            assert (drawn.stride(), drawn.storage_offset()) == (
                given.stride(),
                given.storage_offset(),
            )
            assert torch.equal(drawn, given) == (name in ("additive", "zero_one", "ids"))
        assert torch.equal(arguments["biased"] > -1e30, keep)
        assert (arguments["transposed"] < 0).any()


def test_a_compiled_candidate_is_compiled_once():
    graphs = []
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.randn(6, 9, requires_grad=True).t()
    with torch.no_grad():
        compiled(x)
    verdict = verify(model, compiled, (x,))
    assert verdict and verdict.draws > 4
    assert len(graphs) == 1
    assert model[1].num_batches_tracked == 1


def test_nested_results_are_matched_by_path():
    def program(x):
        return {"rows": [x.sum(0), None], "n": len(x), "mean": x.abs().mean().item()}

    verifier = Verifier(program, (torch.randn(4, 5),))
    assert verifier.check(program)
    for change, words in [
        ({"n": 5}, "output['n'] is 5 where eager gives 4"),
        ({"mean": 7.0}, "output['mean'] has an error"),
        ({"rows": []}, "eager returns a tensor as output['rows'][0]"),
        ({"rows": [torch.ones(5).half()]}, "dtype torch.float16"),
    ]:
        assert words in verifier.check(lambda x, change=change: program(x) | change).reason


def test_empty_and_scalar_results(device):
    def program(none):
        return none.sum(0), none.mean(0), none.softmax(-1), none.sum()

    inputs = (torch.empty(0, 7, device=device),)
    assert verify(program, program, inputs)
    assert not verify(program, lambda none: (none.sum(0) + 1, *program(none)[1:]), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_language_model_with_a_growing_cache(dtype, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        attn_implementation="eager",
    )
    model = transformers.LlamaForCausalLM(config).to(device, dtype).eval()
    ids = torch.randint(50, (2, 7), device=device)
    with torch.no_grad():
        cache = model(ids[:, :5]).past_key_values
    fused = copy.deepcopy(model)
    fused.set_attn_implementation("sdpa")

    def spoils_the_cache(**arguments):
        result = model(**arguments)
        result.past_key_values.layers[0].keys[:, :, -1] = 0
        return result

    verifier = Verifier(model, {"input_ids": ids[:, 5:], "past_key_values": cache})
    verdict = verifier.check(fused)
    assert verdict and verdict.truth == "float64" and verdict.eager_error > 0, verdict
    assert ".layers[0].keys" in verifier.check(spoils_the_cache).reason
    assert cache.get_seq_length() == 5


def test_a_random_program_passes_only_with_the_same_random_numbers(device):
    def program(x):
        return F.dropout(x, 0.25).tanh()

    verifier = Verifier(program, (torch.randn(30, 30, device=device),))
    assert verifier.check(program)
    assert not verifier.check(torch.tanh)
    other = verifier.check(lambda x: program(x.flip(0)).flip(0))
    assert not other and "switch dropout off" in str(other)


def test_noise_that_differs_in_float64_leaves_eager_as_the_judge():
    def program(x):
        return x + torch.rand_like(x)

    verifier = Verifier(program, (torch.randn(30, 30),))
    assert verifier.check(program).truth == "eager"
    assert not verifier.check(lambda x: x + 0.5)


def test_a_program_with_no_wider_form_says_so():
    def exponent_only(x):
        return (x.view(torch.int32) & 0x7F800000).view(torch.float32)

    verifier = Verifier(exponent_only, (torch.randn(30),))
    verdict = verifier.check(lambda x: x.abs().log2().floor().exp2())
    assert verdict and "reinterprets the bits" in str(verdict)
    assert not verifier.check(torch.abs)


@pytest.mark.parametrize("dims", [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_a_grouped_product_has_a_wide_truth(dims):
    ends = None if dims == (3, 3) else torch.tensor([4, 4, 16], dtype=torch.int32)
    inputs = tuple(torch.randn([3, 16, 16][-n:]) for n in dims)

    def experts(a, b):
        return F.grouped_mm(a, b, offs=ends)

    verifier = Verifier(experts, inputs)
    verdict = verifier.check(experts)
    assert verdict and verdict.truth == "float64" and 0 < verdict.eager_error < 1e-6
    assert not verifier.check(lambda a, b: experts(a.bfloat16().float(), b))


@pytest.mark.parametrize("other", [torch.float8_e4m3fn, torch.int32])
def test_a_scaled_product_has_a_wide_form_only_in_plain_floats(other):
    a, scale, wide = torch.ones(2, 2).to(torch.float8_e4m3fn), torch.tensor(3.0), torch.float64
    product = WIDE_FORMS["_scaled_mm"]
    assert product(a, a, scale, scale, out_dtype=wide).tolist() == [[18, 18]] * 2
    for scales, out in ((scale, other), (scale, None), (scale.to(other), wide)):
        with pytest.raises(Unsupported):
            product(a, a, scales, scales, out_dtype=out)


def test_a_program_that_needs_probabilities_gets_the_example_shuffled(device):
    def spelled(p, t):
        return -(t * p.log() + (1 - t) * (1 - p).log()).mean()

    inputs = tuple(torch.rand(2, 50, device=device) * 0.9 + 0.05)
    verdict = verify(F.binary_cross_entropy, spelled, inputs)
    assert verdict and "shuffled" in str(verdict)


def test_floats_that_become_indices_stay_in_range(device):
    table = torch.randn(10, device=device)

    def look_up(x):
        return table[(x * 10).long()]

    verifier = Verifier(look_up, (torch.rand(50, device=device) * 0.99,))
    verdict = verifier.check(look_up)
    assert verdict and "shuffled" in str(verdict)
    assert not verifier.check(lambda x: look_up(x).sort().values)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_caller_may_be_in_inference_mode_or_autocast(context):
    model, x = torch.nn.Linear(8, 8), torch.randn(5, 8)
    with context():
        verifier = Verifier(model, (x,))
        verdict = verifier.check(lambda x: torch.addmm(model.bias, x, model.weight.T))
        assert verdict and verdict.truth == "float64" and verdict.eager_error > 0
        assert not verifier.check(lambda x: x @ model.weight.T)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_traced_autocast_block_is_widened_quietly_and_ends(device):
    def block(x):  # as a graph spells it
        mode = torch.amp.autocast_mode._enter_autocast(device, torch.bfloat16, True, False)
        y = x @ x
        torch.amp.autocast_mode._exit_autocast(mode)
        return y

    verifier = Verifier(block, (torch.randn(16, 16, device=device),))
    verdict = verifier.check(block)
    assert verdict and verdict.truth == "float64" and verdict.eager_error > 1e-4
    assert not verifier.check(lambda x: block(x) * 1.1)
    assert not torch.is_autocast_enabled(device)


def test_a_program_that_refuses_other_inputs_is_judged_on_the_example():
    a = torch.randn(6, 6)
    verdict = verify(torch.linalg.cholesky, torch.linalg.cholesky, (a @ a.T + torch.eye(6),))
    assert verdict and "no inputs but the example" in str(verdict)


def _kernel_sum(x, y, b):
    return torch.exp(-(x[:, None] - y[None]).square().sum(-1)) @ b


def _points(device):
    return [torch.randn(256, n, device=device) for n in (3, 3, 1)]


def test_a_truth_that_does_not_fit_is_computed_in_slices(device):
    def last_row_wrong(*args):
        result = _kernel_sum(*args)
        result[-1] += 1e-3
        return result

    inputs = _points(device)
    verifier = Verifier(_kernel_sum, inputs, draws=0, memory_limit=2**20)
    sliced, whole = verifier.check(_kernel_sum), verify(_kernel_sum, _kernel_sum, inputs, draws=0)
    assert sliced and (sliced.truth, whole.truth) == ("float64 in slices", "float64")
    assert sliced.eager_error == pytest.approx(whole.eager_error, rel=1e-4)
    assert not verifier.check(last_row_wrong)


def test_rows_that_depend_on_each_other_are_not_sliced():
    def program(x):
        return (x @ x.T).softmax(0) @ x

    verdict = verify(program, program, (torch.randn(256, 3),), memory_limit=2**17)
    assert verdict.truth == "eager" and "does not fit in memory" in str(verdict)


def test_float32_is_the_truth_of_a_16_bit_program_where_float64_does_not_fit():
    def program(x):
        return x.exp().sin()

    x = torch.randn(2**16).bfloat16()  # eager holds three tensors of 128 KiB
    assert verify(program, program, (x,), draws=0, memory_limit=2**20).truth == "float32"


def test_a_reference_that_runs_out_of_memory_is_itself_sliced():
    def greedy(x, y, b):
        torch.empty(2**55 if len(x) > 100 else 1)
        return _kernel_sum(x, y, b)

    verifier = Verifier(greedy, [t[:128] for t in _points("cpu")], draws=0)
    assert verifier.check(_kernel_sum).truth == "float64 in slices"
    assert not verifier.check(lambda *args: _kernel_sum(*args).flip(0))
    assert verifier.check(greedy).out_of_memory


def test_a_candidate_that_raises_gets_a_false_verdict():
    verdict = verify(torch.sin, lambda x: x.view(7), (torch.randn(4),))
    assert not verdict and "the candidate raised RuntimeError" in verdict.reason


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((torch.sin, torch.sin, torch.ones(3)), {}, r"write \(x,\)"),
        ((torch.sin, "sin", (torch.ones(3),)), {}, "candidate must be a module or function"),
        ((torch.mm, torch.mm, (torch.ones(3),)), {}, "the reference fails on its inputs"),
        ((torch.sin, torch.sin, (torch.ones(3),)), {"scales": [0]}, "scales must be positive"),
        ((lambda x: None, lambda x: None, (torch.ones(3),)), {}, "nothing to verify"),
    ],
)
def test_bad_input_is_named(arguments, options, words):
    with pytest.raises(InputError, match=words):
        verify(*arguments, **options)


@pytest.mark.gpu
def test_a_gigabyte_of_output_is_verified_to_its_last_element():
    def last_wrong(x):
        result = x.softmax(-1)
        result[-1, -1] += 1e-3
        return result

    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    x = torch.randn(4096, 131072, device="cuda", dtype=torch.bfloat16)
    verifier = Verifier(lambda x: x.softmax(-1), (x,))
    verdict = verifier.check(lambda x: x.float().softmax(-1).bfloat16())
    assert verdict and verdict.truth == "float32", verdict
    assert not verifier.check(last_wrong)

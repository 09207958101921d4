"""Indices, sizes and names that a stranger's model or input may hold."""

import numpy as np
import onnx
import pytest
from cases import OTHERS, encoder
from nets import Net, build, check, on_each_gpu

import corten

# Each takes a table of 10 by 4, and three indices into its rows.
INDEXING = {
    "gather": lambda net, x, at: net.Gather(x, at),
    "fused": lambda net, x, at: net.Softmax(
        net.Add(net.Gather(x, net.Mod(at, [7])), net.Gather(net.normal(10, 4), at))
    ),
    "elements": lambda net, x, at: net.GatherElements(net.Transpose(x), net.Unsqueeze(at, [0]), axis=1),
    "gather_nd": lambda net, x, at: net.GatherND(x, net.Unsqueeze(at, [1])),
    "scatter": lambda net, x, at: net.ScatterElements(x, net.Unsqueeze(at, [1]), net.normal(3, 1), reduction="add"),
    "scatter_nd": lambda net, x, at: net.ScatterND(x, net.Unsqueeze(at, [1]), net.normal(3, 4)),
}


def refusal(model, feeds):
    with pytest.raises(corten.InputError, match="outside an axis") as caught:
        model.run(feeds)
    return str(caught.value)


@on_each_gpu
@pytest.mark.parametrize("name", INDEXING)
def test_a_bad_index_fails_only_its_own_run_and_as_on_the_cpu(name, backend):
    model, feeds = build(lambda net: INDEXING[name](net, net.input(10, 4), net.given(np.array([9, -10, 1]))))
    loaded, on_cpu = check(model, feeds, backend), corten.load(model)
    good = loaded.run(feeds)
    for index in (10, -11, 2**32, 2**62, 2**63 - 1, -(2**63)):
        bad = feeds | {"input1": np.array([0, index, 1])}
        assert refusal(loaded, bad) == refusal(on_cpu, bad)
        np.testing.assert_equal(loaded.run(feeds), good)


@on_each_gpu
@pytest.mark.parametrize("rows", [0, 1])
def test_an_axis_with_one_position_or_none_is_checked_too(rows, backend):
    model, feeds = build(lambda net: net.Gather(net.input(rows, 4), net.given(np.array([rows]))))
    with pytest.raises(corten.InputError, match=f"outside an axis of size {rows}"):
        corten.load(model, backend).run(feeds)


def repeated(net, x, times):
    """A view of `x` once for each of its elements, along so many new axes."""
    return net.Expand(x, net.Concat(*[net.Shape(x)] * (times + 1), axis=0))


@on_each_gpu
@pytest.mark.parametrize(
    ("case", "size"),
    [
        (lambda net, x: net.Add(net.Unsqueeze(x, [1]), x), 50_000),
        (lambda net, x: net.ReduceSum(repeated(net, x, 1)), 2**16),
        (lambda net, x: net.ReduceSum(repeated(net, x, 3)), 2**16),
    ],
    ids=["result", "view", "beyond 64 bits"],
)
def test_what_kernels_cannot_count_to_is_refused(case, size, backend):
    model, feeds = build(lambda net: case(net, net.given(np.float32([1, 2, 3]), ["n"])))
    loaded = check(model, feeds, backend)
    good = loaded.run(feeds)
    with pytest.raises(corten.Error, match=r"on a GPU it may|too large"):
        loaded.run({"input0": np.ones(size, np.float32)})
    np.testing.assert_equal(loaded.run(feeds), good)


@on_each_gpu
def test_numbers_made_of_sizes_keep_all_their_bits(backend):
    def case(net):
        size = net.Shape(net.given(net.normal(7), ["n"]))
        return [(net.Add(net.Mul(size, [-(2**40) - 1]), net.given(np.arange(2))), "int64")]

    check(*build(case), backend)


@on_each_gpu
def test_an_address_may_pass_two_billion_on_its_way(backend):
    """The second part's elements lie 1024 apart, and are counted from the start of the first."""

    def case(net):
        return net.Concat(net.input(2**21 - 2), net.Slice(net.input(8192), [0], [8192], [0], [1024]), axis=0)

    check(*build(case), backend)


@on_each_gpu
def test_kernels_stay_small_whatever_they_fuse(backend):
    def nested(net):
        x = net.input(1)
        for _ in range(7):
            x = net.Concat(*[x] * 7, axis=0)
        return x

    def wide_values(net):
        return net.MatMul(
            net.Softmax(net.MatMul(net.input(1, 2, 5, 8), net.input(1, 2, 8, 6))), net.input(1, 2, 6, 40_001)
        )

    for case in (nested, wide_values):
        check(*build(case), backend)


def with_awkward_names(content):
    """Returns the model, and the new name for each old one."""
    model = onnx.load_from_string(content)

    def rename(name):
        return name and f'*/ "}}; }}\n#error %r1 $ {{0}} \\ é \0 {name}'

    for port in [*model.graph.input, *model.graph.output]:
        for axis in port.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.dim_param = rename(axis.dim_param)
    for node in model.graph.node:
        node.name, node.input[:], node.output[:] = "node", map(rename, [*node.input]), map(rename, [*node.output])
    for named in [model.graph, *model.graph.input, *model.graph.output, *model.graph.initializer, *model.graph.node]:
        named.name = rename(named.name)
    return model.SerializeToString(), rename


@on_each_gpu
def test_names_never_reach_a_kernel(backend, cache):
    """An entry of the cache is named for its kernel's source."""
    model, feeds = build(lambda net: [OTHERS["gathers"](net)[2], net.Softmax(net.given(net.normal(2, 5), ["n", 5]))])
    check(model, feeds, backend)
    plain, (model, rename) = set(cache.glob("kernels/*")), with_awkward_names(model)
    check(model, {rename(name): array for name, array in feeds.items()}, backend)
    assert set(cache.glob("kernels/*")) == plain != set()


def test_names_never_reach_ptx(cache):
    def written(model, feeds):
        with pytest.raises(corten.BackendError, match="only writes kernels"):
            corten.load(model, "ptx:90", precision="f16").run(feeds)
        return {path.read_text() for path in cache.glob("ptx/*")}

    net = Net()
    model = net.finish(encoder(net))
    plain, (model, rename) = written(model, net.feeds), with_awkward_names(model)
    assert written(model, {rename(name): array for name, array in net.feeds.items()}) == plain != set()

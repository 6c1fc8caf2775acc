"""PyG's layers after covey.pyg.take_over, against PyG's plain path."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import covey

with warnings.catch_warnings(action="ignore"):
    torch_geometric = pytest.importorskip("torch_geometric")  # It cannot load on torch 2.16.
    from torch_geometric import nn as pyg
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

NODES, RELATIONS = 11, 5
NODE_COUNTS = {"paper": 7, "author": 4, "venue": 0}
EDGE_TYPES = [
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("venue", "prints", "paper"),
    ("paper", "names", "author"),
]


def outcome(layer, arguments):
    """The results, and the gradients of all floats."""
    arguments = tree_map_only(
        torch.Tensor,
        lambda x: x.clone().requires_grad_() if x.is_floating_point() else x,
        arguments,
    )
    results = layer(*arguments)
    leaves = [x for x in (*tree_leaves(arguments), *layer.parameters()) if x is not None]
    loss = sum(x.sin().sum() for x in tree_leaves(results))
    needed = [x for x in leaves if x.requires_grad]
    return results, torch.autograd.grad(loss, needed, materialize_grads=True)


def prepared(layer, arguments, device):
    """In float64, and with no parameter left at a value that would hide a mistake."""
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    moved = tree_map_only(
        torch.Tensor,
        lambda x: x.to(device, torch.float64 if x.is_floating_point() else None),
        arguments,
    )
    return layer.to(device, torch.float64), moved


def assert_same_as_plain(layer, *arguments, device="cpu"):
    layer, arguments = prepared(layer, arguments, device)
    wanted = outcome(layer, arguments)
    assert_close(outcome(covey.pyg.take_over(layer), arguments), wanted)


def relational_graph(edges=60, sources=NODES):
    """Relation 2 has no edge, and the last node gets none."""
    types = torch.tensor([0, 1, 3, 4])[torch.randint(4, (edges,))]
    return torch.stack(
        [torch.randint(sources, (edges,)), torch.randint(NODES - 1, (edges,))]
    ), types


def typed_graph():
    features = {kind: torch.randn(count, 8) for kind, count in NODE_COUNTS.items()}
    edges = {
        kind: torch.stack([torch.randint(NODE_COUNTS[kind[end]], (9,)) for end in (0, 2)])
        if NODE_COUNTS[kind[0]]
        else torch.empty(2, 0, dtype=torch.int64)
        for kind in EDGE_TYPES
    }
    return features, edges


def examples():
    features, edges = typed_graph()
    return {
        "HeteroLinear": (pyg.HeteroLinear(8, 6, 4), (torch.randn(9, 8), torch.randint(4, (9,)))),
        "HeteroDictLinear": (pyg.HeteroDictLinear(8, 6, list(features)), (features,)),
        "RGCNConv": (pyg.RGCNConv(8, 6, RELATIONS), (torch.randn(NODES, 8), *relational_graph())),
        "HGTConv": (pyg.HGTConv(8, 8, (list(features), EDGE_TYPES), heads=2), (features, edges)),
    }


each_layer = pytest.mark.parametrize("name", list(examples()))


@pytest.mark.parametrize("rows", [0, 1, 40])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_hetero_linear(device, rows, is_sorted, bias):
    types = torch.tensor([1, 2, 4])[torch.randint(3, (rows,))]
    layer = pyg.HeteroLinear(7, 3, 6, is_sorted, bias=bias)
    assert_same_as_plain(
        layer, torch.randn(rows, 7), types.sort()[0] if is_sorted else types, device=device
    )


@pytest.mark.parametrize("bias", [False, True])
def test_hetero_dict_linear_with_keys_in_another_order(device, bias):
    layer = pyg.HeteroDictLinear({"a": 3, "b": 5, "absent": 2, "c": 5, "d": 4}, 6, bias=bias)
    shapes = {"c": (9, 5), "unknown": (1, 1), "b": (2, 4, 5), "d": (4,), "a": (0, 3)}
    assert_same_as_plain(layer, {key: torch.randn(x) for key, x in shapes.items()}, device=device)


def test_pruned_or_wrapped_members_and_sparse_features_take_their_own_calls():
    layer = pyg.HeteroDictLinear(4, 3, ["pruned", "wrapped", "sparse", "plain"])
    layer.lins["wrapped"].forward = torch.neg
    prune.l1_unstructured(layer.lins["pruned"], "weight", 0.5)
    features = {key: torch.randn(5, 4) for key in layer.lins}
    features["sparse"] = features["sparse"].to_sparse()
    covey.pyg.take_over(layer).lins["pruned"].weight_orig.data *= 2
    found = layer(features)
    assert_close(found, {key: lin(features[key]) for key, lin in layer.lins.items()})


@pytest.mark.filterwarnings("ignore:The usage of")
@pytest.mark.parametrize("aggr", ["mean", "sum", "add", "max", "min"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_bases": 2},
        {"num_blocks": 2},
        {"root_weight": False, "bias": False},
        {"flow": "target_to_source"},
    ],
    ids=str,
)
def test_rgcn(device, aggr, options):
    layer = pyg.RGCNConv(8, 6, RELATIONS, aggr=aggr, **options)
    assert_same_as_plain(layer, torch.randn(NODES, 8), *relational_graph(), device=device)


@pytest.mark.parametrize("edges", [0, 1, 2000])
@pytest.mark.parametrize("options", [{}, {"num_blocks": 2}], ids=str)
def test_rgcn_between_two_sets_of_nodes(device, edges, options):
    layer = pyg.RGCNConv((8, 3), 6, RELATIONS, **options)
    features = torch.randn(20, 8), torch.randn(NODES, 3)
    assert_same_as_plain(layer, features, *relational_graph(edges, 20), device=device)


@pytest.mark.parametrize("x", [None, torch.arange(NODES).flip(0)])
def test_rgcn_without_features(x):
    assert_same_as_plain(pyg.RGCNConv(NODES, 6, RELATIONS), x, *relational_graph())


def test_rgcn_takes_an_edge_index_object_and_int32():
    layer, (x, edges, types) = examples()["RGCNConv"]
    wanted = layer(x, edges, types)
    covey.pyg.take_over(layer)
    assert_close(layer(x, torch_geometric.EdgeIndex(edges), types), wanted)
    assert_close(layer(x, edges.int(), types.int()), wanted)


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("left_out", [None, EDGE_TYPES[1]])
def test_hgt(device, heads, left_out):
    features, edges = typed_graph()
    edges.pop(left_out, None)
    layer = pyg.HGTConv(8, 8, (list(features), EDGE_TYPES), heads=heads)
    assert_same_as_plain(layer, features, edges, device=device)


def test_rgcn_applies_an_explainers_mask_to_its_edges():
    layer, (x, edges, types) = pyg.RGCNConv(8, 6, RELATIONS, aggr="sum"), examples()["RGCNConv"][1]
    kept = torch.rand(len(types)) < 0.5
    wanted = layer(x, edges[:, kept], types[kept])
    set_masks(covey.pyg.take_over(layer), kept.float(), edges, apply_sigmoid=False)
    assert_close(layer(x, edges, types), wanted)
    clear_masks(layer)
    assert_close(layer(x, edges[:, kept], types[kept]), wanted)


def test_hgt_does_not_depend_on_the_order_of_the_edge_types():
    layer, (features, edges) = examples()["HGTConv"]
    wanted = layer(features, edges)
    assert_close(covey.pyg.take_over(layer)(features, dict(reversed(edges.items()))), wanted)


@each_layer
def test_the_typed_products_reach_covey(name):
    layer, arguments = examples()[name]
    with FlopCounterMode(display=False) as counter:
        covey.pyg.take_over(layer)(*arguments)
    counts = {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}
    assert counts.pop("aten.mm", 0) == (2 * NODES * 8 * 6 if name == "RGCNConv" else 0)  # The root.
    assert counts
    assert counts.keys() <= {"covey.gemm", "covey.grouped_mm"}


@each_layer
@pytest.mark.parametrize("way", ["autocast", "bfloat16"])
def test_results_have_pygs_dtype(device, name, way):
    layer, arguments = prepared(*examples()[name], device)
    exact = tree_leaves(layer(*arguments))
    dtype = torch.bfloat16 if way == "bfloat16" else torch.float32
    arguments = tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, arguments
    )
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        theirs = tree_leaves(layer.to(dtype)(*arguments))
        ours = tree_leaves(covey.pyg.take_over(layer)(*arguments))
    for found, plain, wanted in zip(ours, theirs, exact, strict=True):
        assert found.dtype == plain.dtype
        assert (found - wanted).norm() <= 2 * (plain - wanted).norm()


def test_lazy_layers_get_their_sizes_at_the_first_call():
    features, edges = typed_graph()
    features["venue"] = torch.ones(1, 8)  # PyG takes the size from the first row.
    for make, arguments in (
        (lambda width: pyg.HGTConv(width, 8, (list(features), EDGE_TYPES)), (features, edges)),
        (lambda width: pyg.HeteroLinear(width, 6, 4), examples()["HeteroLinear"][1]),
    ):
        layer, plain = make(-1), make(8)
        found = covey.pyg.take_over(layer)(*arguments)
        plain.load_state_dict(layer.state_dict())
        assert_close(found, plain(*arguments))


@each_layer
def test_a_layer_keeps_its_state_and_its_name_and_can_be_copied(name):
    layer, arguments = examples()[name]
    state, text = copy.deepcopy(layer.state_dict()), repr(layer)
    covey.pyg.take_over(covey.pyg.take_over(layer))
    assert_close(layer.state_dict(), state)
    assert repr(layer) == text
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert type(other) is type(layer)
        assert_close(other(*arguments), layer(*arguments))


@each_layer
@pytest.mark.usefixtures("_compile_afresh")
def test_a_layer_compiles_as_one_graph(name):
    layer, arguments = examples()[name]
    wanted = layer(*arguments)
    compiled = torch.compile(covey.pyg.take_over(layer), fullgraph=True, backend="eager")
    assert_close(compiled(*arguments), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["HeteroLinear", "RGCNConv"])
def test_a_replay_follows_new_types(name):
    layer, arguments = prepared(*examples()[name], "cuda")
    ours, graph = covey.pyg.take_over(copy.deepcopy(layer)), torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(*arguments)
        with torch.cuda.graph(graph):
            found = ours(*arguments)
    arguments[-1].random_(4)
    graph.replay()
    assert_close(found, layer(*arguments))


def bad_call(fault, device):
    name = "HeteroLinear" if "type_vec" in fault else "RGCNConv"
    layer, arguments = prepared(*examples()[name], device)
    if fault == "a target node is outside 0 to 10":
        arguments[1][1, 3] = NODES
    elif fault == "is_sorted is set, but type_vec falls":
        layer.is_sorted = True
    else:
        arguments[-1][3] = -1 if name == "RGCNConv" else 4
    return covey.pyg.take_over(layer)(*arguments)


each_fault = pytest.mark.parametrize(
    "fault",
    [
        "type_vec is outside 0 to 3",
        "is_sorted is set, but type_vec falls",
        "edge_type is outside 0 to 4",
        "a target node is outside 0 to 10",
    ],
)


@each_fault
def test_the_cpu_refuses_bad_indices(fault):
    with pytest.raises(ValueError, match=fault):
        bad_call(fault, "cpu")


@pytest.mark.gpu
@each_fault
def test_bad_indices_on_a_gpu_give_nan_and_a_later_error(fault):
    assert bad_call(fault, "cuda").isnan().any()
    with pytest.raises(ValueError, match="offs"):
        covey.check_errors()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda edges, types: (edges, types[1:]), ValueError, r"edge_type has shape \[59\]"),
        (lambda edges, types: (edges, types.float()), TypeError, "edge_type has dtype"),
        (lambda edges, types: (edges, None), TypeError, "edge_type is None"),
        (lambda edges, types: (edges.T, types), ValueError, r"\[60, 2\]; it must be \[2, edges\]"),
        (lambda edges, types: (edges.float(), types), TypeError, "edge_index has dtype"),
    ],
)
def test_bad_arguments(change, kind, message):
    layer, (x, *graph) = examples()["RGCNConv"]
    with pytest.raises(kind, match=message):
        covey.pyg.take_over(layer)(x, *change(*graph))


@pytest.mark.parametrize("name", ["HeteroLinear", "RGCNConv"])
@pytest.mark.parametrize("change", [lambda x: x[:, 1:], lambda x: x[:, None]])
def test_features_of_another_shape_are_refused_by_name(name, change):
    layer, (x, *rest) = examples()[name]
    with pytest.raises(ValueError, match=rf"x has shape .*; it must be \[nodes, {x.shape[1]}\]"):
        covey.pyg.take_over(layer)(change(x), *rest)


def test_what_take_over_refuses_is_left_as_it_was():
    with pytest.raises(TypeError, match="not list"):
        covey.pyg.take_over([])
    with pytest.raises(ValueError, match="FastRGCNConv has none of PyG's HeteroLinear"):
        covey.pyg.take_over(pyg.FastRGCNConv(4, 4, 2))
    layers = {"first": pyg.HeteroLinear(4, 4, 2), "second": pyg.RGCNConv(4, 4, 2, aggr="mul")}
    with pytest.raises(NotImplementedError, match="second aggregates with MulAggregation"):
        covey.pyg.take_over(torch.nn.ModuleDict(layers))
    assert type(layers["first"]) is pyg.HeteroLinear

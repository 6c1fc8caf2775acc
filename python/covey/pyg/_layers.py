"""Subclasses of PyG's layers that add no state, so that a layer can change its class in place."""

from typing import Any

import torch
import torch_geometric.nn as plain
from torch import Tensor
from torch_geometric import EdgeIndex

from covey._gemm import gemm, grouped_mm
from covey._torch.offsets import checked
from covey.pyg._offsets import check_indices, ends_of, outside

# These give 0 where there is no edge, so such pairs of a relation and a node can be left out.
_AGGREGATIONS = (
    plain.SumAggregation,
    plain.MeanAggregation,
    plain.MinAggregation,
    plain.MaxAggregation,
)


class HeteroLinear(plain.HeteroLinear):
    def forward(self, x: Tensor, type_vec: Tensor) -> Tensor:
        _check_features(x, self.weight.shape[1])
        check_indices("type_vec", type_vec, x.shape[:1])
        types = type_vec.to(x.device)
        faults = outside("type_vec", types, self.num_types)
        if self.is_sorted:
            faults["is_sorted is set, but type_vec falls"] = types[1:] < types[:-1]
        else:
            types, order = types.sort(stable=True)
            x = x.index_select(0, order)
        offsets = checked(ends_of(types, self.num_types), faults)
        # Under autocast, too, PyG's result has the dtype of x.
        out = grouped_mm(x, self.weight, offsets, self.bias).to(x.dtype)
        return out if self.is_sorted else out.index_select(0, _inverse(order))


class HeteroDictLinear(plain.HeteroDictLinear):
    def forward(self, x_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        given = {key: (x_dict[key], lin) for key, lin in self.lins.items() if key in x_dict}
        bare = {key: pair for key, pair in given.items() if _is_bare_product(*pair)}
        rows = [x if x.ndim == 2 else x.reshape(-1, x.shape[-1]) for x, _ in bare.values()]
        layers = [lin for _, lin in bare.values()]
        results = gemm(rows, [x.weight.T for x in layers], bias=[x.bias for x in layers])
        found = {
            key: out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])
            for (key, (x, _)), out in zip(bare.items(), results, strict=True)
        }
        return {key: found[key] if key in found else lin(x) for key, (x, lin) in given.items()}


class RGCNConv(plain.RGCNConv):
    """Aggregates for each pair of a relation and a target node, and only then multiplies.

    So a mean or a maximum is that of one relation's edges, as in PyG's loop over the relations.
    """

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Any:
        sources, targets = x if isinstance(x, tuple) else (x, x)
        has_features = sources is not None and sources.is_floating_point()
        if not (has_features and isinstance(edge_index, Tensor)):
            return super().forward(x, edge_index, edge_type)
        edges = edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index
        _check_features(sources, self.in_channels_l)
        if edges.ndim != 2 or len(edges) != 2:
            raise ValueError(f"edge_index has shape {list(edges.shape)}; it must be [2, edges]")
        check_indices("edge_index", edges, edges.shape)
        if edge_type is None:
            raise TypeError("edge_type is None, but a dense edge_index needs it")
        check_indices("edge_type", edge_type, edges.shape[1:])
        edge_type = edge_type.to(edges.device)

        direction = 1 if self.flow == "source_to_target" else -1
        starts, ends = edges.long().unbind()[::direction]
        pair_of_edge, nodes, offsets = _pairs(edge_type, ends, self.num_relations, len(targets))
        aggregated = self.propagate(
            torch.stack((starts, pair_of_edge)[::direction]),
            x=sources,
            edge_type_ptr=None,
            size=(len(sources), len(nodes))[::direction],
        )
        messages = self._multiply(aggregated, offsets)

        dtype = torch.promote_types(torch.get_default_dtype(), messages.dtype)  # As in PyG.
        out = messages.new_zeros(len(targets), self.out_channels, dtype=dtype)
        out = out.index_add_(0, nodes, messages.to(dtype))
        if self.root is not None:
            out = out + targets @ self.root
        return out if self.bias is None else out + self.bias

    def _multiply(self, rows: Tensor, offsets: Tensor) -> Tensor:
        weight = self.weight
        if self.num_bases is not None:
            weight = (self.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
        if self.num_blocks is None:
            return grouped_mm(rows, weight, offsets)
        # Each block of each relation is a group. Spare rows are 0, so they may join the next one.
        blocks = self.num_blocks
        firsts = len(rows) * torch.arange(blocks, device=rows.device)
        out = grouped_mm(
            rows.view(len(rows), blocks, weight.shape[2]).transpose(0, 1).flatten(0, 1),
            weight.transpose(0, 1).flatten(0, 1),
            (firsts[:, None] + offsets).flatten(),
        )
        return out.view(blocks, len(rows), out.shape[1]).transpose(0, 1).flatten(1)


class HGTConv(plain.HGTConv):
    def _construct_src_node_feat(
        self, k_dict: dict[str, Tensor], v_dict: dict[str, Tensor], edge_index_dict: dict[Any, Any]
    ) -> tuple[Tensor, Tensor, dict[Any, int]]:
        """Makes the types on the device, and in the rising order that k_rel and v_rel expect."""
        present = sorted(edge_index_dict, key=self.edge_types_map.__getitem__)
        device = self.k_rel.weight.device
        firsts, runs, rows = {}, [], 0
        for edge_type in present:
            firsts[edge_type], count = rows, len(k_dict[edge_type[0]])
            runs.append(torch.full((count,), self.edge_types_map[edge_type], device=device))
            rows += count
        heads = torch.arange(self.heads, device=device)
        types = (len(self.edge_types) * heads[:, None] + torch.cat(runs)).flatten()

        def related(layer: Any, features: dict[str, Tensor]) -> Any:
            by_head = torch.cat([features[source].transpose(0, 1) for source, _, _ in present], 1)
            return layer(by_head.flatten(0, 1), types).view(by_head.shape).transpose(0, 1)

        return related(self.k_rel, k_dict), related(self.v_rel, v_dict), firsts


_REPLACEMENTS = {x.__base__: x for x in (HeteroLinear, HeteroDictLinear, RGCNConv, HGTConv)}


def replace_classes(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    known = {*_REPLACEMENTS, *_REPLACEMENTS.values()}
    layers = {name or "the model": x for name, x in model.named_modules() if type(x) in known}
    if not layers:
        names = ", ".join(x.__name__ for x in _REPLACEMENTS.values())
        raise ValueError(f"the {type(model).__name__} has none of PyG's {names}")
    for name, layer in layers.items():
        if isinstance(layer, plain.RGCNConv) and type(layer.aggr_module) not in _AGGREGATIONS:
            raise NotImplementedError(
                f"{name} aggregates with {layer.aggr_module}, but covey's RGCNConv takes only sum, "
                "mean, min and max; pass the model's other layers one by one"
            )
    for layer in layers.values():
        layer.__class__ = _REPLACEMENTS.get(type(layer), type(layer))


def _check_features(x: Tensor, channels: int) -> None:
    if x.ndim != 2 or x.shape[1] != channels:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [nodes, {channels}]")


def _inverse(order: Tensor) -> Tensor:
    places = torch.arange(len(order), device=order.device)
    return torch.empty_like(order).scatter_(0, order, places)


def _is_bare_product(x: Tensor, lin: Any) -> bool:
    """A hook or a wrapper, as of pruning or an adapter, has to be called. Sparse x is torch's."""
    hooks = lin._forward_pre_hooks, lin._forward_hooks, lin._backward_pre_hooks, lin._backward_hooks
    is_wrapped = type(lin) is not plain.Linear or "forward" in vars(lin)
    return not is_wrapped and not any(hooks) and x.layout == torch.strided


def _pairs(types: Tensor, ends: Tensor, relations: int, nodes: int) -> tuple[Tensor, ...]:
    """Numbers the pairs of a relation and a target node that have an edge, by relation.

    Returns each edge's pair, each pair's node, and each relation's last offset. Only the device
    knows how many pairs there are, so spare ones follow. Their nodes differ, lest sums contend.
    """
    faults = outside("edge_type", types, relations) | outside("a target node", ends, nodes)
    keys = (types.long() * nodes + ends).clamp_(0, relations * nodes - 1)
    sorted_keys, order = keys.sort()
    sorted_pairs = (sorted_keys.diff(prepend=sorted_keys[:1]) != 0).cumsum(0)
    spare = relations * nodes + torch.arange(min(len(keys), relations * nodes), device=keys.device)
    last_keys = nodes * torch.arange(1, relations + 1, device=keys.device)
    pair_keys = spare.scatter_(0, sorted_pairs, sorted_keys)
    offsets = checked(torch.searchsorted(pair_keys, last_keys), faults)
    return torch.empty_like(order).scatter_(0, order, sorted_pairs), pair_keys % nodes, offsets

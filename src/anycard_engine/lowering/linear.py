"""The quantization method of a lowered linear layer or LM head.

It takes the checkpoint's whole tensors in any order, and keeps this rank's part of them.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from anycard.checkpoint.weight_layout import WeightLayout
from anycard.errors import AnycardError
from anycard.plan import layer_plans, linear
from anycard.plan.card_kernels import CardKernels
from anycard.plan.kernel_timings import Shape
from anycard.plan.model_plan import Device, LayerPlan
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import packed
from anycard_engine.lowering import kernel_choice, weight_loaders
from anycard_engine.lowering.autotuned import winner
from anycard_engine.lowering.lowered_gemm import LoweredGemm, packed_matrices

ShardId = str | int | tuple[int, ...] | None
WRONG_CONFIG = "Check that config.json belongs to these weights."


class LoweredLinearMethod(LinearMethodBase, weight_loaders.Lowered):  # type: ignore[misc]
    def __init__(
        self, matrices: Sequence[tuple[str, WeightLayout]], dtypes: Mapping[str, torch.dtype]
    ) -> None:
        """`matrices` are the checkpoint's, by name; `dtypes` are their tensors', by suffix."""
        self._matrices = matrices
        self._dtypes = dtypes
        self._arrived: dict[ShardId, dict[str, Tensor]] = defaultdict(dict)
        self._written: set[int] = set()  # Indices into `_parts`.
        self._whole: packed.Linear | None = None  # On our CPU kernel, all segments in one call.
        self._bias: Tensor | None = None  # The layer's own, which each segment has a part of.

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        layer.input_size_per_partition = input_size_per_partition
        layer.output_size_per_partition = sum(output_partition_sizes)
        self._offsets = [0, *accumulate(output_partition_sizes)]
        self._parts = [
            linear.Part(*matrix, rows)
            for matrix, rows in zip(
                self._matrix_of_each_output(layer), output_partition_sizes, strict=True
            )
        ]
        ranks = input_size // input_size_per_partition
        self.plan = linear.plan(
            self._parts,
            self.kernels(params_dtype),
            column_rank=layer.tp_rank if ranks > 1 else 0,
            column_ranks=ranks,
            accepts=lambda gemm: kernel_choice.accepts(gemm, params_dtype),
            winner=lambda matrix, shard: winner(Shape.of(matrix, shard), params_dtype),
        )
        layer.products = nn.ModuleList()
        segments = []
        for segment in self.plan.runs:
            lowered = LoweredGemm(segment.gemm, params_dtype, segment.stored.gathered_columns)
            layer.products.append(lowered)
            segments.append(replace(segment, gemm=lowered.gemm))  # vLLM may pick another kernel.
        self.plan = replace(self.plan, runs=tuple(segments))
        self._placeholders = weight_loaders.open_all(
            layer, self._dtypes, lambda *a, **k: self._take(layer, *a, **k)
        )

    def kernels(self, dtype: torch.dtype) -> CardKernels:
        return kernel_choice.card().for_dtype(dtype)

    def _matrix_of_each_output(self, layer: Any) -> list[tuple[str, WeightLayout]]:
        """The checkpoint's matrix for each output partition. Several may come from one matrix."""
        sizes = getattr(layer, "output_sizes", None) or [layer.output_size]
        if len(self._matrices) in (1, len(sizes)):
            return list(self._matrices) * (len(sizes) // len(self._matrices))
        ends = list(accumulate(stored.rows for _, stored in self._matrices))
        last = len(ends) - 1
        return [self._matrices[min(bisect_left(ends, end), last)] for end in accumulate(sizes)]

    def _take(
        self, layer: Any, suffix: str, _param: Tensor, tensor: Tensor, shard_id: ShardId = None
    ) -> None:
        """The weight loader. It holds a matrix's tensors until all have come, and then lowers it."""
        outputs = self._outputs(layer, shard_id)
        part = self._parts[outputs[0]]
        if suffix not in part.stored.tensors or self._written.intersection(outputs):
            raise AnycardError(f"nothing takes {part.name}.{suffix}", WRONG_CONFIG)
        arrived = self._arrived[shard_id]
        arrived[suffix] = weight_loaders.held(tensor)
        if arrived.keys() != part.stored.tensors:
            return
        source = StoredMatrix(part.name, part.stored, self._arrived.pop(shard_id))
        rows = self._own_rows(layer, source, shard_id, outputs)
        output = 0
        for segment, lowered in zip(self.plan.runs, layer.products, strict=True):
            first = self._offsets[output]
            for index in range(output, output + len(segment.parts)):
                if index in outputs:
                    start, stop = self._offsets[index : index + 2]
                    lowered.write(source, rows[start:stop], start - first)
            output += len(segment.parts)
        self._written.update(outputs)

    def _outputs(self, layer: Any, shard_id: ShardId) -> list[int]:
        """The output partitions that a tensor with this shard id fills."""
        if shard_id is None:
            return list(range(len(self._parts)))
        ids = shard_id if isinstance(shard_id, tuple) else (shard_id,)
        return [layer.shard_ids.index(one) for one in ids]

    def _own_rows(
        self, layer: Any, source: StoredMatrix, shard_id: ShardId, outputs: list[int]
    ) -> Tensor:
        """For each of this rank's out features, its row in `source`, or -1 for padding.

        Each kind of layer shards in its own way. So we give its weight loader a vector of row
        numbers, and see which ones it keeps.
        """
        own = sum(self._parts[index].rows for index in outputs)
        is_head = hasattr(layer, "org_vocab_size")
        has_all_rows = isinstance(layer, RowParallelLinear) or layer.tp_size == 1
        if is_head:
            fits = source.rows == layer.org_vocab_size
        elif has_all_rows:
            fits = source.rows == own
        else:
            fits = own <= source.rows <= own * layer.tp_size
        if not fits:
            raise AnycardError(
                f"{source.name} has {source.rows} outputs, which do not fit its layer", WRONG_CONFIG
            )
        if isinstance(layer, RowParallelLinear):
            return torch.arange(own, device="cpu")
        # Counted from 1, since the loader of a head fills its padding with 0.
        numbers = torch.arange(1, source.rows + 1, device="cpu")
        rows: Any = nn.Parameter(numbers.new_zeros(self._offsets[-1]), requires_grad=False)
        rows.output_dim = 0
        if isinstance(shard_id, tuple):
            pieces = numbers.tensor_split(list(accumulate(layer.output_sizes[i] for i in shard_id)))
            for one, piece in zip(shard_id, pieces, strict=False):
                layer.weight_loader(rows, piece, one)
        elif shard_id is None:
            layer.weight_loader(rows, numbers)
        else:
            layer.weight_loader(rows, numbers, shard_id)
        return torch.sub(rows.data, 1)

    def matrix_names(self) -> list[str]:
        return [name for name, _ in self._matrices]

    def missing(self) -> list[str]:
        arrived = {suffix for tensors in self._arrived.values() for suffix in tensors}
        return [
            f"{part.name}.{min(part.stored.tensors - arrived or part.stored.tensors)}"
            for index, part in enumerate(self._parts)
            if index not in self._written and part.rows
        ]

    def layer_plans(self, name: str, device: Device) -> list[LayerPlan]:
        return list(layer_plans.of_linear(name, self.plan, device))

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A tied head is the embedding, whatever else the checkpoint holds."""
        for name in ("products", *self._placeholders):
            delattr(layer, name)
        layer.tied_tensors = {f"{p.name}.{s}" for p in self._parts for s in p.stored.tensors}
        layer.quant_method = UnquantizedEmbeddingMethod()
        return layer.quant_method.tie_weights(layer, embed_tokens)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self._placeholders:
            return
        self.require_filled()
        for name in self._placeholders:
            delattr(layer, name)
        self._placeholders = []
        # MLA and LoRA find a layer's device through this name. It has one element, because the
        # prefetch offloader insists on pinned memory, and an empty tensor is never pinned.
        device = layer.products[0].words.device
        layer.qweight = nn.Parameter(
            torch.zeros(1, dtype=torch.int32, device=device), requires_grad=False
        )
        if isinstance(layer, VocabParallelEmbedding):
            weight_loaders.show_type_to_lora(layer, device)
        self._bias = getattr(layer, "bias", None)
        sizes = [segment.gemm.shard.rows for segment in self.plan.runs]
        biases = [None] * len(sizes) if self._bias is None else self._bias.data.split(sizes)
        for lowered, own_bias in zip(layer.products, biases, strict=True):
            lowered.finish(own_bias)
        if not self.plan.all_gather and (matrices := packed_matrices(layer.products)):
            self._whole = packed.Linear(matrices)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._whole:
            return self._whole(x) if bias is None else self._whole(x).add_(bias)
        flat = x.reshape(-1, x.shape[-1])
        gathered = (
            tensor_model_parallel_all_gather(flat.contiguous()) if self.plan.all_gather else flat
        )
        # Each segment holds its part of the layer's own bias, laid out for its kernel.
        is_own = bias is not None and bias is self._bias
        outs = [lowered(gathered, is_own) for lowered in layer.products]
        out = outs[0] if len(outs) == 1 else torch.cat(outs, 1)
        if bias is not None and not is_own:
            out = out + bias
        return out.view(*x.shape[:-1], out.shape[1])

"""vLLM's recurrent layers without their weights or kernels.

vLLM's own code gives their shapes and specs, and cuts a page into states. Each rank's share of the
model's state follows how vLLM shards the weights.
"""

from types import SimpleNamespace
from unittest import mock

import torch
from vllm.model_executor.layers.mamba import mamba_mixer2, mamba_utils, short_conv
from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn, qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.linear import base as linear

from tests.vllm.backends import true_values

HISTORY = 3
"""The inputs that a convolution of 4 keeps."""


class Recurrent:
    """`PIECES` are the convolution's, each as the model's heads and their channels."""

    PIECES, HEADS, SIZES = (), 0, ()

    def __new__(cls, *_):
        return object.__new__(cls)

    def __init__(self, config, layer, rank):
        torch.nn.Module.__init__(self)
        self.layer, self.rank = layer, rank
        self.tp_size = config.parallel_config.tensor_parallel_size
        self.model_config, self.cache_config = config.model_config, config.cache_config
        self.num_spec = config.num_speculative_tokens
        vars(self).update(self.SIZES)

    def get_state_shape(self):
        sized = {"get_tensor_model_parallel_world_size": lambda: self.tp_size}
        with mock.patch.dict(super().get_state_shape.__globals__, sized):
            return super().get_state_shape()

    def _share(self, total):
        """With more ranks than heads, neighbours hold the same one."""
        first = self.rank * total // self.tp_size
        return range(first, first + max(total // self.tp_size, 1))

    def _states(self, block):
        """A block's states, with only the history of the convolution."""
        states = [state[block] for state in self.kv_cache]
        if self.PIECES:
            states[0] = (states[0].T if mamba_utils.is_conv_state_dim_first() else states[0])[
                :HISTORY
            ]
        return states

    def _true_states(self, seed):
        seeds, states = seed + torch.arange(HISTORY), []
        if self.PIECES:
            pieces = [
                true_values(seeds, self.layer, part, self._share(heads), channels).flatten(1)
                for part, (heads, channels) in enumerate(self.PIECES)
            ]
            states.append(torch.cat(pieces, 1))
        for part, state in enumerate(self.kv_cache[len(states) :], 3):
            heads, channels = self._share(self.HEADS), state[0, 0].numel()
            states.append(true_values(seeds[:1], self.layer, part, heads, channels))
        return states

    def _write(self, view, block, seed):
        view[block] = 99  # Also where the drafts go.
        for ours, values in zip(self._states(block), self._true_states(seed), strict=True):
            ours.copy_(values.view(ours.shape))

    def forward(self, view, step):
        """Go on from the block of the last token, in that of the step's end.

        A block that vLLM puts before that one is for a checkpoint.
        """
        before, after = (step.table[(at - 1) // step.size] for at in (step.start or 1, step.end))
        true = zip(self._states(before), self._true_states(step.seeds[step.start - 1]), strict=True)
        right = all(torch.equal(ours.float().flatten(), it.float().flatten()) for ours, it in true)
        whole = (step.stop - 1) // step.size
        if whole * step.size > step.start and step.table[whole - 1] not in (0, before):
            self._write(view, step.table[whole - 1], step.seeds[whole * step.size - 1])
        self._write(view, after, step.seeds[step.stop - 1])
        return right or not step.start


class Mamba2(Recurrent, mamba_mixer2.MambaMixer2):
    GROUPS, HEADS = 4, 8

    def __init__(self, *place):
        self.SIZES = {"num_heads": 8, "head_dim": 4, "intermediate_size": 32, "ssm_state_size": 6}
        super().__init__(*place)
        self.PIECES = (8, 4), (self.GROUPS, 6), (self.GROUPS, 6)
        self.use_replayssm, self.conv_kernel_size = False, 4
        self.n_groups = max(self.GROUPS, self.tp_size)
        self.model_n_groups, self.norm = self.GROUPS, SimpleNamespace(n_groups=self.GROUPS)


class OneGroupMamba2(Mamba2):
    GROUPS = 1


class ScaledMamba2(Mamba2):
    """As with an 8-bit state: a third tensor has scales, and vLLM does not say how it shards."""

    def get_state_shape(self):
        conv, temporal = super().get_state_shape()
        return conv, temporal, temporal[:2]

    def get_state_dtype(self):
        return torch.bfloat16, torch.int8, torch.float32


class DeltaNet(Recurrent, qwen_gdn_linear_attn.QwenGatedDeltaNetAttention):
    PIECES, HEADS = ((4, 4), (4, 4), (8, 6)), 8
    SIZES = (
        *(("num_k_heads", 4), ("head_k_dim", 4), ("num_v_heads", 8), ("head_v_dim", 6)),
        ("conv_kernel_size", 4),
    )


class Kda(Recurrent, kimi_gdn_linear_attn.KimiGatedDeltaNetAttention):
    PIECES, HEADS = ((8, 4),) * 3, 8
    SIZES = ("num_heads", 8), ("head_dim", 4), ("conv_size", 4)


class Linear(Recurrent, linear.LinearAttention):
    HEADS, SIZES = 8, (("num_heads", 8), ("head_dim", 4))


class ShortConv(Recurrent, short_conv.ShortConv):
    PIECES, SIZES = ((64, 1),), (("conv_dim", 64), ("L_cache", 4))


class WholeConv(ShortConv):
    """Every rank has all of it, as with Qwen4's convolution of n-grams."""

    is_kv_cache_tp_replicated = True

    def __init__(self, config, layer, rank):
        super().__init__(config, layer, 0)
        self.tp_size = 1


def hybrid(kind, every=4):
    """Layers for an `Engine`, of which one in `every` is attention."""

    def layers(config, layer, rank, attention):
        if (layer + 1) % every:
            return {f"model.layers.{layer}.mixer": kind(config, layer, rank)}
        return attention

    return layers

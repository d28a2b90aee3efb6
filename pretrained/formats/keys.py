"""Maps parameter names and axes to those of a PyTorch state dict, in both directions."""

import dataclasses
import re
from collections.abc import Mapping

import einops
import numpy as np

from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.rcnn import DetectorSpec
from swin_jax.models.parameters import Params
from swin_jax.pretrained.formats.base import Tensors

PATCH_KERNEL = "backbone.embed.proj.kernel"
ABSOLUTE_POSITION = "backbone.embed.position"

# A parameter name's suffix, its axes, PyTorch's axes, and the lengths that the shapes do not give.
AxisRule = tuple[str, str, str, dict[str, int]]
_AXIS_RULES: list[AxisRule] = [
    ("embed.proj.kernel", "(y x rgb) o", "o rgb y x", {"rgb": 3}),
    ("embed.position", "t c", "1 t c", {}),
    ("mix.kernel", "i o", "o i 1", {}),
    ("logit_scale", "h", "h 1 1", {}),
    ("fcs.0.kernel", "(y x c) o", "o (c y x)", {"y": 7, "x": 7}),
    ("enlarge.kernel", "y x i o", "i o y x", {}),
    ("kernel", "... i o", "o i ...", {}),
    ("", "...", "...", {}),
]

# The official code's names, which the other libraries modify.
OFFICIAL_BLOCK_MODULES = {
    "norm1": "norm1",
    "attention": "attn",
    "attention.qkv": "attn.qkv",
    "attention.proj": "attn.proj",
    "attention.position_mlp.fc1": "attn.cpb_mlp.0",
    "attention.position_mlp.fc2": "attn.cpb_mlp.2",
    "attention.mix": "spatial_mlp",
    "norm2": "norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}
OFFICIAL_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias_table": "relative_position_bias_table",
}


@dataclasses.dataclass(frozen=True)
class KeyTable:
    """One library's names for the modules here.

    Attributes:
        modules: The patch embedding, and a classifier's norm and head.
        merge: A stage's patch merging. It and `blocks` are formatted with `stage`, `previous`
            (stage - 1), `even` (2 * stage) and `odd` (2 * stage + 1).
        blocks: A stage's list of blocks.
        block_modules: The modules in a block. Several names are equal parts of one tensor here.
        head_modules: For each dense head, the modules below "head.". Each # is an index.
        conv_bn_modules: The two parts of a convolution with batch norm, where they differ.
        stage_norm: A dense model's norm for a stage, formatted with `stage` or `next` (stage + 1).
        axis_rules: They take precedence over the common ones.
    """

    modules: Mapping[str, str]
    merge: str
    blocks: str
    block_modules: Mapping[str, str]
    head_modules: Mapping[type[HeadSpec], Mapping[str, str]]
    leaves: Mapping[str, str] = dataclasses.field(default_factory=OFFICIAL_LEAVES.copy)
    conv_bn_modules: Mapping[str, str] = dataclasses.field(default_factory=dict)
    absolute_position: str = "absolute_pos_embed"
    stage_norm: str = "norm{stage}"
    axis_rules: tuple[AxisRule, ...] = ()

    def get_keys(self, name: str, head: HeadSpec | None = None) -> list[str]:
        """Returns a parameter's keys: one, or three if qkv is split. Dense heads need `head`."""
        if name == ABSOLUTE_POSITION:
            return [self.absolute_position]
        module, _, leaf = name.rpartition(".")
        leaf = self.leaves.get(leaf, leaf)
        if module in self.modules:
            return [f"{self.modules[module]}.{leaf}"]
        if module.startswith("norms."):
            stage = int(module.removeprefix("norms."))
            return [f"{self.stage_norm.format(stage=stage, next=stage + 1)}.{leaf}"]
        if module.startswith("head."):
            assert head is not None
            return [f"{self._get_head_module(module.removeprefix('head.'), head)}.{leaf}"]
        _, _, stage_index, part, submodule = module.split(".", 4)
        if part == "merge":
            return [f"{_format_stage(self.merge, int(stage_index))}.{submodule}.{leaf}"]
        block, submodule = submodule.split(".", 1)
        prefix = f"{self.get_blocks_prefix(int(stage_index))}{block}"
        return [f"{prefix}.{key}.{leaf}" for key in self.block_modules[submodule].split()]

    def get_key(self, name: str, head: HeadSpec | None = None) -> str:
        return self.get_keys(name, head)[0]

    def get_blocks_prefix(self, stage: int) -> str:
        return f"{_format_stage(self.blocks, stage)}."

    def convert_to_torch(self, params: Params, patch_size: int, head: HeadSpec) -> Tensors:
        """Renames `params`, and turns (in, out) kernels into PyTorch's (out, in) weights."""
        tensors: Tensors = {}
        for name, value in params.items():
            _, jax_axes, torch_axes, lengths = self._get_axis_rule(name)
            if name == PATCH_KERNEL:
                lengths = lengths | {"y": patch_size}
            value = einops.rearrange(value, f"{jax_axes} -> {torch_axes}", **lengths)
            keys = self.get_keys(name, head)
            tensors.update(zip(keys, np.split(value, len(keys)), strict=True))
        return tensors

    def read_parameter(self, tensors: Tensors, name: str, head: HeadSpec) -> np.ndarray:
        """Inverts `convert_to_torch` for one parameter."""
        _, jax_axes, torch_axes, lengths = self._get_axis_rule(name)
        value = np.concatenate([tensors[key] for key in self.get_keys(name, head)])
        return einops.rearrange(value, f"{torch_axes} -> {jax_axes}", **lengths)

    def _get_axis_rule(self, name: str) -> AxisRule:
        return next(rule for rule in (*self.axis_rules, *_AXIS_RULES) if name.endswith(rule[0]))

    def _get_head_module(self, module: str, head: HeadSpec) -> str:
        table = self.head_modules[type(head)]
        indices = iter(re.findall(r"\d+", module))
        pattern = re.sub(r"\d+", "#", module)
        suffix = ""
        if pattern not in table:  # a convolution or its batch norm
            pattern, _, part = pattern.rpartition(".")
            suffix = f".{self.conv_bn_modules.get(part, part)}"
        key = re.sub("#", lambda _: next(indices), table[pattern]) + suffix
        # OpenMMLab's box and mask heads have an index only in a cascade.
        if isinstance(head, DetectorSpec) and not head.cascade:
            key = re.sub(r"(bbox_head|mask_head)\.0", r"\1", key)
        return key


def get_attention_name(stage: int, leaf: str, block: int = 0) -> str:
    return f"backbone.stages.{stage}.blocks.{block}.attention.{leaf}"


def _format_stage(template: str, stage: int) -> str:
    return template.format(stage=stage, previous=stage - 1, even=2 * stage, odd=2 * stage + 1)

"""PyTorch classifiers with the architecture of a config, and their training and inference steps."""

import os
from collections.abc import Callable

import torch

from swin_jax.models import Architecture

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
CLASS_COUNT = 1000


def create_timm_model(arch: Architecture) -> torch.nn.Module:
    from timm.models import SwinTransformer, SwinTransformerV2

    return (SwinTransformerV2 if arch.post_norm else SwinTransformer)(
        img_size=arch.image_size,
        patch_size=arch.patch,
        embed_dim=arch.width,
        depths=arch.depths,
        num_heads=arch.heads,
        window_size=arch.window,
        drop_path_rate=arch.drop_path,
    )


def create_transformers_model(arch: Architecture) -> torch.nn.Module:
    import transformers

    config = (transformers.Swinv2Config if arch.post_norm else transformers.SwinConfig)(
        image_size=arch.image_size,
        patch_size=arch.patch,
        embed_dim=arch.width,
        depths=list(arch.depths),
        num_heads=list(arch.heads),
        window_size=arch.window,
        drop_path_rate=arch.drop_path,
        num_labels=CLASS_COUNT,
    )
    model = transformers.AutoModelForImageClassification.from_config(config)
    model.register_forward_hook(lambda module, inputs, output: output.logits)
    return model


def create_torchvision_model(arch: Architecture) -> torch.nn.Module:
    from torchvision.models import swin_transformer as swin

    v2_layers = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
    return swin.SwinTransformer(
        patch_size=[arch.patch] * 2,
        embed_dim=arch.width,
        depths=list(arch.depths),
        num_heads=list(arch.heads),
        window_size=[arch.window] * 2,
        stochastic_depth_prob=arch.drop_path,
        **(v2_layers if arch.post_norm else {}),
    )


LIBRARIES = {
    "timm": create_timm_model,
    "transformers": create_transformers_model,
    "torchvision": create_torchvision_model,
}


def create_step(variant: str, arch: Architecture, is_training: bool) -> Callable[..., torch.Tensor]:
    """Returns `step(images, targets)`, which takes NCHW images and class probabilities.

    `variant` is a library, a mode of `torch.compile` or "eager", and optionally "sdpa".
    """
    library, compile_mode, *options = variant.split()
    os.environ["TIMM_FUSED_ATTN"] = "2" if "sdpa" in options else "0"  # read when timm is imported
    torch.backends.cudnn.benchmark = True
    model = LIBRARIES[library](arch).to(DEVICE, memory_format=torch.channels_last)
    model.train(is_training)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.05, fused=True)
    if not is_training:
        model.to(get_input_dtype(is_training))
    forward = model if compile_mode == "eager" else torch.compile(model, mode=compile_mode)

    def run_train_step(images: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
            loss = torch.nn.functional.cross_entropy(forward(images), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        return loss

    @torch.inference_mode()
    def run_inference_step(images: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return forward(images)

    return run_train_step if is_training else run_inference_step


def get_input_dtype(is_training: bool) -> torch.dtype:
    """A GPU infers in pure bfloat16, which is faster than autocast."""
    return torch.bfloat16 if HAS_GPU and not is_training else torch.float32


def synchronize_device() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()

"""Compares the kernels with the plain float32 model.

They run on the GPU if JAX_PLATFORMS=cuda, and otherwise in the Pallas interpreter.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ON_GPU
from flax import nnx

from helpers import compute_relative_error
from swin_jax import models
from swin_jax.models import Architecture, parameters
from swin_jax.models.kernels import attention, large_attention, mlp, trial
from swin_jax.models.kernels.scores import Operands
from swin_jax.models.windows import Windows

if ON_GPU:
    kernel_context = contextlib.nullcontext
else:
    from interpreter import interpret_kernels as kernel_context

gpu_only = pytest.mark.skipif(not ON_GPU, reason="too slow to interpret")


def count_tensor_core_flops(width, windows, batch_size):
    """Returns the FLOPs of one inference pass and one training step (see docs/measurements.md)."""
    tile_tokens = 64 * math.ceil(windows.size**2 / 64)
    window_count = batch_size * math.prod(windows.grid_shape)
    padded_token_count = batch_size * math.prod(windows.padded_shape)
    token_count = batch_size * windows.height * windows.width
    qkv = 6 * window_count * tile_tokens * width**2 if width <= 256 and tile_tokens == 64 else 0
    forward = qkv + 4 * window_count * tile_tokens**2 * width + 2 * padded_token_count * width**2
    forward += 16 * token_count * width**2
    backward = (10 if tile_tokens == 64 else 14) * window_count * tile_tokens**2 * width
    backward += (32 if width <= 192 else 8) * token_count * width**2
    return 2 * forward + backward


# `shape` is the input's (batch, height, width). Each case covers a different code path.
@pytest.mark.parametrize(
    ("width", "window", "shifted", "shape"),
    [
        (96, 7, True, (3, 10, 13)),  # padded, with a token count that no tile size divides
        (32, 8, True, (3, 16, 16)),
        (64, 12, True, (2, 13, 24)),
        (96, 16, False, (1, 16, 16)),
        (192, 7, False, (3, 4, 8)),  # the window size is reduced to 4
        (320, 7, True, (1, 14, 14)),  # wide: the MLP is two matmuls, and cuBLAS computes qkv
        *(
            pytest.param(*case, marks=gpu_only)
            for case in [
                (128, 7, True, (32, 56, 56)),
                (256, 7, True, (32, 28, 28)),
                (512, 12, True, (16, 24, 24)),
                (1536, 7, False, (128, 7, 7)),
            ]
        ),
    ],
    ids=str,
)
def test_fused_block_output_and_gradients_are_within_1_percent(width, window, shifted, shape):
    architecture = Architecture(width, (2,), (width // 32,), window)
    with kernel_context() as flops:
        errors = trial.compute_relative_errors("fused", architecture, 0, shape, shifted)
    print(f"max error: {max(errors, key=errors.get)} {max(errors.values()):.1e}")
    assert len(errors) == 21
    assert {name: error for name, error in errors.items() if not error < 1e-2} == {}
    if not ON_GPU and window in (8, 16):  # the token count is a multiple of the tile size
        windows = Windows.fit(*shape[1:], window, shifted)
        assert sum(flops) == count_tensor_core_flops(width, windows, shape[0])


@pytest.mark.parametrize(
    ("width", "window", "shape"),
    [
        (256, 8, (2, 12, 16)),  # qkv in the attention kernel
        (320, 8, (1, 12, 16)),  # qkv by cuBLAS
        (128, 12, (1, 13, 24)),  # the MLP is one kernel
        *(
            pytest.param(*case, marks=gpu_only)
            for case in [(384, 16, (16, 32, 32)), (512, 24, (4, 30, 48))]
        ),
    ],
    ids=str,
)
def test_fused_v2_block_output_and_gradients_are_within_1_percent(width, window, shape):
    architecture = Architecture(width, (2,), (width // 32,), window, mixer="cosine", post_norm=True)
    with kernel_context() as flops:
        errors = trial.compute_relative_errors("fused", architecture, 0, shape)
    print(f"max error: {max(errors, key=errors.get)} {max(errors.values()):.1e}")
    assert ON_GPU or sum(flops)
    assert {name: error for name, error in errors.items() if not error < 1e-2} == {}


@pytest.mark.parametrize(
    ("kernels", "size"), [(attention, 7), (large_attention, 12)], ids=["7", "12"]
)
def test_fused_attention_stays_finite_and_masked_with_large_scores(kernels, size):
    windows = Windows(2 * size, size, size, shift=size // 2)
    token_count = 2 * size**2
    x = 300 * np.random.default_rng(0).standard_normal((token_count, 32))
    x = jnp.asarray(x, jnp.bfloat16)
    layer = {"kernel": np.tile(np.eye(32, dtype=np.float32), 3), "bias": np.zeros(96, np.float32)}
    layer["kernel"][:, 32:64] *= -1  # negate the keys, so that no token attends only to itself
    operands = Operands(jnp.zeros((1, size**2, size**2)), drop_path_scale=jnp.ones(1))
    # With one column of windows, both kernels have the same order of tokens.
    is_wrapped = windows.compute_region_ids().reshape(-1, 1) > 0

    @jax.jit
    def run_forward_and_backward(x):
        out, residuals = kernels.run_forward(x, layer, operands, windows, training=True)
        d_out = (out * ~is_wrapped).astype(out.dtype)
        return out, kernels.run_backward(residuals, operands, windows, d_out)

    perturbed_x = jnp.where(is_wrapped, 8 * x, x)
    with kernel_context():
        out, gradients = jax.device_get(run_forward_and_backward(x))
        perturbed_out, _ = jax.device_get(run_forward_and_backward(perturbed_x))
    assert all(np.isfinite(np.float32(array)).all() for array in jax.tree.leaves((out, gradients)))
    np.testing.assert_array_equal(out[~is_wrapped[:, 0]], perturbed_out[~is_wrapped[:, 0]])
    assert not gradients.qkv[is_wrapped[:, 0]].any()


def test_gelu_approximation_matches_exact_value_and_derivative():
    x = np.float32([-1e4, *np.linspace(-12, 12, 4801), 1e4])
    expected = jax.jvp(lambda x: jax.nn.gelu(x, approximate=False), (x,), (np.ones_like(x),))
    actual = mlp.compute_scaled_gelu(x, 2.0)
    np.testing.assert_allclose(actual, 2 * np.array(expected), atol=8e-5, rtol=1e-6)


@gpu_only
@pytest.mark.parametrize("kernels", ["fused", "cudnn"])
def test_swin_t_gradient_error_is_comparable_to_plain_bfloat16(kernels):
    images = np.random.default_rng(0).standard_normal((8, 224, 224, 3), np.float32)
    architecture = models.get_architecture("swin_t", depths=(2, 2, 2, 2), drop_path=0.2)
    head = models.ClassifierSpec()
    _, params = parameters.split_model(
        parameters.build_model(architecture, head, 10, dtype=jnp.float32, rngs=nnx.Rngs(0))
    )

    def compute_gradient(dtype, kernels):
        def compute_loss(params):
            graph, _ = parameters.create_abstract_model(architecture, head, 10, dtype, kernels)
            model = parameters.merge_model(graph, params)
            return jnp.square(model(images, jax.random.key(0))).mean()

        fast_compile_options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
        gradient_fn = jax.jit(jax.grad(compute_loss), compiler_options=fast_compile_options)
        gradients = jax.device_get(gradient_fn(params))
        return np.concatenate([array.ravel() for array in gradients.values()])

    expected = compute_gradient("float32", "plain")
    plain_error = compute_relative_error(compute_gradient("bfloat16", "plain"), expected)
    kernel_error = compute_relative_error(compute_gradient("bfloat16", kernels), expected)
    print(f"plain {plain_error:.1e}, {kernels} {kernel_error:.1e}")
    assert kernel_error < 1.5 * plain_error

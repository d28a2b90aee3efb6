"""Tests the Swin V1 model: shapes, window attention, drop path, initialization and dtypes."""

import itertools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from helpers import build_random_model, create_small_model
from swin_jax import models
from swin_jax.models import layers, parameters
from swin_jax.models.attention import WindowAttention
from swin_jax.models.heads import dense
from swin_jax.models.numerics import resolve_compute_dtype
from swin_jax.models.swin import sample_drop_path_scales
from swin_jax.models.windows import Windows

apply_module = jax.jit(lambda module, *arguments: module(*arguments))


def sample_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def create_attention_layer(window, shifted, dtype=jnp.float32):
    arch = models.Architecture(8, (2,), (2,), window)
    return build_random_model(
        lambda: WindowAttention(arch, 0, shifted, dtype=dtype, rngs=nnx.Rngs(0))
    )


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("swin_t", 28_288_354),
        ("swin_s", 49_606_258),
        ("swin_b", 87_768_224),
        ("swin_l", 196_532_476),
    ],
)
def test_parameter_count_matches_published_model(name, expected_count):
    _, abstract_params = parameters.split_model(nnx.eval_shape(lambda: models.create(name)))
    assert sum(value.size for value in abstract_params.values()) == expected_count


@pytest.mark.parametrize(
    ("size", "feature_sizes"),
    [
        ((112, 112), [(28, 28), (14, 14), (7, 7), (4, 4)]),
        ((225, 333), [(56, 83), (28, 42), (14, 21), (7, 11)]),
        ((512, 512), [(128, 128), (64, 64), (32, 32), (16, 16)]),
        ((4, 50), [(1, 12), (1, 6), (1, 3), (1, 2)]),
    ],
)
def test_model_accepts_any_image_size(size, feature_sizes):
    forward = jax.jit(lambda model, images: (model(images), model.features(images)))
    logits, features = forward(create_small_model(), sample_normal(1, *size, 3))
    assert logits.shape == (1, 5)
    assert np.isfinite(logits).all()
    expected_shapes = [(1, *shape, 8 * 2**stage) for stage, shape in enumerate(feature_sizes)]
    assert [feature.shape for feature in features] == expected_shapes


@pytest.mark.parametrize(
    "overrides", [{}, {"width": 16, "patch": 2, "depths": (1, 1), "heads": (2, 2)}], ids=str
)
def test_feature_channels_and_strides_match_feature_maps(overrides):
    backbone = create_small_model(**overrides).backbone
    features = jax.eval_shape(apply_module, backbone, sample_normal(2, 64, 96, 3))
    expected_shapes = [
        (2, 64 / stride, 96 / stride, channels)
        for stride, channels in zip(
            backbone.feature_strides, backbone.feature_channels, strict=True
        )
    ]
    assert [feature.shape for feature in features] == expected_shapes


@pytest.mark.parametrize("has_key", [False, True])
def test_apply_stages_of_embedded_images_equals_backbone_output(has_key):
    backbone = create_small_model(depths=(1, 1), heads=(2, 2), drop_path=0.5).backbone
    images = sample_normal(8, 16, 24, 3)
    key = jax.random.key(0) if has_key else None
    actual = backbone.apply_stages(backbone.embed(images), key)
    expected = backbone(images, key)
    assert len(actual) == 2
    for actual_features, expected_features in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_features, expected_features)


def compute_reference_attention(layer, x, window, shift):
    """Implements Figure 2 of the paper: attention within a shifted window grid, with no roll."""
    _, params = parameters.split_model(layer)
    height, width, channels = x.shape
    x = np.pad(x.astype(np.float64), ((0, -height % window), (0, -width % window), (0, 0)))
    qkv = (x @ params["qkv.kernel"] + params["qkv.bias"]).reshape(*x.shape[:2], 3, layer.heads, -1)
    table = params["bias_table"].reshape(2 * layer.window - 1, 2 * layer.window - 1, layer.heads)
    center = layer.window - 1

    def get_window_index(position):
        return [(coordinate - shift) // window for coordinate in position]

    output = np.zeros((height, width, channels))
    for query in np.ndindex(height, width):
        keys = [
            key
            for key in np.ndindex(x.shape[:2])
            if get_window_index(key) == get_window_index(query)
        ]
        scores = [
            (qkv[query][0] * qkv[key][1]).sum(-1) / np.sqrt(qkv.shape[-1])
            + table[query[0] - key[0] + center, query[1] - key[1] + center]
            for key in keys
        ]
        weights = np.exp(scores) / np.exp(scores).sum(0)
        output[query] = sum(
            w[:, None] * qkv[key][2] for w, key in zip(weights, keys, strict=True)
        ).ravel()
    return output @ params["proj.kernel"] + params["proj.bias"]


@pytest.mark.parametrize(
    ("size", "max_window", "shifted", "window", "shift"),
    [
        ((14, 14), 7, False, 7, 0),
        ((14, 14), 7, True, 7, 3),
        ((10, 13), 7, True, 7, 3),
        ((9, 8), 4, True, 4, 2),
        ((7, 7), 7, True, 7, 0),
        ((4, 9), 7, True, 4, 0),
    ],
)
def test_window_attention_matches_reference(size, max_window, shifted, window, shift):
    layer = create_attention_layer(max_window, shifted)
    x = sample_normal(2, *size, 8)
    expected = [compute_reference_attention(layer, image, window, shift) for image in x]
    np.testing.assert_allclose(apply_module(layer, x), expected, atol=1e-5)


@pytest.mark.parametrize("size", [(10, 13), (14, 14)])
def test_shifted_attention_masks_wrapped_tokens(size):
    layer = create_attention_layer(7, shifted=True)
    gradient = jax.jit(jax.grad(lambda x: layer(x)[0, 0, 0].sum()))(sample_normal(1, *size, 8))
    sensitivity = np.abs(gradient)[0].sum(-1)
    assert (sensitivity[:3, :3] > 0).all()
    assert np.count_nonzero(sensitivity) == 9


def test_attention_stays_finite_and_masked_with_large_scores():
    layer = create_attention_layer(7, shifted=True, dtype=jnp.bfloat16)
    x = 1e3 * sample_normal(1, 14, 14, 8)
    gradient = jax.jit(jax.grad(lambda x: layer(x).astype(jnp.float32).sum()))(x)
    assert np.isfinite(gradient).all()
    negated = x.copy()
    negated[:, 3:] *= -1
    np.testing.assert_array_equal(
        apply_module(layer, x)[:, :3], apply_module(layer, negated)[:, :3]
    )


def test_reverse_inverts_partition():
    rng = np.random.default_rng(0)
    for _ in range(20):
        height, width, size = rng.integers(1, (20, 20, 9)).tolist()
        windows = Windows.fit(height, width, size, shifted=True)
        x = sample_normal(2, height, width, 3)
        np.testing.assert_array_equal(jax.jit(lambda x, w=windows: w.reverse(w.partition(x)))(x), x)


def test_bias_table_size_is_limited_by_stage_resolution():
    stages = create_small_model(image_size=96).backbone.stages  # resolutions 24, 12, 6 and 3
    row_counts = [stage.blocks[1].attention.bias_table.shape[0] for stage in stages]
    assert row_counts == [169, 169, 121, 25]


def test_drop_path_rate_increases_linearly_and_is_sampled_per_example_and_branch():
    scales = np.asarray(
        sample_drop_path_scales(jax.random.key(0), 0.5, block_count=6, batch_size=20_000)
    )
    for block_scales, rate in zip(scales, [0, 0.1, 0.2, 0.3, 0.4, 0.5], strict=True):
        np.testing.assert_allclose((block_scales == 0).mean(axis=1), rate, atol=0.015)
        np.testing.assert_allclose((block_scales == 0).all(axis=0).mean(), rate**2, atol=0.015)
        np.testing.assert_allclose(block_scales[block_scales > 0], 1 / (1 - rate), rtol=1e-6)


def test_drop_path_applies_to_both_branches_and_requires_key():
    model = create_small_model(depths=(2,), heads=(2,), drop_path=0.5)
    identical_images = np.repeat(sample_normal(1, 16, 16, 3), 64, axis=0)

    def count_distinct_outputs(*key):
        logits = np.asarray(apply_module(model, identical_images, *key))
        return len({tuple(np.abs(logits - row).max(axis=1) < 1e-5) for row in logits})

    assert count_distinct_outputs() == 1
    # Each of the second block's two branches is either kept or dropped.
    assert count_distinct_outputs(jax.random.key(0)) == 4


def test_initial_parameters_have_expected_distributions():
    _, params = parameters.split_model(models.create("swin_t", depths=(1, 1), heads=(24, 24)))
    for name, value in params.items():
        value = np.asarray(value)
        if "embed.proj" in name:
            assert 0.9 < np.abs(value).max() * 48**0.5 <= 1, name
        elif value.ndim == 1:
            assert (value == name.endswith("scale")).all(), name
        else:
            assert value.std() == pytest.approx(0.02, rel=0.04), name
            assert np.abs(value).max() > 0.06, name  # not truncated at two standard deviations


def iterate_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        if inner is not None:
            yield from iterate_equations(getattr(inner, "jaxpr", inner))


def test_bfloat16_keeps_parameters_softmax_norms_and_logits_in_float32():
    model = nnx.eval_shape(lambda: models.create("swin_t", dtype="bfloat16"))
    assert {value.dtype.name for value in parameters.split_model(model)[1].values()} == {"float32"}
    traced = jax.make_jaxpr(lambda model, x: model(x))(model, sample_normal(1, 224, 224, 3))

    def get_operand_dtypes(*primitives):
        return [
            {operand.aval.dtype.name for operand in equation.invars}
            for equation in iterate_equations(traced.jaxpr)
            if equation.primitive.name in primitives
        ]

    assert set(itertools.chain(*get_operand_dtypes("exp", "rsqrt", "reduce_sum"))) == {"float32"}
    *backbone, head = get_operand_dtypes("dot_general")
    assert set(itertools.chain(*backbone)) == {"bfloat16"}
    assert head == {"float32"}


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("cpu", "", "float32"),
        ("gpu", "7.5", "float32"),
        ("gpu", "8.0", "bfloat16"),
        ("gpu", "10.0", "bfloat16"),
        ("tpu", "", "bfloat16"),
    ],
)
def test_auto_dtype_depends_on_device(monkeypatch, platform, capability, expected):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert resolve_compute_dtype("auto").name == expected


@pytest.mark.parametrize(
    "images",
    [sample_normal(1, 3, 32, 32), sample_normal(32, 32, 3), np.zeros((1, 32, 32, 3), np.uint8)],
)
def test_model_rejects_wrong_layout_and_integer_images(images):
    with pytest.raises(ValueError, match="images must be"):
        create_small_model()(images)


def test_models_package_does_not_import_training_dependencies():
    program = "import sys, swin_jax.models; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"tensorflow_datasets", "grain", "orbax.checkpoint", "ml_collections"} & set(
        module_names
    )


@pytest.mark.parametrize("shape", [(3, 3, 5, 7), (130, 131)], ids=str)
def test_sliced_initializers_equal_those_of_flax(shape):
    pairs = [
        (layers.weight_init, nnx.initializers.normal(0.02)),
        (dense.kaiming_normal, nnx.initializers.variance_scaling(2, "fan_out", "normal")),
        (dense.xavier_uniform, nnx.initializers.xavier_uniform()),
    ]
    for initializers in pairs:
        actual, expected = (init(jax.random.key(1), shape, "float32") for init in initializers)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-8)

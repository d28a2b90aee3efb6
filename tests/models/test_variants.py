"""Tests Swin V2, SwinMLP, the ablations and model inspection.

tests/parity compares V2 with PyTorch.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from helpers import (
    REPOSITORY_ROOT,
    build_random_model,
    create_random_weights,
    create_small_model,
    create_tiny_config,
    read_metric,
)
from swin_jax import main, models, pretrained
from swin_jax.errors import UserError
from swin_jax.models import mixers, parameters
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.tasks import resolve
from swin_jax.training.optimizers import create_decay_mask

V2_FIELDS = {"mixer": "cosine", "post_norm": True}
apply_module = jax.jit(lambda module, x: module(x))


def sample_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def create_mixer(shifted=True, dtype=jnp.float32, **fields):
    arch = models.Architecture(8, (2,), (2,), **{"window": 4, "image_size": 32} | fields)
    return build_random_model(
        lambda: mixers.MIXERS[arch.mixer](arch, 0, shifted, dtype=dtype, rngs=nnx.Rngs(0))
    )


@pytest.mark.parametrize(
    ("name", "size", "window", "million_parameters", "billion_multiply_adds"),
    [
        ("swin_t", 224, 7, 28, 4.5),
        ("swin_s", 224, 7, 50, 8.7),
        ("swin_b", 224, 7, 88, 15.4),
        ("swin_b", 384, 12, 88, 47.1),
        ("swin_l", 224, 7, 197, 34.5),
        ("swin_l", 384, 12, 197, 103.9),
        ("swin_v2_t", 256, 8, 28, 5.9),
        ("swin_v2_t", 256, 16, 28, 6.6),
        ("swin_v2_s", 256, 8, 50, 11.5),
        ("swin_v2_s", 256, 16, 50, 12.6),
        ("swin_v2_b", 256, 8, 88, 20.3),
        ("swin_v2_b", 256, 16, 88, 21.8),
        ("swin_v2_b", 384, 24, 88, 54.7),
        ("swin_v2_l", 256, 16, 197, 47.5),
        ("swin_v2_l", 384, 24, 197, 115.4),
        ("swin_mlp_t_c24", 256, 8, 20, 4.0),
        ("swin_mlp_t_c12", 256, 8, 21, 4.0),
        ("swin_mlp_t_c6", 256, 8, 23, 4.0),
        ("swin_mlp_b", 224, 7, 61, 10.4),
    ],
)
def test_parameter_and_multiply_add_counts_match_published_values(
    name, size, window, million_parameters, billion_multiply_adds
):
    architecture = models.get_architecture(name, image_size=size, window=window)
    graph, params = parameters.create_abstract_model(architecture, models.ClassifierSpec(), 1000)
    total = models.summary(parameters.merge_model(graph, params)).total
    assert round(total.parameters / 1e6) == million_parameters
    assert round(total.multiply_adds / 1e9, 1) == billion_multiply_adds


def test_summary_has_one_row_per_stage():
    summary = models.summary(
        create_small_model(depths=(2, 1), heads=(1, 2), window=4), size=(32, 64)
    )
    token_count = 8 * 16
    width = 8
    assert [row.shape for row in summary] == [(8, 16, 8), (8, 16, 8), (4, 8, 16), (5,)]
    assert summary[1].multiply_adds == 2 * token_count * width * (12 * width + 2 * 4**2)
    assert re.search(r"head +5 +117 +80\n", str(summary))


@pytest.mark.parametrize(
    ("size", "shifted"), [((8, 8), False), ((8, 8), True), ((9, 6), True), ((4, 4), True)]
)
def test_swin_mlp_matches_reference(size, shifted):
    layer = create_mixer(shifted, mixer="mlp")
    x = sample_normal(*size, 8)
    kernel = layer.mix.kernel[...].reshape(16, 2, 16)
    bias = layer.mix.bias[...].reshape(2, 16)
    shift = 2 if shifted and min(size) > 4 else 0

    def get_window_and_token_index(position):
        (row, y), (column, x) = (divmod(coordinate - shift, 4) for coordinate in position)
        return (row, column), 4 * y + x

    expected = np.zeros((*size, 2, 4))
    for query in np.ndindex(size):
        query_window, query_index = get_window_and_token_index(query)
        expected[query] += bias[:, query_index, None]
        for key in np.ndindex(size):
            key_window, key_index = get_window_and_token_index(key)
            if key_window == query_window:
                expected[query] += kernel[key_index, :, query_index, None] * x[key].reshape(2, 4)
    np.testing.assert_allclose(
        apply_module(layer, x[None])[0], expected.reshape(*size, 8), atol=1e-5
    )


@pytest.mark.parametrize("position", ["none", "relative"])
def test_global_attention_matches_reference(position):
    layer = create_mixer(global_attention=True, position=position)
    x = sample_normal(5, 7, 8)
    _, params = parameters.split_model(layer)
    qkv = x.reshape(35, 8) @ params["qkv.kernel"] + params["qkv.bias"]
    q, k, v = qkv.reshape(35, 3, 2, 4).swapaxes(0, 1)
    scores = np.einsum("qhd,khd->qkh", q, k) / 2
    if position == "relative":
        dy, dx = (axis[:, None] - axis for axis in np.divmod(np.arange(35), 7))
        scores += params["bias_table"].reshape(15, 15, 2)[dy + 7, dx + 7]
    context = np.einsum("qkh,khd->qhd", jax.nn.softmax(scores, axis=1), v).reshape(5, 7, 8)
    np.testing.assert_allclose(
        apply_module(layer, x[None])[0],
        context @ params["proj.kernel"] + params["proj.bias"],
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("fields", "receptive_field"),
    [({}, 8), ({"shift": False}, 4), ({"global_attention": True, "image_size": 32}, 12)],
)
def test_receptive_field_of_two_blocks_matches_window_layout(fields, receptive_field):
    model = create_small_model(depths=(2,), heads=(2,), window=4, **fields)
    gradient = jax.jit(jax.grad(lambda x: model.features(x)[0][0, 3, 3].sum()))(
        sample_normal(1, 48, 48, 3)
    )
    has_gradient = np.abs(gradient).reshape(12, 4, 12, 12).sum(axis=(1, 3)) > 0
    np.testing.assert_array_equal(has_gradient, np.outer(*[np.arange(12) < receptive_field] * 2))


@pytest.mark.parametrize("position", ["none", "relative", "absolute", "both"])
def test_model_is_invariant_to_patch_order_only_without_position_encoding(position):
    model = create_small_model(depths=(1,), heads=(2,), window=4, image_size=16, position=position)
    images = sample_normal(1, 16, 16, 3)
    logits = apply_module(model, images)
    rolled_logits = apply_module(model, np.roll(images, 4, axis=1))
    assert np.allclose(logits, rolled_logits, atol=1e-5) == (position == "none")
    assert np.isfinite(apply_module(model, sample_normal(1, 24, 40, 3))).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_v2_masks_wrapped_tokens_at_maximum_logit_scale(dtype):
    """A query has cosine similarity -1 with its own key, and +1 with the masked keys."""
    layer = create_mixer(dtype=dtype, **V2_FIELDS)
    layer.logit_scale = nnx.Param(np.full(2, 9.0))
    layer.q_bias = nnx.Param(np.zeros(8))
    layer.qkv.kernel = nnx.Param(np.kron([1.0, -1, 1], np.eye(8)))
    x = np.ones((1, 8, 8, 8), np.float32)
    x[:, 2:] = -1
    weights = np.asarray(jax.jit(type(layer).compute_attention_weights)(layer, x))
    assert not (weights * ~layer.get_windows(x).mask()[:, None]).any()
    np.testing.assert_array_equal(
        apply_module(layer, x)[:, :2], apply_module(layer, np.abs(x))[:, :2]
    )


def test_v2_initializes_blocks_to_identity_and_excludes_positions_from_weight_decay():
    model = models.create("swin_v2_t", width=8, depths=(2,), heads=(2,), position="both")
    images = sample_normal(1, 40, 40, 3)
    np.testing.assert_array_equal(model.features(images)[0], model.backbone.embed(images))
    _, params = parameters.split_model(model)
    np.testing.assert_allclose(
        np.exp(params["backbone.stages.0.blocks.1.attention.logit_scale"]), 10, 1e-6
    )
    decay_mask = create_decay_mask(create_tiny_config(), parameters.describe_parameters(model))
    decayed = {name.split(".")[-2] for name, decays in decay_mask.items() if decays}
    assert decayed == {"proj", "qkv", "fc1", "fc2", "head"}
    assert not any(decays for name, decays in decay_mask.items() if "position" in name)


@pytest.mark.parametrize("fields", [{}, V2_FIELDS, {"global_attention": True, "image_size": 48}])
def test_attention_maps_cover_window_containing_pixel(fields):
    model = create_small_model(depths=(2, 1), heads=(2, 4), window=4, **fields)
    attention_maps = models.attention_maps(model, sample_normal(2, 48, 48, 3), y=21, x=47)
    shapes = [weights.shape for weights in attention_maps]
    assert shapes == [(2, 2, 12, 12), (2, 2, 12, 12), (2, 4, 6, 6)]
    if "global_attention" in fields:
        windows = [np.s_[:, :]] * 2
    else:
        windows = [np.s_[4:8, 8:], np.s_[2:6, 10:]]
    for weights, window in zip(attention_maps, windows, strict=False):
        assert (weights[..., *window] > 0).all()
        np.testing.assert_allclose(weights[..., *window].sum(axis=(2, 3)), 1, rtol=1e-5)
        np.testing.assert_allclose(weights.sum(axis=(2, 3)), 1, rtol=1e-5)


@pytest.mark.parametrize("fields", [{"mixer": "mlp"}, {"position": "both"}, V2_FIELDS])
def test_official_export_round_trips_from_directory_and_standalone_file(tmp_path, fields):
    weights = create_random_weights(**fields)
    pretrained.export(weights, "official", tmp_path / "out")
    for source in (tmp_path / "out", tmp_path / "standalone.pth"):
        restored = pretrained.read_weights(source)
        assert restored.architecture == weights.architecture
        np.testing.assert_equal(restored.params, weights.params)
        (tmp_path / "standalone.pth").write_bytes((tmp_path / "out" / "model.pth").read_bytes())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mixer": "mlp"}, "timm has no SwinMLP: use --format=official$"),
        ({"position": "both"}, "no absolute positions.*official or transformers$"),
        ({"position": "none"}, "without relative positions$"),
        ({"shift": False}, "shift=False$"),
        ({"global_attention": True}, "global attention$"),
        ({"post_norm": True}, "post_norm=True$"),
    ],
)
def test_export_rejects_unsupported_architecture(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        pretrained.export(create_random_weights(**fields), "timm", tmp_path)


def test_config_inherits_architecture_from_pretrained_weights():
    weights = create_random_weights(shift=False, **V2_FIELDS)
    config = create_tiny_config(image_size=32, **{"model.name": "swin_v2_t", "model.window": 8})
    inherited = resolve.InheritedValues(weights.architecture, weights.preprocessing, {})
    resolved = ModelSpec.from_config(resolve.resolve_config(config, inherited)).architecture
    assert (resolved.window, resolved.pretrained_windows, resolved.shift) == (8, (4, 4), False)


def test_documented_custom_mixer_trains_and_requires_its_config_to_load(
    tmp_path, monkeypatch, capsys
):
    page = (REPOSITORY_ROOT / "docs/extending.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    mean_code, tempered_code = (block for block in blocks if "MIXERS[" in block)
    (tmp_path / "mean.py").write_text(mean_code + tempered_code)
    monkeypatch.setitem(mixers.MIXERS, "tempered", None)
    flags = [f"--workdir={tmp_path / 'run'}", f"--config={tmp_path / 'mean.py'}"]
    monkeypatch.setitem(mixers.MIXERS, "mean", None)
    assert main.main([*flags, "--config.steps=60", "--config.model.width=32"]) == 0
    assert read_metric(tmp_path / "run", "eval/top1")[-1][1] > 0.3
    assert main.main([*flags, "--mode=eval", "--config.model.shift=False"]) == 0
    assert read_metric(tmp_path / "run", "changes") == [(60, {"model.shift": False})]
    tempered = create_small_model(depths=(2,), heads=(2,), mixer="tempered")
    assert tempered(np.ones((1, 56, 56, 3), np.float32)).shape == (1, 5)
    (tmp_path / "mean.py").write_text(mean_code.replace("axis=-1", "axis=-2"))
    assert main.main([*flags, "--config.steps=60", "--config.model.width=32"]) == 0
    assert "the mixer's source was" in capsys.readouterr().out
    del mixers.MIXERS["mean"]
    assert main.main([flags[0], "--mode=eval"]) == 1
    assert "unknown mixer 'mean'" in capsys.readouterr().err

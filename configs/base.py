"""The keys that all tasks share, with the values of the official ImageNet-1k recipe.

docs/reference.md describes each key. A task's own keys are in tasks/NAME/config.py.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

DEFAULT_TASK = "classification"

# The keys of the centre crop, which a `FixedSizeTask` reads.
CROP_KEYS = ("data.eval_crop", "data.eval_squash", "data.interpolation")
# A task reads only those of these keys that its definition lists. Setting another is an error.
OPTIONAL_KEYS = (
    "label_smoothing",
    *CROP_KEYS,
    "augment.min_crop_area",
    "augment.flip",
    "augment.randaugment_ops",
    "augment.randaugment_magnitude",
    "augment.erase_probability",
    "augment.mixup_alpha",
    "augment.cutmix_alpha",
)


def get_config() -> ConfigDict:
    """Returns a new, locked config with every shared key at its default."""
    config = ConfigDict()
    config.task = DEFAULT_TASK
    config.seed = 0
    config.dtype = "auto"
    config.kernels = "auto"
    config.init_from = placeholder(str)
    config.image_size = FieldReference(224)  # a reference keeps its type when set to None

    config.model = model = ConfigDict()
    model.drop_path = 0.0
    # Unset keys take the value of `model.name`, or else of the weights, or else of Swin-T.
    model.name = placeholder(str)
    model.width = placeholder(int)
    model.depths = placeholder(tuple)
    model.heads = placeholder(tuple)
    model.window = placeholder(int)
    model.patch = placeholder(int)
    model.mlp_ratio = placeholder(float)
    model.mixer = placeholder(str)
    model.post_norm = placeholder(bool)
    model.pretrained_windows = placeholder(tuple)
    model.shift = placeholder(bool)
    model.position = placeholder(str)
    model.global_attention = placeholder(bool)

    config.data = data = ConfigDict()
    data.source = FieldReference("imagenet2012")
    data.tfds_dir = placeholder(str)
    data.train_split = "train"
    data.eval_split = placeholder(str)
    data.holdout = 0.0
    data.max_unreadable = 0.01
    data.skip_other_formats = placeholder(bool)
    data.workers = placeholder(int)
    # Unset keys take the value of the weights, or else the default in inputs/preprocessing.py.
    data.eval_crop = placeholder(float)
    data.eval_squash = placeholder(bool)
    data.interpolation = placeholder(str)
    data.mean = placeholder(tuple)
    data.std = placeholder(tuple)
    data.alpha = placeholder(str)
    data.value_range = placeholder(tuple)  # if unset, measured when training starts

    config.augment = augment = ConfigDict()
    augment.min_crop_area = 0.08
    augment.flip = True
    augment.randaugment_ops = 2
    augment.randaugment_magnitude = 9.0
    augment.erase_probability = 0.25
    augment.mixup_alpha = 0.8
    augment.cutmix_alpha = 1.0

    config.batch_size = 1024
    config.epochs = 300
    config.steps = placeholder(int)
    # A lazy reference: the peak rate scales with `batch_size` unless `learning_rate` is set.
    config.learning_rate = config.get_ref("batch_size").to_float() * 5e-4 / 512
    config.optimizer = "adamw"
    config.schedule = "cosine"
    config.rate_drops = (27 / 36, 33 / 36)
    config.warmup_fraction = 20 / 300
    config.warmup_steps = placeholder(int)
    config.start_rate_ratio = 1e-3
    config.end_rate_ratio = 1e-2
    config.weight_decay = 0.05
    config.decay_biases = False
    config.clip_norm = 5.0
    config.label_smoothing = 0.1
    config.ema_decay = 0.0
    config.layer_decay = 1.0
    config.head_rate_factor = 1.0
    config.frozen_stages = 0
    config.head_only = False
    config.max_skipped_steps = 20

    config.fsdp = False
    config.accumulation = placeholder(int)
    config.remat = False
    config.deterministic = False
    config.profile_step = placeholder(int)

    config.log_every = 100
    config.eval_every = placeholder(int)
    config.checkpoint_every = placeholder(int)
    config.checkpoint_minutes = 15.0
    config.keep_checkpoints = 3
    config.use_checkpoint = "newest"
    config.best_metric = placeholder(str)
    config.early_stopping_rounds = placeholder(int)
    config.callbacks = placeholder(tuple)
    return config.lock()


def get_train_1k_config(
    name: str, drop_path: float, image_size: int, window: int | None = None
) -> ConfigDict:
    """Returns the official recipe for training the model `name` on ImageNet-1k from scratch."""
    config = get_config()
    config.model.update(name=name, drop_path=drop_path, window=window)
    config.image_size = image_size
    return config


def get_pretrain_22k_config(name: str, drop_path: float) -> ConfigDict:
    """Returns the official ImageNet-22k recipe. TFDS lacks that dataset, so set `data.source`."""
    config = get_config()
    config.model.update(name=name, drop_path=drop_path)
    config.data.source = None
    config.update(batch_size=4096, epochs=90, warmup_fraction=5 / 90)
    config.learning_rate = config.get_ref("batch_size").to_float() * 1.25e-4 / 512
    if "v2" in name:
        config.update(image_size=192, weight_decay=0.1)
        config.model.window = 12
    return config


def get_finetune_1k_config(
    name: str, drop_path: float, init_from: str, image_size: int = 224
) -> ConfigDict:
    """Returns the official recipe for fine-tuning on ImageNet-1k, from 22k or from 224 px."""
    config = get_config()
    window = image_size // (16 if "v2" in name else 32)
    config.model.update(name=name, drop_path=drop_path, window=window)
    squash = image_size == 384
    config.data.update(eval_squash=squash, eval_crop=1.0 if squash else 0.875)
    config.update(init_from=init_from, image_size=image_size)
    config.update(epochs=30, warmup_fraction=5 / 30, weight_decay=1e-8)
    config.learning_rate = config.get_ref("batch_size").to_float() * 2e-5 / 512
    return config


def get_dense_config(task: str, name: str | None, drop_path: float) -> ConfigDict:
    """Returns the base of OpenMMLab's recipes. If `name` is None, the weights select the model."""
    config = get_config()
    config.update(task=task, init_from=name or "swin_t", batch_size=16)
    config.update(decay_biases=True, clip_norm=0.0)
    config.model.update(name=name, drop_path=drop_path)
    config.data.source = None
    return config

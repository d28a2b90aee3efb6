"""The format of Hugging Face's transformers."""

import re
from typing import Any, ClassVar

from swin_jax.inputs import imagenet
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.classifier import ClassifierSpec
from swin_jax.models.heads.upernet import POOL_SCALES, UperNetSpec
from swin_jax.models.numerics import NORM_EPSILON
from swin_jax.models.parameters import Params
from swin_jax.models.variants import Architecture
from swin_jax.pretrained.formats import loading_code
from swin_jax.pretrained.formats.base import FileContent, ModelFiles, Tensors
from swin_jax.pretrained.formats.image_processor import (
    create_image_processor,
    parse_image_processor,
)
from swin_jax.pretrained.formats.keys import OFFICIAL_BLOCK_MODULES, OFFICIAL_LEAVES, KeyTable
from swin_jax.pretrained.formats.mmdetection import OPENMMLAB_HEAD_MODULES
from swin_jax.pretrained.formats.model_args import get_family, get_model_args
from swin_jax.pretrained.formats.pytorch import PyTorchFormat, describe_stage, format_json
from swin_jax.pretrained.metadata import (
    CheckpointMetadata,
    check_supported,
    parse_labels,
    parse_square_size,
    read_json_object,
)
from swin_jax.pretrained.weights import PLACEHOLDER_CLASSES_22K, Weights

# transformers 5 renames these in memory, so a state dict saved by hand has the names on the left.
_SAVED_NAMES = {
    ".attention.q_proj.": ".attention.self.query.",
    ".attention.k_proj.": ".attention.self.key.",
    ".attention.v_proj.": ".attention.self.value.",
    ".attention.o_proj.": ".attention.output.dense.",
    ".attention.relative_position_bias.": ".attention.self.",
    ".mlp.fc1.": ".intermediate.dense.",
    ".mlp.fc2.": ".output.dense.",
}
_UPERNET_MODULES = OPENMMLAB_HEAD_MODULES[UperNetSpec] | {
    "classifier": "decode_head.classifier",
    "auxiliary_classifier": "auxiliary_head.classifier",
}
_UPERNET_USAGE = (
    "`model(preprocess(image))` has logits for each pixel of the resized Pillow image."
    " `labels[i]` names class `i`."
)


class TransformersFormat(PyTorchFormat):
    name = "transformers"
    exported_heads: ClassVar = {
        ClassifierSpec: loading_code.CLASSIFIER_USAGE,
        UperNetSpec: _UPERNET_USAGE,
    }
    table = KeyTable(
        modules={
            "backbone.embed.proj": "swin.embeddings.patch_embeddings.projection",
            "backbone.embed.norm": "swin.embeddings.norm",
            "norm": "swin.layernorm",
            "head": "classifier",
        },
        merge="swin.encoder.layers.{previous}.downsample",
        blocks="swin.encoder.layers.{stage}.blocks",
        block_modules={
            **OFFICIAL_BLOCK_MODULES,
            "norm1": "layernorm_before",
            "attention": "attention.self",
            "attention.qkv": "attention.self.query attention.self.key attention.self.value",
            "attention.proj": "attention.output.dense",
            "attention.position_mlp.fc1": "attention.self.continuous_position_bias_mlp.0",
            "attention.position_mlp.fc2": "attention.self.continuous_position_bias_mlp.2",
            "norm2": "layernorm_after",
            "mlp.fc1": "intermediate.dense",
            "mlp.fc2": "output.dense",
        },
        head_modules={UperNetSpec: _UPERNET_MODULES},
        leaves=OFFICIAL_LEAVES | {"q_bias": "query.bias", "v_bias": "value.bias"},
        conv_bn_modules={"bn": "batch_norm"},
        absolute_position="swin.embeddings.position_embeddings",
        stage_norm="hidden_states_norms.stage{next}",
    )

    def parse_config(
        self, config: dict[str, Any], files: ModelFiles, origin: str
    ) -> CheckpointMetadata | None:
        if "pretrained_cfg" in config or not config.keys() & {"model_type", "id2label"}:
            return None
        if config.get("model_type") == "upernet":
            pool_scales = tuple(config.get("pool_scales", POOL_SCALES))
            check_supported(pool_scales == POOL_SCALES, origin, f"has pool_scales {pool_scales}")
            config = config["backbone_config"] | {
                "id2label": config.get("id2label"),
                "image_size": UperNetSpec.default_image_size,
            }
        model_type = config.get("model_type", "swin")
        check_supported(model_type in ("swin", "swinv2"), origin, f"is a {model_type}")
        for key, value in (("hidden_act", "gelu"), ("layer_norm_eps", NORM_EPSILON)):
            check_supported(
                config.get(key, value) == value, origin, f"has {key} {config.get(key)!r}"
            )

        labels = parse_labels(config.get("id2label") or ())
        problem_type = config.get("problem_type") or ("regression" if len(labels) == 1 else "")
        has_default_labels = labels == tuple(f"LABEL_{row}" for row in range(len(labels)))
        size, warning = parse_square_size(config.get("image_size", 224))
        preprocessing = None
        if processor_path := files.find_sidecar("preprocessor_config.json"):
            preprocessing, warning = parse_image_processor(read_json_object(processor_path))
            size = preprocessing.size
        return CheckpointMetadata(
            depths=tuple(config.get("depths", ())),
            image_size=size,
            window=config.get("window_size", 7),
            pretrained_windows=tuple(config.get("pretrained_window_sizes") or ()),
            preprocessing=preprocessing,
            labels=() if has_default_labels else labels,
            compatibility_warning=warning,
            problem_type="" if problem_type == "single_label_classification" else problem_type,
        )

    def normalize_keys(self, tensors: Tensors) -> Tensors:
        """Also accepts V2's prefix, a bare SwinModel, a backbone and the names in memory."""

        def add_model_prefix(key: str) -> str:
            key = re.sub(r"\bswinv2\.", "swin.", key)
            return re.sub(r"backbone\.(?=embeddings|encoder)", "backbone.swin.", key)

        def convert_to_saved_name(key: str) -> str:
            for memory_name, saved_name in _SAVED_NAMES.items():
                key = key.replace(memory_name, saved_name)
            return re.sub(r"^(?=(embeddings|encoder|layernorm)\.)", "swin.", key)

        tensors = super().normalize_keys({add_model_prefix(k): v for k, v in tensors.items()})
        if not any(".layernorm_before." in key for key in tensors):
            return tensors  # another library's model, whose wrapper may have the prefix "encoder."
        return {convert_to_saved_name(key): tensor for key, tensor in tensors.items()}

    def is_unused_key(self, key: str, head: HeadSpec) -> bool:
        """A backbone is saved with the classifier's last norm, which it does not use."""
        return super().is_unused_key(key, head) or (
            head.dense and key.startswith("swin.layernorm.")
        )

    def get_default_preprocessing(self, architecture: Architecture) -> Preprocessing:
        return Preprocessing(architecture.image_size, 1.0, squash=True)

    def has_official_class_order(self, metadata: CheckpointMetadata) -> bool:
        """Its copies of the authors' weights have lemmas as labels, and not WordNet ids."""
        labels = metadata.labels
        return not labels or labels[0].startswith(("organism", PLACEHOLDER_CLASSES_22K[0]))

    def supports_family(self, family: str, has_absolute_position: bool) -> bool:
        return family == "swin" or super().supports_family(family, has_absolute_position)

    def find_unsupported_feature(self, architecture: Architecture, head: HeadSpec) -> str:
        if reason := super().find_unsupported_feature(architecture, head):
            return reason
        if head.dense and len(architecture.depths) < 3:
            return "transformers' UperNet needs three stages or more"
        return ""

    def find_stage_mismatch(self, architecture: Architecture, stage: int) -> str:
        feature_map = describe_stage(architecture, stage)
        if architecture.image_size % architecture.patch:
            return "transformers pads the image to a multiple of the patch size"
        if architecture.mixer == "cosine":
            assumed_side = architecture.get_stage_resolution(0) >> stage
            is_too_small = assumed_side < architecture.get_stage_resolution(stage)
            if is_too_small and assumed_side <= architecture.window:
                return f"transformers sizes the window for a feature map smaller than {feature_map}"
        elif architecture.stage_window(stage) < architecture.stage_window(0):
            return f"transformers cannot shrink its bias table to {feature_map}"
        return ""

    def create_buffers(self, architecture: Architecture) -> Tensors:
        return {} if architecture.mixer == "cosine" else super().create_buffers(architecture)

    def build_state_dict(
        self, params: Params, architecture: Architecture, head: HeadSpec
    ) -> Tensors:
        tensors = super().build_state_dict(params, architecture, head)
        prefix = "" if head.dense else f"{get_family(architecture)}."
        return {key.replace("swin.", prefix, 1): tensor for key, tensor in tensors.items()}

    def create_config(self, weights: Weights) -> dict[str, Any]:
        arguments = get_model_args(weights.architecture)
        image_size = arguments.pop("img_size")
        labels = weights.class_names
        if isinstance(weights.head, UperNetSpec):
            stages = [f"stage{stage + 1}" for stage in weights.architecture.stages]
            config = {
                "model_type": "upernet",
                "architectures": ["UperNetForSemanticSegmentation"],
                "backbone_config": {"model_type": "swin", "out_features": stages, **arguments},
                "hidden_size": weights.head.width,
                "use_auxiliary_head": bool(weights.head.auxiliary_width),
                "auxiliary_channels": weights.head.auxiliary_width,
            }
        else:
            if labels == imagenet.load_synsets_1k():  # import recognises only the complete list
                labels = tuple(imagenet.load_lemmas_1k().values())
            family = get_family(weights.architecture)
            config = {
                "model_type": family,
                "architectures": [f"{family.title()}ForImageClassification"],
                "use_absolute_embeddings": arguments.pop("ape", False),
                "image_size": image_size,
                **arguments,
            }
        label_to_id = {label: row for row, label in enumerate(labels)}
        return config | {"id2label": dict(enumerate(labels)), "label2id": label_to_id}

    def create_extra_files(self, weights: Weights, tensors: Tensors) -> dict[str, FileContent]:
        processor = format_json(create_image_processor(weights.preprocessing))
        return super().create_extra_files(weights, tensors) | {
            "preprocessor_config.json": processor
        }

    def generate_loading_code(self, weights: Weights, directory: str) -> str:
        preprocessing = weights.preprocessing
        if isinstance(weights.head, UperNetSpec):
            imports = ["from transformers import UperNetForSemanticSegmentation"]
            body = [
                "model = UperNetForSemanticSegmentation.from_pretrained(directory).eval()",
                "labels = model.config.id2label",
            ]
            return loading_code.generate_dense_program(imports, directory, preprocessing, body)
        resize_transforms = loading_code.generate_resize_transforms(preprocessing)
        imports = [
            "from torchvision import transforms as T",
            "from transformers import AutoImageProcessor, AutoModelForImageClassification",
        ]
        body = [
            "model = AutoModelForImageClassification.from_pretrained(directory).eval()",
            "processor = AutoImageProcessor.from_pretrained(directory)",
            "# The processor can crop too, but its crop may be one pixel off the one in training.",
            f"crop = T.Compose([{', '.join(resize_transforms)}])",
            'options = dict(do_resize=False, do_center_crop=False, return_tensors="pt")',
            "preprocess = lambda image: processor(crop(to_rgb(image)), **options).pixel_values",
            "labels = model.config.id2label",
        ]
        return loading_code.generate_program(imports, directory, preprocessing, body)

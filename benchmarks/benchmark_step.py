"""Builds the step functions that training and prediction run, with synthetic arguments."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from swin_jax import configs, tasks
from swin_jax.inputs import sources
from swin_jax.inputs.loader import sampler
from swin_jax.tasks.dense import DenseTask
from swin_jax.tasks.resolve import resolve_config
from swin_jax.training.mesh import (
    bind_mesh,
    get_batch_sharding,
    get_replicated_sharding,
    get_state_shardings,
    put_on_devices,
)
from swin_jax.training.step import StepInputs
from swin_jax.training_setup import StepBuilder


def create_benchmark_config(name: str, batch_size: int, **overrides: Any) -> ConfigDict:
    """Returns the resolved config `name` on synthetic data. `overrides` takes dotted keys."""
    config = configs.load(name)
    config.update_from_flattened_dict(
        {"data.source": "synthetic", "batch_size": batch_size} | overrides
    )
    if batch_size % 2:  # Mixup and CutMix operate on pairs of images
        config.augment.update(mixup_alpha=0.0, cutmix_alpha=0.0)
    return resolve_config(config)


class BenchmarkStep:
    """The jitted training or inference step of a config.

    Args:
        config: A resolved config, as `create_benchmark_config` returns.
        mode: "train" for `step(state, batch, inputs)`, or "infer" for `step(params, batch)`.
        kernels: "fused", "cudnn" or "plain".
        mesh: The device mesh. An abstract or compile-only mesh is sufficient for tracing.
    """

    def __init__(self, config: ConfigDict, mode: str, kernels: str, mesh: Mesh) -> None:
        self.config = config
        self.mode = mode
        self.mesh = mesh
        source = sources.open_source(tasks.create_source_request(config))
        self.dataset = source.open_split("train")
        task_class = tasks.get_definition(config.task).import_task_class()
        self.task = task_class(config, self.dataset.class_names, kernels)
        if mode == "train":
            builder = StepBuilder(self.task, mesh, total_steps=375_000)
            self.step = builder.create_step()
            self.compute_step_inputs = builder.compute_step_inputs
            self.create_state = builder.create_state
        else:
            options = self.task.compiler_options
            self.step = jax.jit(bind_mesh(mesh, self.task.forward), compiler_options=options)
            self.create_state = lambda params: params
        self.abstract_state = jax.eval_shape(self.create_state, self.task.abstract_params)
        self.shardings = get_state_shardings(self.abstract_state, mesh, config.fsdp)

    def create_batch(self, batch_size: int) -> dict[str, Any]:
        """Returns the first `batch_size` examples of the dataset, collated on the host."""
        transform = self.task.create_train_transform(self.dataset)

        def create_example(index: int) -> Any:
            image, target = self.dataset.read(index)
            if self.mode == "infer" and isinstance(self.task, DenseTask):
                examples = self.task.create_inference_inputs(image)[0]
                return examples[0]
            return transform(image, target, sampler.ExampleContext(self.config.seed, 0, index))

        return sampler.collate_examples([create_example(index) for index in range(batch_size)])

    def trace_step(self) -> jax.stages.Traced:
        """Traces the step on an abstract state and batch, which need no device memory."""

        def create_abstract_array(
            array: Any, sharding: Any, shape: Any = None
        ) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape or array.shape, array.dtype, sharding=sharding)

        batch = {
            name: create_abstract_array(
                array, get_batch_sharding(self.mesh), (self.config.batch_size, *array.shape[1:])
            )
            for name, array in self.create_batch(1).items()
        }
        state = jax.tree.map(create_abstract_array, self.abstract_state, self.shardings)
        if self.mode == "infer":
            return self.step.trace(state, batch)
        scalars = (np.int32(0), np.float32(0), np.bool_(0))
        inputs = [create_abstract_array(x, get_replicated_sharding(self.mesh)) for x in scalars]
        return self.step.trace(state, batch, StepInputs(*inputs))

    def compile_step(self) -> jax.stages.Compiled:
        return self.trace_step().lower().compile()


class StepRunner:
    """Compiles a `BenchmarkStep` and initializes a model. Each call runs it on the same batch."""

    def __init__(self, step: BenchmarkStep) -> None:
        self.compiled = step.compile_step()
        self.step = step
        params = put_on_devices(jax.device_get(step.task.initialize_params(None)), step.mesh)
        self.state = jax.jit(step.create_state, out_shardings=step.shardings)(params)
        self.result = self.state
        self.batch = {
            name: jax.make_array_from_callback(
                array.shape, get_batch_sharding(step.mesh), array.__getitem__
            )
            for name, array in step.create_batch(step.config.batch_size).items()
        }

    def __call__(self) -> None:
        if self.step.mode == "train":
            inputs = self.step.compute_step_inputs(self.result.step)
            self.result = self.compiled(self.result, self.batch, inputs)
        else:
            self.result = self.compiled(self.state, self.batch)

    def block_until_ready(self) -> None:
        jax.block_until_ready(self.result)

"""Cross-compiles the training and inference steps for an H100 and estimates their memory traffic.

    pip install -e . "jax[cuda13]"
    python benchmarks/h100_cost.py --model=swin_b --kernels=plain
    python benchmarks/h100_cost.py --model=mask_rcnn_swin_t --batch=2

No GPU is needed. Traffic is the total size of the operands and results of every kernel launch. It
is an estimate, not a measurement: it ignores caches and repeated reads within a kernel.
"""

import argparse
import collections
import json
import math
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
from benchmark_step import BenchmarkStep, create_benchmark_config
from jax.experimental import topologies

H100_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  clock_rate_ghz: 1.98 core_count: 132 fpus_per_core: 128
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  shared_memory_per_core: 233472 shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_core_limit: 2048 threads_per_block_limit: 1024 threads_per_warp: 32
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
MODES = ("train", "infer")
NON_KERNEL_OPS = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "after-all")


def create_h100_mesh(device_count: int = 1) -> jax.sharding.Mesh:
    """Returns a compile-only mesh of `device_count` H100s (at most 8) on one host."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_TARGET_CONFIG, topology=f"1x1x{device_count}"
    )
    return jax.sharding.Mesh(topology.devices, "data", axis_types=(jax.sharding.AxisType.Auto,))


class Instruction(NamedTuple):
    """One HLO instruction."""

    size: int  # result size in bytes
    operation: str
    operands: list[str]
    attributes: str  # the text after the operand list


Computation = dict[str, Instruction]


def parse_hlo(text: str) -> dict[str, Computation]:
    """Returns an optimized HLO module's computations by name. The entry computation is "ENTRY"."""
    module: dict[str, Computation] = {}
    for line in text.splitlines():
        if line.startswith(("%", "ENTRY")):
            computation = module[line.split()[0]] = {}
        elif match := re.match(r" +(?:ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)", line):
            name, result_type, operation, operand_text, attributes = match.groups()
            arrays = re.findall(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]", result_type)
            if "__cu" in attributes and arrays[-1][0] in ("s8", "u8"):
                arrays.pop()  # the cuBLAS or cuDNN workspace
            bit_count = sum(
                int(re.sub(r"\D", "", dtype) or 8) * math.prod(map(int, re.findall(r"\d+", shape)))
                for dtype, shape in arrays
            )
            operands = re.findall(r"%[^\s,]+", operand_text)
            computation[name] = Instruction(bit_count // 8, operation, operands, attributes)
    return module


def iterate_kernel_launches(
    module: dict[str, Computation], name: str = "ENTRY"
) -> Iterator[tuple[str, int]]:
    """Yields the category and the traffic in bytes of each kernel launch in computation `name`.

    An operand counts at its full size, even if the kernel reads only a slice of it.
    """
    for instruction in module[name].values():
        operation = instruction.operation
        attributes = instruction.attributes
        if operation in ("call", "while"):
            trip_match = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
            trip_count = int(trip_match[1]) if trip_match else 1
            body_name = re.search(r"(?:body|to_apply)=(%[^\s,]+)", attributes)[1]
            yield from list(iterate_kernel_launches(module, body_name)) * trip_count
        elif operation not in NON_KERNEL_OPS:
            if "mosaic_gpu" in attributes and (
                pallas_match := re.search(r"(\w+)/mpmd_map", attributes)
            ):
                category = pallas_match[1]
            elif "__cu" in attributes:
                category = "cuBLAS or cuDNN"
            else:
                category = "XLA-generated"
            read_bytes = sum(module[name][operand].size for operand in set(instruction.operands))
            yield category, read_bytes + instruction.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="swin_t")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--kernels", default="fused", choices=("fused", "cudnn", "plain"))
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    config = create_benchmark_config(args.model, args.batch, dtype="bfloat16")
    results = vars(args)
    for mode in args.modes:
        benchmark_step = BenchmarkStep(config, mode, args.kernels, create_h100_mesh())
        start_time = time.perf_counter()
        compiled = benchmark_step.compile_step()
        results[f"{mode}_compile_seconds"] = round(time.perf_counter() - start_time, 1)
        traffic = collections.Counter()
        launch_counts = collections.Counter()
        for category, byte_count in iterate_kernel_launches(parse_hlo(compiled.as_text())):
            traffic[category] += byte_count
            launch_counts[category] += 1
        print(f"\n{mode:22}{'launches':>10}{'GB':>8}")
        for category, byte_count in traffic.most_common():
            print(f"{category:22}{launch_counts[category]:10}{byte_count / 1e9:8.2f}")
        results[f"{mode}_traffic_gb"] = round(traffic.total() / 1e9, 2)
        memory = compiled.memory_analysis()
        results[f"{mode}_temp_gb"] = round(memory.temp_size_in_bytes / 1e9, 2)
        results[f"{mode}_arguments_gb"] = round(memory.argument_size_in_bytes / 1e9, 2)
    print(json.dumps(results))


if __name__ == "__main__":
    main()

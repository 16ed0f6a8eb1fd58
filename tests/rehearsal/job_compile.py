"""Compile FlexAttention, as vlmpack calls it, for GPUs that are not here. Nothing is run.

    python job_compile.py CASES

CASES is a JSON list of [architecture, rule, lengths, heads, key heads, head size, dtype]. For each,
a line gives the bytes of shared memory that the forward and the backward kernel need. It changes
torch for good, and so has a process of its own.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from support import trees
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor import codecache, debug, decomposition, graph, virtualized
from torch._inductor.runtime import triton_helpers
from torch.nn.attention import flex_attention as front
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from vlmpack.models.attention.row_kernels import flex_options

SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448}
GPU = torch.device("cuda:0")


class Compiled(BaseException):
    """Carries a result out through the compiler's own handlers."""


def pretend_to_have(architecture):
    major, minor = divmod(architecture, 10)
    card = SimpleNamespace(name=f"sm_{architecture}", major=major, minor=minor, gcnArchName="")
    vars(card).update(warp_size=32, multi_processor_count=100, regs_per_multiprocessor=1 << 16)
    vars(card).update(max_threads_per_block=1024, max_threads_per_multi_processor=1536)
    vars(card).update(total_memory=24 << 30, L2_cache_size=40 << 20)
    card.shared_memory_per_block_optin = SHARED_MEMORY[architecture]
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = lambda *_: card
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda *_: (major, minor)
    CudaInterface.get_compute_capability = lambda *_: architecture
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)


def compile_first_choice(name, choices, *_, **__):
    request = choices[0].bmreq
    module = codecache.PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
    tuner = getattr(module, request.kernel_name)
    raise Compiled(tuner._precompile_config(tuner.configs[0]).kernel.metadata.shared)


def shared_memory_of(traced):
    """The graph was traced on a CPU, since autograd wants a real GPU, and is moved here."""

    def moved(tensor):
        with tensor.fake_mode:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU
            )

    for part in traced.modules():
        for node in part.graph.nodes if hasattr(part, "graph") else ():
            node.kwargs = tree_map_only(torch.device, lambda _: GPU, dict(node.kwargs))
            node.args = tree_map_only(torch.device, lambda _: GPU, node.args)
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(torch.Tensor, moved, node.meta["val"])
    inputs = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(inputs)
    with virtualized.V.set_fake_mode(mode), virtualized.V.set_debug_handler(debug.DebugContext()):
        lowering = graph.GraphLowering(traced, inputs, mode.shape_env, is_inference=True)
        try:
            with virtualized.V.set_graph_handler(lowering):
                lowering.run(*inputs)
        except Compiled as result:
            return result.args[0]
    raise AssertionError("No attention kernel was made.")


def rehearse(architecture, rule, lengths, heads, key_heads, size, dtype):
    """A second length gets the kernel for any length, which is the one that most steps run."""

    def both_passes(*arguments, **options):
        passes = torch._functorch.partitioners.default_partition(*arguments, **options)
        raise Compiled(*map(shared_memory_of, passes))

    def backend(traced, inputs):
        if length != lengths[-1]:
            return lambda *_: [torch.empty(0)]
        assert any(isinstance(each, torch.SymInt) for each in inputs) == (len(lengths) > 1)
        table = decomposition.select_decomp_table()
        how = {"fw_compiler": None, "partition_fn": both_passes, "decompositions": table}
        return aot_autograd(**how)(traced, inputs)

    pretend_to_have(architecture)
    torch._dynamo.reset()
    attend = torch.compile(front.flex_attention, backend=backend)
    try:
        for length in lengths:
            shapes = [(1, length, count, size) for count in (heads, key_heads, key_heads)]
            states = [torch.empty(each, dtype=getattr(torch, dtype)) for each in shapes]
            states = [each.transpose(1, 2).requires_grad_() for each in states]
            blocks = trees.blocks(rule, length)
            options = flex_options(states[0], blocks, SHARED_MEMORY[architecture])
            attend(*states, None, blocks.flex_mask, 0.1, enable_gqa=True, kernel_options=options)
    except Compiled as result:
        return result.args


if __name__ == "__main__":
    import torch._inductor.kernel.flex.flex_attention

    front._validate_device = triton_helpers.set_driver_to_gpu = lambda *_: None
    torch._inductor.config.use_static_cuda_launcher = False
    for name in ("flex_attention", "flex_decoding"):
        templates = sys.modules[f"torch._inductor.kernel.flex.{name}"]
        templates.autotune_select_algorithm = compile_first_choice
    for case in json.loads(sys.argv[1]):
        print(json.dumps([SHARED_MEMORY[case[0]], *rehearse(*case)]), flush=True)

"""Times one workload in PyTorch, for `benchmarks.speed`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks import torch_captioner
from benchmarks.workload import (
    BEAM_COUNT,
    CAPTION_COUNT,
    CAPTION_LENGTH,
    IMAGE_SIZE,
    SUPPRESSED_EOS_BIAS,
    VOCAB_SIZE,
    Workload,
    parse_workload,
    print_measurement,
)
from rsic_jax.runtime import retain_freed_memory


def build_function(workload: Workload) -> Callable[[], object]:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if workload.use_gpu:  # autocast keeps the deformable convolution in float32: allow TF32
        torch.set_float32_matmul_precision("high")
    config, device = (
        torch_captioner.CONFIG_BY_MODEL_SIZE[workload.model_size],
        "cuda" if workload.use_gpu else "cpu",
    )
    encoder, decoder = torch_captioner.Encoder(config), torch_captioner.Decoder(config)
    if not workload.use_offsets:
        for layer in encoder.deformable[1:3]:
            layer[0] = nn.Conv2d(config.width, config.width, 3, padding=1, bias=False)
    encoder.to(device, memory_format=torch.channels_last).train(workload.task == "train")
    decoder.to(device).train(workload.task == "train")
    images = torch.randn(workload.batch_size, 3, IMAGE_SIZE, IMAGE_SIZE)
    images = images.to(device, memory_format=torch.channels_last)
    autocast = torch.autocast(device, torch.bfloat16, enabled=workload.use_gpu)

    def maybe_compile(function: Callable) -> Callable:
        if workload.torch_mode == "eager":
            return function
        options = {
            "freezing": workload.task == "caption",
            "triton.cudagraphs": workload.torch_mode == "graphs",
        }
        return torch.compile(function, options=options)

    if workload.task == "caption":
        decoder.output_heads[2].bias.data[torch_captioner.EOS] = SUPPRESSED_EOS_BIAS
        encode = maybe_compile(lambda images: encoder(*encoder.run_backbone(images)))
        init_cache = decoder.init_cache

        def init_compiled_cache(regions: Tensor, beam_count: int) -> tuple:
            step, state = init_cache(regions, beam_count)
            return maybe_compile(step), state

        decoder.init_cache = init_compiled_cache

        def caption_images() -> Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            with torch.no_grad(), autocast:
                return decoder.run_beam_search(encode(images), BEAM_COUNT, CAPTION_LENGTH)[0].cpu()

        return caption_images

    captions = torch.randint(
        4, VOCAB_SIZE, (workload.batch_size, CAPTION_COUNT, CAPTION_LENGTH + 1), device=device
    )
    groups = [{"params": encoder.parameters(), "lr": 1e-4}, {"params": decoder.parameters()}]
    optimizer = torch.optim.Adam(groups, lr=3e-4, fused=True)
    cached_features = encoder.run_backbone(images) if config.freeze_backbone else None
    compute_loss = maybe_compile(
        lambda images: decoder.compute_loss(
            encoder(*(cached_features or encoder.run_backbone(images))), captions
        )
    )

    def run_step() -> float:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        with autocast:
            loss = compute_loss(images)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


if __name__ == "__main__":
    retain_freed_memory()  # this project's allocator setting speeds PyTorch up too
    workload = parse_workload()
    print_measurement(
        workload, build_function(workload), torch.cuda.max_memory_allocated, torch.cuda.empty_cache
    )

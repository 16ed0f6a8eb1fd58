"""Qwen's patch embedding as the matrix product that it is.

With CUDA, torch 2.9 runs that Conv3d 10 to 20 times slower (pytorch issue 174051).
"""

from torch import Tensor, nn

from vlmpack.models.attention import row_kernels


def embed_patches_by_product(model: nn.Module) -> None:
    for each in model.modules():
        if isinstance(each, nn.Conv3d):
            how = each.stride, each.padding, each.dilation, each.groups
            if how == (each.kernel_size, (0, 0, 0), (1, 1, 1), 1):
                vars(each)["_conv_forward"] = _convolve


def _convolve(patches: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if patches.device.type not in row_kernels.DEVICES or patches.shape[1:] != weight.shape[1:]:
        return nn.functional.conv3d(patches, weight, bias, weight.shape[2:])
    return nn.functional.linear(patches.flatten(1), weight.flatten(1), bias)[..., None, None, None]

"""The bundled kernels, their parameters and their planted faults."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Parameter:
    default: int | float  # an int default means that only whole numbers are valid
    meaning: str
    minimum: int | float


@dataclass(frozen=True)
class Kernel:
    name: str
    summary: str
    params: dict[str, Parameter]  # in the order of the `Shape` struct in kernels/<name>.cu
    faults: dict[str, str]


_DCN = Kernel(
    name="dcn",
    summary="Modulated deformable convolution (DCNv2)",
    params={
        "batch": Parameter(2, "images", 1),
        "channels": Parameter(2, "input channels, a multiple of offset_groups", 1),
        "out_channels": Parameter(2, "output channels", 1),
        "height": Parameter(4, "image height", 1),
        "width": Parameter(4, "image width", 1),
        "kernel_size": Parameter(3, "taps per axis", 1),
        "stride": Parameter(1, "pixels between outputs", 1),
        "pad_h": Parameter(1, "zero rows above and below", 0),
        "pad_w": Parameter(0, "zero columns left and right", 0),
        "dilation": Parameter(1, "pixels between taps", 1),
        "offset_groups": Parameter(1, "channel groups with their own offsets and mask", 1),
        "input_scale": Parameter(0.01, "the image is uniform between 0 and this", 0.0),
    },
    faults={
        "pad-swap": "the input gradient uses pad_h for both axes",
        "empty-output": "the forward adds into unwritten memory",
        "race": "a plain += in place of atomicAdd; loses updates on CUDA only",
    },
)

_DCN_POOL = Kernel(
    name="dcn_pool",
    summary="Deformable position-sensitive RoI pooling",
    params={
        "batch": Parameter(2, "images", 1),
        "out_channels": Parameter(2, "output channels, a multiple of classes", 1),
        "height": Parameter(5, "feature map height", 1),
        "width": Parameter(5, "feature map width", 1),
        "rois": Parameter(3, "regions of interest", 1),
        "pooled_size": Parameter(3, "output bins per axis", 1),
        "group_size": Parameter(1, "position-sensitive channel groups per axis", 1),
        "part_size": Parameter(3, "offset cells per axis", 1),
        "samples": Parameter(2, "samples per bin and axis", 1),
        "classes": Parameter(1, "channel groups with their own offsets", 1),
        "spatial_scale": Parameter(0.25, "feature map pixels per RoI pixel", 0.001),
        "trans_std": Parameter(0.1, "scale of the offsets; at 0 their gradient is zero", 0.0),
    },
    faults={"unscaled-offsets": "the offset gradient leaves out trans_std"},
)

_CORRELATION = Kernel(
    name="correlation",
    summary="FlowNet's correlation of two feature maps",
    params={
        "batch": Parameter(1, "image pairs", 1),
        "channels": Parameter(2, "channels of each map", 1),
        "height": Parameter(6, "map height", 1),
        "width": Parameter(6, "map width", 1),
        "pad": Parameter(0, "zero pixels on every side", 0),
        "kernel_size": Parameter(3, "patch size, odd", 1),
        "max_displacement": Parameter(1, "farthest shift of the second map", 0),
        "stride1": Parameter(1, "pixels between outputs", 1),
        "stride2": Parameter(1, "pixels between shifts", 1),
    },
    faults={
        "short-padding": "the backward reads index -1 while pad is less than the farthest shift",
        "dense-cotangent": "the backward reads a strided or stride-0 cotangent as dense",
        "int-offsets": "the forward keeps its offsets in 32 bits; harmless below 2^31 elements",
    },
)

_CONV = Kernel(
    name="conv",
    summary="1-d, 2-d and 3-d convolution by im2col and col2im",
    params={
        "dims": Parameter(2, "spatial axes: 1, 2 or 3", 1),
        "batch": Parameter(1, "images", 1),
        "channels": Parameter(2, "input channels", 1),
        "out_channels": Parameter(2, "output channels", 1),
        "size": Parameter(4, "length of each spatial axis", 1),
        "kernel_size": Parameter(2, "taps per axis", 1),
        "stride": Parameter(1, "pixels between outputs", 1),
        "pad": Parameter(0, "zero pixels on every side", 0),
        "dilation": Parameter(1, "pixels between taps", 1),
    },
    faults={
        "surplus-threads": "im2col runs K times too many threads for K taps; harmless at kernel_size 1",
        "default-stream": "the kernels are launched on the default stream; harmless while that is torch's",
    },
)

KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in (_DCN, _DCN_POOL, _CORRELATION, _CONV)}

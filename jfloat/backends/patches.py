"""The geometry of a convolution, which is the matmul of its input's patches with its kernel."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfloat.tiling import Shape


class Patches(NamedTuple):
    """How a kernel slides over an input of [pixels, channels], or over a stack of such groups.

    Every field but `batch_size` has an entry for each spatial axis.
    """

    batch_size: int
    input_shape: Shape
    kernel_shape: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    kernel_dilation: Shape

    @property
    def pixel_count(self) -> int:
        """The number of rows of the input."""
        return self.batch_size * math.prod(self.input_shape)

    @property
    def output_shape(self) -> Shape:
        """The spatial shape of the result."""
        return tuple(len(self._get_patch_indices(axis)) for axis in range(len(self.input_shape)))

    @property
    def covers_input(self) -> bool:
        """Whether every pixel is in some patch, so that the patches have the input's amax."""
        return all(
            length and np.isin(self._get_pixel_indices(axis), self._get_patch_indices(axis)).all()
            for axis, length in enumerate(self.input_shape)
        )

    def _get_pixel_indices(self, axis: int) -> np.ndarray:
        """Return the index of each pixel along an axis of the padded and dilated input."""
        return self.padding[axis][0] + self.input_dilation[axis] * np.arange(self.input_shape[axis])

    def _get_patch_indices(self, axis: int) -> np.ndarray:
        """Return the [patches, kernel length] indices that are read along that axis."""
        dilated_length = max((self.input_shape[axis] - 1) * self.input_dilation[axis] + 1, 0)
        length, dilation = self.kernel_shape[axis], self.kernel_dilation[axis]
        end = sum(self.padding[axis]) + dilated_length - (length - 1) * dilation
        return np.arange(0, end, self.strides[axis])[:, None] + dilation * np.arange(length)

    def extract(self, x: Array) -> Array:
        """Return a row for each output pixel, of kernel positions by channels (im2col)."""
        *group_shape, _, channel_count = x.shape
        x = x.reshape(math.prod(group_shape) * self.batch_size, *self.input_shape, channel_count)
        pairs = zip(self.padding, self.input_dilation, strict=True)
        padding = [(low, high, dilation - 1) for (low, high), dilation in pairs]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
        axes = zip(self.kernel_shape, self.strides, self.kernel_dilation, strict=True)
        for axis, (length, stride, dilation) in enumerate(axes, 1):
            span = max(x.shape[axis] - (length - 1) * dilation, 0)
            starts = [min(offset * dilation, x.shape[axis]) for offset in range(length)]
            x = jnp.stack([lax.slice_in_dim(x, s, s + span, stride, axis) for s in starts], -2)
        row_count = self.batch_size * math.prod(self.output_shape)
        return x.reshape(*group_shape, row_count, math.prod(self.kernel_shape) * channel_count)

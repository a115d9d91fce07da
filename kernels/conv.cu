// 1-d, 2-d and 3-d convolution by im2col.
//
//   columns[n, c·taps + k, p] = x[n, c, p·stride − pad + k·dilation], or 0 outside
//   Y = W·columns + bias
//
// p and k have one coordinate per axis.
// Faults: surplus-threads, where the caller launches conv_im2col with one thread per entry of columns, and
// default-stream, where it launches every kernel on stream 0.
#include "columns.cuh"

struct Shape {
  Index dims, batch, channels, out_channels, size, kernel_size, stride, pad, dilation;
  Index out_size, pixels, positions, taps;  // out_size per axis; the others over all axes
};

// The pixel that a tap of an output position reads, or -1 in the padding.
DEVICE Index pixel_under(const Shape& s, Index position, Index tap) {
  Index pixel = 0, axis_stride = 1;
  for (Index axis = 0; axis < s.dims; ++axis, axis_stride *= s.size) {
    const Index at = pop(position, s.out_size) * s.stride - s.pad + pop(tap, s.kernel_size) * s.dilation;
    if (!within(at, s.size)) return -1;
    pixel += at * axis_stride;
  }
  return pixel;
}

// The output position whose tap reads a pixel, or -1 if there is none.
DEVICE Index position_over(const Shape& s, Index pixel, Index tap) {
  Index position = 0, axis_stride = 1;
  for (Index axis = 0; axis < s.dims; ++axis, axis_stride *= s.out_size) {
    const Index start = pop(pixel, s.size) + s.pad - pop(tap, s.kernel_size) * s.dilation;
    if (start < 0 || start % s.stride != 0 || start / s.stride >= s.out_size) return -1;
    position += start / s.stride * axis_stride;
  }
  return position;
}

// One thread per (n, c, position), which writes all its taps. Surplus threads run past both tensors.
DEVICE void conv_im2col(Index thread, const Shape& s, const real* x, real* columns) {
  const Index position = pop(thread, s.positions), plane = thread;
  for (Index tap = 0; tap < s.taps; ++tap) {
    const Index pixel = pixel_under(s, position, tap);
    columns[(plane * s.taps + tap) * s.positions + position] =
        pixel < 0 ? real(0) : x[plane * s.pixels + pixel];
  }
}
KERNEL(conv_im2col)

// One thread per output element.
DEVICE void conv_forward(Index thread, const Shape& s, const real* columns, const real* weight,
                         const real* bias, real* out) {
  Index rest = thread;
  const Index position = pop(rest, s.positions), o = pop(rest, s.out_channels), n = rest;
  const Index rows = s.channels * s.taps;
  real sum = 0;
  for (Index row = 0; row < rows; ++row) {
    sum += weight[o * rows + row] * columns[(n * rows + row) * s.positions + position];
  }
  out[thread] = sum + bias[o];
}
KERNEL(conv_forward)

// dX = col2im(Wᵀ·dY), one thread per element of x. It gathers, so it needs no atomics.
DEVICE void conv_col2im(Index thread, const Shape& s, const real* weight, const real* grad_out,
                        real* grad_x) {
  Index rest = thread;
  const Index pixel = pop(rest, s.pixels), c = pop(rest, s.channels), n = rest;
  real sum = 0;
  for (Index tap = 0; tap < s.taps; ++tap) {
    const Index position = position_over(s, pixel, tap);
    if (position >= 0) sum += column_gradient(s, weight, grad_out, n, c * s.taps + tap, position);
  }
  grad_x[thread] = sum;
}
KERNEL(conv_col2im)

DEVICE void conv_weight_gradient(Index thread, const Shape& s, const real* columns, const real* grad_out,
                                 real* grad_weight, real* grad_bias) {
  weight_gradient(thread, s, columns, grad_out, grad_weight, grad_bias);
}
KERNEL(conv_weight_gradient)

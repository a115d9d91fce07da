// FlowNet's correlation: how well a patch of the first map matches each shifted patch of the second.
//
//   out[n,(dy,dx),oy,ox] = mean over c and the patch (j,i) of first[n,c,y+j,x+i] · second[n,c,y+j+dy,x+i+dx]
//
// The patch's centre is y = oy·stride1 + max_displacement + radius − pad, and likewise x. The shifts are the
// multiples of stride2 up to max_displacement. The padding is never stored.
// Faults: short-padding, int-offsets, and dense-cotangent, which is a missing .contiguous() in the caller.
#include "launch.cuh"

struct Shape {
  Index channels, height, width, pad, kernel_size, max_displacement, stride1, stride2;
  Index shifts, out_height, out_width;  // shifts per axis
};

#ifdef FAULT_INT_OFFSETS
using Offset = int;
#else
using Offset = Index;
#endif

DEVICE bool in_map(const Shape& s, Index y, Index x) { return within(y, s.height) && within(x, s.width); }

DEVICE Index shift_of(const Shape& s, Index step) { return (step - s.shifts / 2) * s.stride2; }

DEVICE real patch_size(const Shape& s) { return real(s.kernel_size * s.kernel_size * s.channels); }

// One thread per output element.
DEVICE void correlation_forward(Index thread, const Shape& s, const real* first, const real* second,
                                real* out) {
  Index rest = thread;
  const Index left = pop(rest, s.out_width) * s.stride1 + s.max_displacement - s.pad;
  const Index top = pop(rest, s.out_height) * s.stride1 + s.max_displacement - s.pad;
  const Index dx = shift_of(s, pop(rest, s.shifts));
  const Index dy = shift_of(s, pop(rest, s.shifts));
  const Index n = rest, plane = s.height * s.width;
  const Offset sample = Offset(n * s.channels * plane);

  real sum = 0;
  for (Index y = top; y < top + s.kernel_size; ++y) {
    for (Index x = left; x < left + s.kernel_size; ++x) {
      if (!in_map(s, y, x) || !in_map(s, y + dy, x + dx)) continue;
      const real* a = first + sample + y * s.width + x;
      const real* b = second + sample + (y + dy) * s.width + x + dx;
      for (Index c = 0; c < s.channels; ++c) sum += a[c * plane] * b[c * plane];
    }
  }
  out[Offset(thread)] = sum / patch_size(s);
}
KERNEL(correlation_forward)

// The outputs, along one axis, whose patch in the first map holds a coordinate.
struct Cover {
  Index begin, end;
};

DEVICE Cover cover_of(const Shape& s, Index coordinate, Index outputs) {
  const Index last = coordinate + s.pad - s.max_displacement, first = last - s.kernel_size + 1;
  if (last < 0) return {0, 0};
  // Division is slow on a GPU, and this runs once per shift.
  const Index begin = first <= 0 ? 0 : s.stride1 == 1 ? first : (first + s.stride1 - 1) / s.stride1;
  const Index end = (s.stride1 == 1 ? last : last / s.stride1) + 1;
  return {begin, end < outputs ? end : outputs};
}

DEVICE real sum_covered(const Shape& s, const real* grad_plane, const Cover& rows, const Cover& columns) {
  real sum = 0;
#pragma unroll 1
  for (Index oy = rows.begin; oy < rows.end; ++oy) {
#pragma unroll 1
    for (Index ox = columns.begin; ox < columns.end; ++ox) sum += grad_plane[oy * s.out_width + ox];
  }
  return sum;
}

DEVICE real padded_pixel(const Shape& s, const real* map, Index y, Index x) {
#ifdef FAULT_SHORT_PADDING
  // Knows the map and its padding, and takes it for granted that no shift reaches past them.
  const bool in_frame = within(y + s.pad, s.height + 2 * s.pad) && within(x + s.pad, s.width + 2 * s.pad);
  if (in_frame && !in_map(s, y, x)) return 0;
#else
  if (!in_map(s, y, x)) return 0;
#endif
  return map[y * s.width + x];
}

// One thread per element of a map. It gathers, so it needs no atomics.
DEVICE void correlation_backward(Index thread, const Shape& s, const real* first, const real* second,
                                 const real* grad_out, real* grad_first, real* grad_second) {
  Index rest = thread;
  const Index x = pop(rest, s.width), y = pop(rest, s.height);
  const Index plane = rest * s.height * s.width, n = rest / s.channels;
  const Cover rows = cover_of(s, y, s.out_height), columns = cover_of(s, x, s.out_width);

  real by_first = 0, by_second = 0;
  for (Index j = 0; j < s.shifts; ++j) {
    const Index dy = shift_of(s, j);
    const Cover shifted_rows = cover_of(s, y - dy, s.out_height);
    for (Index i = 0; i < s.shifts; ++i) {
      const Index dx = shift_of(s, i);
      const real* grad = grad_out + ((n * s.shifts + j) * s.shifts + i) * s.out_height * s.out_width;
      if (grad_first) {
        by_first += sum_covered(s, grad, rows, columns) * padded_pixel(s, second + plane, y + dy, x + dx);
      }
      if (grad_second) {
        const Cover shifted_columns = cover_of(s, x - dx, s.out_width);
        by_second += sum_covered(s, grad, shifted_rows, shifted_columns) *
                     padded_pixel(s, first + plane, y - dy, x - dx);
      }
    }
  }
  if (grad_first) grad_first[thread] = by_first / patch_size(s);
  if (grad_second) grad_second[thread] = by_second / patch_size(s);
}
KERNEL(correlation_backward)

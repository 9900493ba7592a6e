// Moves a tile of a parameter or gradient between its own layout and dtype and a plain array.
#pragma once

#include "simd.h"

namespace fastkl::FASTKL_ISA {

constexpr int kTile = 512;

// A tensor's elements from `first` on, in row-major order. `walk` is null if it is contiguous.
struct Span {
  char* data;
  DType dtype;
  const int64_t* walk;
  int64_t first;
  int count;
};

// Calls visit(position in the tile, position in memory) for each element.
template <class Visit>
FASTKL_INLINE void walk_over(const Span& span, Visit visit) {
  if (!span.walk) {
    for (int i = 0; i < span.count; ++i) visit(i, span.first + i);
    return;
  }
  struct Dimension { int64_t size, stride; };
  const int64_t rank = span.walk[0];
  const auto* dimensions = reinterpret_cast<const Dimension*>(span.walk + 1);
  int64_t index[kMostDimensions], position = 0, rest = span.first;
  for (int d = 0; d < rank; ++d) {
    index[d] = rest % dimensions[d].size;
    rest /= dimensions[d].size;
    position += index[d] * dimensions[d].stride;
  }
  for (int i = 0; i < span.count; ++i) {
    visit(i, position);
    for (int d = 0; d < rank; ++d) {
      position += dimensions[d].stride;
      if (++index[d] < dimensions[d].size) break;
      position -= index[d] * dimensions[d].stride;
      index[d] = 0;
    }
  }
}

FASTKL_INLINE int padded(int count) { return (count + kAlignment - 1) / kAlignment * kAlignment; }

template <class Stored, class T>
FASTKL_INLINE void gather_as(const Span& span, T* tile) {
  const auto* data = reinterpret_cast<const Stored*>(span.data);
  walk_over(span, [&](int i, int64_t at) { tile[i] = data[at]; });
  for (int i = span.count; i < padded(span.count); ++i) tile[i] = 0;
}

template <class Stored, class T>
FASTKL_INLINE void scatter_as(const Span& span, const T* tile) {
  auto* data = reinterpret_cast<Stored*>(span.data);
  walk_over(span, [&](int i, int64_t at) { data[at] = static_cast<Stored>(tile[i]); });
}

template <class T>
FASTKL_INLINE Floats load_as_floats(const T* from) {
  typedef T Run __attribute__((vector_size(kLanes<float> * sizeof(T))));
  Run run;
  std::memcpy(&run, from, sizeof run);
  return __builtin_convertvector(run, Floats);
}

template <class T>
FASTKL_INLINE void store_from_floats(T* to, Floats values) {
  typedef T Run __attribute__((vector_size(kLanes<float> * sizeof(T))));
  const Run run = __builtin_convertvector(values, Run);
  std::memcpy(to, &run, sizeof run);
}

// With a residual, adds back what the last rounding took.
template <class Half, class T>
void gather_halves(const Span& span, T* tile, const T* residual) {
  uint16_t stored[kTile];
  gather_as<uint16_t>(span, stored);
  for (int i = 0; i < padded(span.count); i += kLanes<float>) {
    Floats value = Half::widen(load<Halves>(stored + i));
    if (residual) {
      const Floats exact = value + load_as_floats(residual + i);
      // A residual that would round to another weight belongs to one since overwritten.
      value = Half::widen(Half::narrow(exact)) == value ? exact : value;
    }
    store_from_floats(tile + i, value);
  }
}

template <class Half, class T>
void scatter_halves(const Span& span, const T* tile, T* residual) {
  uint16_t stored[kTile];
  for (int i = 0; i < padded(span.count); i += kLanes<float>) {
    const Floats exact = load_as_floats(tile + i);
    const Halves rounded = Half::narrow(exact);
    store(stored + i, rounded);
    store_from_floats(residual + i, exact - Half::widen(rounded));
  }
  scatter_as<uint16_t>(span, stored);
}

template <class T>
void gather(const Span& span, T* tile, const T* residual) {
  switch (span.dtype) {
    case kFloat32: return gather_as<float>(span, tile);
    case kFloat64: return gather_as<double>(span, tile);
    case kBFloat16: return gather_halves<BFloat16>(span, tile, residual);
    case kFloat16: return gather_halves<Float16>(span, tile, residual);
  }
}

template <class T>
void scatter(const Span& span, const T* tile, T* residual) {
  switch (span.dtype) {
    case kFloat32: return scatter_as<float>(span, tile);
    case kFloat64: return scatter_as<double>(span, tile);
    case kBFloat16: return scatter_halves<BFloat16>(span, tile, residual);
    case kFloat16: return scatter_halves<Float16>(span, tile, residual);
  }
}

}  // namespace fastkl::FASTKL_ISA

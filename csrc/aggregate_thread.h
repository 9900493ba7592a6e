// What one CUDA thread does. It is plain C++, so that a test can run it without a GPU.
#pragma once

#include <cstring>

#include "aggregate.h"

namespace fastkl::cuda {

constexpr int kThreads = 256;

#if defined(__CUDACC__)
#define FASTKL_LANE static __device__ __forceinline__
#else
#define FASTKL_LANE static
#endif

struct OneLane {
  using W = uint32_t;
  using F = float;
  using L = uint64_t;
  using D = double;
  FASTKL_LANE F from_unsigned(W w) { return F(w); }
  FASTKL_LANE F from_signed(W w) { return F(int32_t(w)); }
  FASTKL_LANE F from_bits(W w) { return same_bits<F>(w); }
  FASTKL_LANE W to_bits(F f) { return same_bits<W>(f); }
  FASTKL_LANE F root(F f) { return ::sqrtf(f); }
  FASTKL_LANE D from_long_bits(L l) { return same_bits<D>(l); }
  FASTKL_LANE L to_long_bits(D d) { return same_bits<L>(d); }
  FASTKL_LANE D root(D d) { return ::sqrt(d); }
  FASTKL_LANE W rotated(W w, int by) { return w << by | w >> (32 - by); }

  template <class To, class From>
  FASTKL_LANE To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }
};

// A thread's share of one of a row's kNormParts parts.
template <class T>
FASTKL_SHARED double squares_of_thread(const Vectors& vectors, int64_t row, int part, int thread) {
  constexpr int kInFlight = 8;
  constexpr int64_t kStride = int64_t(kNormParts) * kThreads;
  const T* values = reinterpret_cast<const T*>(vectors.rows[row]);
  double total = 0;
  for (int64_t i = part * kThreads + thread; i < vectors.length; i += kInFlight * kStride) {
    T held[kInFlight];
    for (int j = 0; j < kInFlight; ++j) {
      held[j] = i + j * kStride < vectors.length ? values[i + j * kStride] : 0;
    }
    for (int j = 0; j < kInFlight; ++j) total += double(held[j]) * held[j];
  }
  return total;
}

template <bool Hardened> constexpr int kDrawsOf = Hardened ? kHardenedDraws : kDraws;

template <bool Hardened>
int64_t blocks_under(int64_t length) {
  constexpr int kElements = kGroup * kDrawsOf<Hardened>;
  return (length + kElements - 1) / kElements * kGroup;
}

// The elements whose noise comes from ChaCha20's block `counter`.
template <class T, bool Hardened>
FASTKL_SHARED void sum_of_thread(const Sum& sum, int64_t counter) {
  constexpr int kCount = kDrawsOf<Hardened>;
  const int64_t first = counter / kGroup * kGroup * kCount + counter % kGroup;
  const int64_t left = sum.vectors.length - first;
  T* const to = reinterpret_cast<T*>(sum.total) + first;
  T total[kCount];
  for (int j = 0; j < kCount; ++j) {
    total[j] = sum.accumulate && j * kGroup < left ? to[j * kGroup] : 0;
  }
  for (int64_t k = 0; k < sum.vectors.count; ++k) {
    if (sum.scales[k] == 0) continue;
    const T scale = sum.scales[k];
    const T* row = reinterpret_cast<const T*>(sum.vectors.rows[k]) + first;
    for (int j = 0; j < kCount; ++j) total[j] += scale * (j * kGroup < left ? row[j * kGroup] : 0);
  }
  for (int64_t stream = 0; stream < sum.streams; ++stream) {
    uint32_t block[16];
    chacha20<OneLane>(sum.key, sum.first_stream + stream, counter, 0u, block, [] {});
    if constexpr (Hardened) {
      uint64_t words[16];
      for (int i = 0; i < 16; ++i) words[i] = block[i];
      double draws[kCount];
      hardened_normals<OneLane>(words, draws);
      for (int j = 0; j < kCount; ++j) total[j] += sum.deviations[stream] * draws[j];
    } else {
      float draws[kCount];
      normals<OneLane>(block, draws);
      for (int j = 0; j < kCount; ++j) total[j] += float(sum.deviations[stream]) * draws[j];
    }
  }
  for (int j = 0; j < kCount; ++j) {
    if (j * kGroup < left) to[j * kGroup] = total[j];
  }
}

}  // namespace fastkl::cuda

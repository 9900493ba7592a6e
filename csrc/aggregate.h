// The interface between the Python module and the clip, sum and noise kernels.
#pragma once

#include <cstdint>

#include "noise.h"

namespace fastkl {

// Every pointer is to the memory of the device that runs the kernel.
struct Vectors {
  const char* const* rows;
  int64_t count, length;
  bool float64;
};

// total (+)= the sum of scales[k] * rows[k], and of deviations[j] * stream (first_stream + j).
struct Sum {
  Vectors vectors;
  const double* scales;  // a row whose scale is 0 is not read, so it may hold NaN
  char* total;
  bool accumulate;
  Key key;
  uint64_t first_stream;
  const double* deviations;
  int64_t streams;
  bool hardened;
};

// Squares are summed in this many parts a row, so that the result is the same for any thread count.
constexpr int kNormParts = 256;

#define FASTKL_DECLARE_AGGREGATE(isa)                                      \
  namespace isa {                                                          \
  void sum_squares(const Vectors& vectors, double* parts, int threads);    \
  void weighted_sum(const Sum& sum, int threads);                          \
  }
FASTKL_DECLARE_AGGREGATE(baseline)
FASTKL_DECLARE_AGGREGATE(avx2)
FASTKL_DECLARE_AGGREGATE(avx512)

// Each returns CUDA's error message, or null.
namespace cuda {
const char* unavailable_reason(int device);
const char* sum_squares(const Vectors& vectors, double* parts, int device, void* stream);
const char* weighted_sum(const Sum& sum, int device, void* stream);
}  // namespace cuda

}  // namespace fastkl

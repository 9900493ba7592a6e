// Runs the CUDA kernels' threads one after another on the host, for test_aggregate.py.
#include "aggregate_thread.h"

using namespace fastkl;
using namespace fastkl::cuda;

template <class T, bool Hardened>
static void run(const Sum& sum) {
  for (int64_t counter = 0; counter < blocks_under<Hardened>(sum.vectors.length); ++counter) {
    sum_of_thread<T, Hardened>(sum, counter);
  }
}

extern "C" void weighted_sum(const Sum* sum) {
  if (sum->vectors.float64) return run<double, true>(*sum);
  sum->hardened ? run<float, true>(*sum) : run<float, false>(*sum);
}

extern "C" double sum_squares(const Vectors* vectors, int64_t row) {
  const auto squares = vectors->float64 ? squares_of_thread<double> : squares_of_thread<float>;
  double total = 0;
  for (int part = 0; part < kNormParts; ++part) {
    for (int thread = 0; thread < kThreads; ++thread) total += squares(*vectors, row, part, thread);
  }
  return total;
}

extern "C" void draws_of(const uint32_t (*block)[16], float (*draws)[kDraws]) {
  normals<OneLane>(*block, *draws);
}

extern "C" void hardened_draws_of(const uint64_t (*block)[16], double (*draws)[kHardenedDraws]) {
  hardened_normals<OneLane>(*block, *draws);
}

// Norms, and the noisy weighted sum, on CUDA. Nothing here allocates or waits.
#include <cuda_runtime.h>

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "aggregate_thread.h"

namespace fastkl::cuda {
namespace {

constexpr int64_t kMostBlocks = 65535;

template <class T>
__global__ void __launch_bounds__(kThreads) squares_kernel(const Vectors vectors, double* parts) {
  using Reduce = cub::BlockReduce<double, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  for (int64_t row = blockIdx.y; row < vectors.count; row += gridDim.y) {
    const double own = squares_of_thread<T>(vectors, row, blockIdx.x, threadIdx.x);
    const double total = Reduce(storage).Sum(own);
    if (threadIdx.x == 0) parts[row * kNormParts + blockIdx.x] = total;
    __syncthreads();
  }
}

template <class T, bool Hardened>
__global__ void __launch_bounds__(kThreads) sum_kernel(const Sum sum, int64_t counters) {
  const int64_t first = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  for (int64_t counter = first; counter < counters; counter += int64_t(gridDim.x) * kThreads) {
    sum_of_thread<T, Hardened>(sum, counter);
  }
}

template <class T, bool Hardened>
void launch_sum(const Sum& sum, cudaStream_t stream) {
  const int64_t counters = blocks_under<Hardened>(sum.vectors.length);
  const unsigned blocks = std::min(kMostBlocks, counters / kThreads + 1);
  sum_kernel<T, Hardened><<<blocks, kThreads, 0, stream>>>(sum, counters);
}

const char* message(cudaError_t error) { return error ? cudaGetErrorString(error) : nullptr; }

}  // namespace

const char* unavailable_reason(int device) {
  cudaFuncAttributes attributes;
  if (!cudaSetDevice(device)) cudaFuncGetAttributes(&attributes, squares_kernel<float>);
  return message(cudaGetLastError());
}

const char* sum_squares(const Vectors& vectors, double* parts, int device, void* stream) {
  if (const cudaError_t error = cudaSetDevice(device)) return message(error);
  const dim3 blocks(kNormParts, std::clamp<int64_t>(vectors.count, 1, kMostBlocks));
  const auto kernel = vectors.float64 ? squares_kernel<double> : squares_kernel<float>;
  kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(vectors, parts);
  return message(cudaGetLastError());
}

const char* weighted_sum(const Sum& sum, int device, void* stream) {
  if (const cudaError_t error = cudaSetDevice(device)) return message(error);
  const auto launch = sum.vectors.float64 ? launch_sum<double, true>
                      : sum.hardened      ? launch_sum<float, true>
                                          : launch_sum<float, false>;
  launch(sum, static_cast<cudaStream_t>(stream));
  return message(cudaGetLastError());
}

}  // namespace fastkl::cuda

// The interface between the Python module and the step kernels.
#pragma once

#include <cstdint>

namespace fastkl {

enum DType : int64_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

// These two mirror fastkl/flat.py and fastkl/messages.py.
constexpr int64_t kAlignment = 16;
constexpr int64_t kHeader = 32;

constexpr int kMostStateVectors = 5;
// Each dimension in the strides has at least two elements, and a count fits 63 bits.
constexpr int kMostDimensions = 64;

// A row of fastkl.ops.step.table.ParamTable, and of its addresses.
struct Row {
  int64_t state_offset, message_offset, count, step, group, frozen, mixes;
  int64_t param_strides, grad_strides;
  DType param_dtype, grad_dtype;
};

struct Addresses {
  char* param;
  const char* grad;
};

// fastkl.ops.GroupScalars.
struct GroupScalars {
  double lr, beta1, beta2, eps, weight_decay, grad_scale, prior, samples;
  double mixing, correction, retention, acceleration, persistence, rate, spread, fresh_moments;
};

struct Neighbour {
  const char* main;
  const char* moment;
  double weight;
};

struct KernelArgs {
  const char* kernel;
  const Row* rows;
  const Addresses* addresses;
  int64_t row_count;
  const int64_t* strides;
  const GroupScalars* scalars;
  DType state_dtype;
  bool bfloat16_messages;
  char* state[kMostStateVectors];  // null past the phase's last
  char* steps;
  char* residual;
  const Neighbour* neighbours;
  int64_t degree;
  const char* own_moment;  // null unless the neighbours' messages hold a moment
  char* outbox;
  char* outbox_moment;
  double loss_scale;
  bool overflow;
  int threads;
};

// Each returns false if it knows no such kernel. step.cpp is compiled once for each.
namespace baseline { bool run(const KernelArgs& args); }
namespace avx2 { bool run(const KernelArgs& args); }
namespace avx512 { bool run(const KernelArgs& args); }

}  // namespace fastkl

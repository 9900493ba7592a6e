// The interface between the Python module and the step kernels.
#pragma once

#include <cstdint>

namespace fastkl {

enum DType : int64_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

// These two mirror fastkl/flat.py.
constexpr int64_t kAlignment = 16;
constexpr int64_t kHeader = 32;

constexpr int kMostStateVectors = 5;
// Each dimension of a walk has at least two elements, and a count fits 63 bits.
constexpr int kMostDimensions = 64;

// A row of fastkl.ops.table.Table.
struct Row {
  char* param;
  const char* grad;
  int64_t offset, count, group, frozen, param_walk, grad_walk;
  DType param_dtype, grad_dtype;
};

// fastkl.ops.work.Settings.
struct Settings {
  double lr, beta1, beta2, eps, weight_decay, gain, prior, samples;
  double mixing, correction, retention, acceleration, persistence, rate, spread;
};

struct Neighbour {
  const char* main;
  const char* moment;
  double weight;
};

struct Pass {
  const char* phase;
  const Row* rows;
  int64_t row_count;
  const int64_t* walks;
  const Settings* settings;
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

// Each returns false if it knows no such phase. step.cpp is compiled once for each.
namespace baseline { bool run(const Pass& pass); }
namespace avx2 { bool run(const Pass& pass); }
namespace avx512 { bool run(const Pass& pass); }

}  // namespace fastkl

// fastkl._C. It takes raw addresses, which fastkl.ops vouches for.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "step.h"

namespace py = pybind11;
using namespace fastkl;

namespace {

struct InstructionSet {
  const char* name;
  bool (*run)(const Pass&);
};

// The widest comes last.
std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets{{"baseline", baseline::run}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back({"avx2", avx2::run});
    if (__builtin_cpu_supports("avx512f")) sets.push_back({"avx512", avx512::run});
  }
#endif
  return sets;
}

InstructionSet chosen = instruction_sets().back();

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (name == set.name) {
      chosen = set;
      return;
    }
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

template <class T> using Array = py::array_t<T, py::array::c_style>;

template <class Record, class T>
const Record* records(const Array<T>& array) {
  if (array.ndim() != 2 || array.shape(1) * sizeof(T) != sizeof(Record)) {
    throw std::invalid_argument("fastkl._C was built from other sources: reinstall fastkl");
  }
  return reinterpret_cast<const Record*>(array.data());
}

char* pointer(uintptr_t address) { return reinterpret_cast<char*>(address); }

// Leaves out a message that its sender marked as not finite. Zero is all zero bits in any dtype.
bool is_finite(const char* message, size_t element_size) {
  const uint64_t zero = 0;
  return std::memcmp(message, &zero, element_size) == 0;
}

void step(const std::string& phase, const Array<int64_t>& rows, const Array<int64_t>& walks,
          const Array<double>& settings, int state_dtype, bool bfloat16_messages,
          const std::vector<uintptr_t>& state, uintptr_t steps, uintptr_t residual,
          const std::vector<std::tuple<uintptr_t, uintptr_t, double>>& heard, uintptr_t own_moment,
          uintptr_t outbox, uintptr_t outbox_moment, double loss_scale, bool overflow,
          int threads) {
  if (state.size() > kMostStateVectors) throw std::invalid_argument("too many state vectors");
  const size_t element_size = bfloat16_messages ? 2 : state_dtype == kFloat64 ? 8 : 4;
  std::vector<Neighbour> neighbours;
  for (const auto& [main, moment, weight] : heard) {
    if (is_finite(pointer(main), element_size)) {
      neighbours.push_back({pointer(main), pointer(moment), weight});
    }
  }
  Pass pass{};
  pass.phase = phase.c_str();
  pass.rows = records<Row>(rows);
  pass.row_count = rows.shape(0);
  pass.walks = walks.data();
  pass.settings = records<Settings>(settings);
  pass.state_dtype = static_cast<DType>(state_dtype);
  pass.bfloat16_messages = bfloat16_messages;
  for (size_t k = 0; k < state.size(); ++k) pass.state[k] = pointer(state[k]);
  pass.steps = pointer(steps);
  pass.residual = pointer(residual);
  pass.neighbours = neighbours.data();
  pass.degree = neighbours.size();
  pass.own_moment = pointer(own_moment);
  pass.outbox = pointer(outbox);
  pass.outbox_moment = pointer(outbox_moment);
  pass.loss_scale = loss_scale;
  pass.overflow = overflow;
  pass.threads = threads;
  py::gil_scoped_release release;
  if (!chosen.run(pass)) throw std::invalid_argument("there is no kernel for " + phase);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("step", &step);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def("use_instruction_set", &use_instruction_set);
}

// The driver: shares the flat range out to threads, and feeds each rule whole SIMD vectors.
#include <cstring>

#include "codec.h"
#include "prefetch.h"
#include "rules.h"
#include "threads.h"

// No standard container or algorithm here: the linker would merge its copies across
// instruction sets, and could keep the one that a processor can't run.
namespace fastkl::FASTKL_ISA {
namespace {

// Messages are gathered in cache and written this many elements at a time.
constexpr int kBurst = kBlock;
// Measured: narrower vectors need more of them to hide a division, and past four they spill.
constexpr int kSideBySide = kVectorBytes == 32 ? 4 : 2;
// Bounds a run, so that its count fits an int.
constexpr int64_t kLongestRun = 1 << 20;

template <class Rule, class T, class Format>
class Driver {
  using Stored = typename Format::Stored;

 public:
  explicit Driver(const KernelArgs& args) : args(args), steps(reinterpret_cast<T*>(args.steps)) {
    if (!args.row_count) return;
    const Row& last = args.rows[args.row_count - 1];
    size = last.message_offset + (last.count + kAlignment - 1) / kAlignment * kAlignment;
  }

  void run() {
    const bool finite =
        in_shares(size, args.threads, [&](int64_t begin, int64_t end) { return run_share(begin, end); });
    if (!finite) {
      const auto one = Format::narrow(Vector<T>{} + 1);
      std::memcpy(args.outbox, &one, sizeof(Stored));
    }
    if (Rule::kGradient) {
      for (int64_t r = 0; r < args.row_count; ++r) steps[args.rows[r].step] += has_grad(r);
    }
  }

 private:
  const KernelArgs& args;
  T* const steps;
  int64_t size = 0;

  // Where a run of elements is read and written: in the tensors, or in a tile.
  struct Run {
    void* x;
    const void* g;  // null if the rule reads none
    T* residual;    // null unless x and g are bfloat16
    int64_t first;
    int count;
    // In place of g: a relayed sum's values, or its records, which are decoded a burst at a time.
    const T* sum = nullptr;
    const char* records = nullptr;
  };

  static constexpr bool kTakesSums = Rule::kTakesSums && sizeof(Stored) == sizeof(T);
  static constexpr bool kTakesCodes = kTakesSums && kDType<T> == kFloat32;

  bool has_grad(int64_t r) const {
    const T* header = reinterpret_cast<const T*>(args.sum_header);
    return !args.overflow && (header ? header[kPresent + r] != 0 : args.addresses[r].grad != nullptr);
  }

  const float* second_moment(const Row& row, int64_t first) const {
    return reinterpret_cast<const float*>(args.state[1]) + row.state_offset + first;
  }

  // A row's last block may take two runs. It is decoded once, before its second moment changes.
  void read_sum(const Row& row, Run& run, T* last_block) const {
    const int64_t at = row.message_offset + run.first;
    if (!args.sum_bits) {
      run.sum = reinterpret_cast<const T*>(args.sum_records) + at;
    } else if constexpr (kTakesCodes) {
      const char* record = args.sum_records + at / kBlock * record_bytes(args.sum_bits);
      if (run.count >= kBlock) {
        run.records = record;
        return;
      }
      if (at % kBlock == 0) decode(args.sum_bits, record, second_moment(row, run.first), last_block);
      run.sum = last_block + at % kBlock;
    }
  }

  // Returns whether all that it published was finite.
  bool run_share(int64_t begin, int64_t end) {
    bool finite = true;
    // Scalars cost six powers, and one row's nearly always serve the next.
    Scalars<T> scalars{};
    const Row* scalars_of = nullptr;
    for (int64_t r = 0; r < args.row_count; ++r) {
      const Row& row = args.rows[r];
      // Whole tiles of the row, so that an element takes the same path for any thread count.
      const auto cut = [&](int64_t at) {
        const int64_t within = max<int64_t>(0, at - row.message_offset);
        return min(row.count, (within + kTile - 1) / kTile * kTile);
      };
      const int64_t first = cut(begin), last = cut(end);
      if (first >= last) continue;
      const double before = steps[row.step];
      if (!scalars_of || scalars_of->group != row.group || steps[scalars_of->step] != before ||
          scalars.has_grad != has_grad(r)) {
        const double after = before + (Rule::kGradient && has_grad(r));
        scalars = Scalars<T>(args.scalars[row.group], args.loss_scale, before, after, has_grad(r));
        scalars_of = &row;
      }
      finite &= run_row(row, args.addresses[r], scalars, first, last);
    }
    return finite;
  }

  // Tensors are used where they lie if they can be. The rest, and tails, go through a tile.
  bool run_row(const Row& row, const Addresses& at, const Scalars<T>& scalars, int64_t first,
               int64_t last) {
    const bool reads_gradient = Rule::kGradient && scalars.has_grad && !args.sum_header;
    const auto x_is = [&](DType dtype) {
      return !row.frozen && dense(at.param, row.param_dtype, row.param_strides, dtype);
    };
    const auto g_is = [&](DType dtype) {
      return !reads_gradient || dense(at.grad, row.grad_dtype, row.grad_strides, dtype);
    };
    const bool bfloat16 = kDType<T> == kFloat32 && x_is(kBFloat16) && g_is(kBFloat16);
    alignas(64) T x_tile[kTile], g_tile[kTile];
    bool finite = true;
    while (first < last) {
      const int64_t unit = last - first >= kBurst ? kBurst : kAlignment;
      const int64_t whole = (last - first) / unit * unit;
      const bool halves = bfloat16 && unit == kBurst;
      const bool x_in_place = whole && (halves || x_is(kDType<T>));
      const bool g_in_place = whole && (halves || g_is(kDType<T>));
      const int count = whole ? min(whole, x_in_place && g_in_place ? kLongestRun : kTile)
                              : last - first;
      T* residual = reinterpret_cast<T*>(args.residual);
      if (residual) residual += row.state_offset + first;
      Run run{x_tile, nullptr, halves ? residual : nullptr, first, count};
      const Span x_span = span(at.param, row.param_dtype, row.param_strides, first, count);
      if (x_in_place) {
        run.x = at.param + first * size_of(row.param_dtype);
      } else {
        gather(x_span, x_tile, residual);
      }
      if (reads_gradient && g_in_place) {
        run.g = at.grad + first * size_of(row.grad_dtype);
      } else if (reads_gradient) {
        gather<T>(span(at.grad, row.grad_dtype, row.grad_strides, first, count), g_tile, nullptr);
        run.g = g_tile;
      } else if (kTakesSums && scalars.has_grad) {
        read_sum(row, run, g_tile);
      }
      finite &= count % kBurst ? apply<1>(row, at, scalars, run)
                               : apply<kSideBySide>(row, at, scalars, run);
      if (!x_in_place && !row.frozen) scatter(x_span, x_tile, residual);
      first += count;
    }
    return finite;
  }

  Prefetcher prefetcher(const Row& row, const Addresses& at, const Run& run) const {
    Prefetcher next;
    const int64_t in_state = row.state_offset + run.first;
    const int64_t in_message = row.message_offset + run.first;
    // A tile has been read already, so the one to fetch is the next.
    const bool staged = run.x != at.param + run.first * size_of(row.param_dtype);
    const int64_t later = staged * kTile;
    next.follow(at.param, size_of(row.param_dtype), run.first + later);
    if (run.g) next.follow(at.grad, size_of(row.grad_dtype), run.first + later);
    next.follow(run.sum, sizeof(T), 0);
    if (size_of(row.param_dtype) == 2) next.follow(args.residual, sizeof(T), in_state + later);
    for (const char* vector : args.state) next.follow(vector, sizeof(T), in_state);
    next.follow(args.own_main, sizeof(Stored), kHeader + in_message);
    if (Rule::kReadsOwnMoment) next.follow(args.own_moment, sizeof(Stored), in_message);
    for (int64_t j = 0; j < args.degree; ++j) {
      next.follow(args.neighbours[j].main, sizeof(Stored), kHeader + in_message);
      next.follow(args.neighbours[j].moment, sizeof(Stored), in_message);
    }
    return next;
  }

  Span span(const char* data, DType dtype, int64_t strides, int64_t first, int count) const {
    return {const_cast<char*>(data), dtype, strides ? args.strides + strides : nullptr, first, count};
  }

  static FASTKL_INLINE void deliver(Stored* to, const Stored* burst, int length, bool past_cache) {
    const int bytes = padded(length) * sizeof(Stored);
    if (past_cache) {
      copy_past_cache(reinterpret_cast<char*>(to), reinterpret_cast<const char*>(burst), bytes);
    } else if (length == kBurst) {
      std::memcpy(to, burst, kBurst * sizeof(Stored));  // Far faster when its size is known.
    } else {
      std::memcpy(to, burst, bytes);
    }
  }

  template <int N>
  __attribute__((noinline)) bool apply(const Row& row, const Addresses& at,
                                       const Scalars<T> scalars, const Run run) const {
    using V = Pack<Vector<T>, N>;
    constexpr bool kMayBeHalves = N > 1 && kDType<T> == kFloat32;
    Lanes<T, Format, N> lanes(args, row, run.first);
    const Prefetcher next = N > 1 ? prefetcher(row, at, run) : Prefetcher();
    const bool tail = run.count < kAlignment, past_cache = size >= kPastCacheFrom;
    const int64_t in_message = row.message_offset + run.first;
    Stored* const main = reinterpret_cast<Stored*>(args.outbox);
    Stored* const moment = reinterpret_cast<Stored*>(args.outbox_moment);
    alignas(64) Stored bursts[2][kBurst] = {};
    bool finite = true;
    for (int start = 0; start < run.count; start += kBurst) {
      const int length = min(kBurst, run.count - start);
      if (N > 1) next.ahead_of<kBurst>(start);
      [[maybe_unused]] alignas(64) T decoded[kBlock];
      const T* sum = kTakesSums && run.sum ? run.sum + start : nullptr;
      if constexpr (kTakesCodes && N > 1) {
        if (run.records) {
          const char* record = run.records + start / kBlock * record_bytes(args.sum_bits);
          decode(args.sum_bits, record, second_moment(row, run.first + start), decoded);
          sum = decoded;
        }
      }
      for (int i = start; i < start + length; i += N * kLanes<T>) {
        lanes.at = i;
        lanes.main_to = bursts[0] + (i - start);
        lanes.moment_to = bursts[1] + (i - start);
        if constexpr (kMayBeHalves) {
          if (run.residual) {
            lanes.x = load_bfloat16<N>(run.x, i, run.residual);
            if (run.g) lanes.g = load_bfloat16<N>(run.g, i, nullptr) * scalars.grad_scale;
          }
        }
        if (!kMayBeHalves || !run.residual) {
          lanes.x = V::at(static_cast<T*>(run.x) + i);
          if (run.g) lanes.g = V::at(static_cast<const T*>(run.g) + i) * scalars.grad_scale;
        }
        if (sum) lanes.g = V::at(sum + (i - start)) * scalars.grad_scale;
        Rule::apply(lanes, scalars);
        if constexpr (kMayBeHalves) {
          if (run.residual) store_bfloat16(run.x, i, run.residual, lanes.x);
        }
        if (!kMayBeHalves || !run.residual) lanes.x.write(static_cast<T*>(run.x) + i);
        // Lanes past a tensor's end hold padding, which may be anything.
        if (tail) finite &= lanes.published_finite(min(kLanes<T>, run.count - i));
      }
      if (main) deliver(main + kHeader + in_message + start, bursts[0], length, past_cache);
      if (moment) deliver(moment + in_message + start, bursts[1], length, past_cache);
    }
    return tail ? finite : lanes.published_finite(kLanes<T>);
  }
};

template <class Rule>
bool run_if_named(const KernelArgs& args, const char* name) {
  if (std::strcmp(args.kernel, name)) return false;
  if (args.state_dtype == kFloat64) {
    Driver<Rule, double, ExactFormat<double>>(args).run();
  } else if (args.bfloat16_messages) {
    Driver<Rule, float, BFloat16Format>(args).run();
  } else {
    Driver<Rule, float, ExactFormat<float>>(args).run();
  }
  return true;
}

}  // namespace

bool run(const KernelArgs& args) {
  using namespace rules;
  return run_if_named<Adam<Geometry::kEuclidean>>(args, "euclidean") ||
         run_if_named<Adam<Geometry::kExpectation>>(args, "expectation") ||
         run_if_named<Adam<Geometry::kNatural>>(args, "natural") ||
         run_if_named<Mix>(args, "mix") ||
         run_if_named<SgdStep>(args, "sgd_step") ||
         run_if_named<QgmStep>(args, "qgm_step") ||
         run_if_named<QgmMix>(args, "qgm_mix") ||
         run_if_named<Track>(args, "track") ||
         run_if_named<TrackStep>(args, "track_step") ||
         run_if_named<CorrectedBank>(args, "corrected_bank") ||
         run_if_named<CorrectedStep>(args, "corrected_step");
}

}  // namespace fastkl::FASTKL_ISA

// The driver: shares the flat range out to threads, and feeds each rule whole SIMD vectors.
#include <cstring>

#include "prefetch.h"
#include "rules.h"
#include "staging.h"

#if defined(_OPENMP)
#include <omp.h>
#endif

// No standard container or algorithm here: the linker would merge its copies across
// instruction sets, and could keep the one that a processor can't run.
namespace fastkl::FASTKL_ISA {
namespace {

constexpr int64_t kElementsPerThread = 1 << 13;
constexpr int64_t kPastCacheFrom = 1 << 20;
// Messages are gathered in cache and written this many elements at a time.
constexpr int kBurst = 64;
// Measured: narrower vectors need more of them to hide a division, and past four they spill.
constexpr int kSideBySide = kVectorBytes == 32 ? 4 : 2;
// Bounds a run, so that its count fits an int.
constexpr int64_t kLongestRun = 1 << 20;

template <class T> constexpr DType kDType = sizeof(T) == 8 ? kFloat64 : kFloat32;

template <class Rule, class T, class Wire>
class Driver {
  using Stored = typename Wire::Stored;

 public:
  explicit Driver(const Pass& pass) : pass(pass), steps(reinterpret_cast<T*>(pass.steps)) {
    if (pass.row_count) size = pass.rows[pass.row_count - 1].offset + last_padded_count();
  }

  void run() {
    const int threads = max<int64_t>(1, min<int64_t>(pass.threads, size / kElementsPerThread));
    bool finite = true;
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(&& : finite)
    finite = run_share(omp_get_thread_num(), omp_get_num_threads());
#else
    (void)threads;
    finite = run_share(0, 1);
#endif
    if (!finite) {
      const auto one = Wire::narrow(Vector<T>{} + 1);
      std::memcpy(pass.outbox, &one, sizeof(Stored));
    }
    if (Rule::kGradient) {
      for (int64_t r = 0; r < pass.row_count; ++r) steps[r] += active(pass.rows[r]);
    }
  }

 private:
  const Pass& pass;
  T* const steps;
  int64_t size = 0;

  int64_t last_padded_count() const {
    return (pass.rows[pass.row_count - 1].count + kAlignment - 1) / kAlignment * kAlignment;
  }

  bool active(const Row& row) const { return row.grad && !pass.overflow; }

  // Returns whether all that it published was finite.
  bool run_share(int thread, int threads) {
    const int64_t share = (size / threads / kTile + 1) * kTile;
    const int64_t begin = thread * share, end = begin + share;
    bool finite = true;
    for (int64_t r = 0; r < pass.row_count; ++r) {
      const Row& row = pass.rows[r];
      // Whole tiles of the row, so that an element takes the same path for any thread count.
      const auto cut = [&](int64_t at) {
        return min(row.count, (max<int64_t>(0, at - row.offset) + kTile - 1) / kTile * kTile);
      };
      const int64_t first = cut(begin), last = cut(end);
      if (first >= last) continue;
      const double after = double(steps[r]) + (Rule::kGradient && active(row));
      const Scalars<T> scalars(pass.settings[row.group], pass.loss_scale, steps[r], after,
                               active(row));
      finite &= run_row(row, scalars, first, last);
    }
    finish_stores_past_cache();
    return finite;
  }

  static bool in_place(const char* data, DType dtype, int64_t walk) {
    return dtype == kDType<T> && !walk && reinterpret_cast<uintptr_t>(data) % sizeof(T) == 0;
  }

  // Tensors are used where they lie if they can be. The rest, and tails, go through a tile.
  bool run_row(const Row& row, const Scalars<T>& scalars, int64_t first, int64_t last) {
    const bool reads_gradient = Rule::kGradient && scalars.active;
    const bool x_in_place = !row.frozen && in_place(row.param, row.param_dtype, row.param_walk);
    const bool g_in_place = !reads_gradient || in_place(row.grad, row.grad_dtype, row.grad_walk);
    alignas(64) T x_tile[kTile], g_tile[kTile];
    bool finite = true;
    while (first < last) {
      const int64_t unit = last - first >= kBurst ? kBurst : kAlignment;
      const int64_t whole = (last - first) / unit * unit;
      const int count = whole ? min(whole, x_in_place && g_in_place ? kLongestRun : kTile)
                              : last - first;
      const Span x_span = span(row.param, row.param_dtype, row.param_walk, first, count);
      T* residual = pass.residual ? reinterpret_cast<T*>(pass.residual) + row.offset + first
                                  : nullptr;
      T* x = x_tile;
      if (whole && x_in_place) {
        x = reinterpret_cast<T*>(row.param) + first;
      } else {
        gather(x_span, x_tile, residual);
      }
      const T* g = nullptr;
      if (reads_gradient && whole && g_in_place) {
        g = reinterpret_cast<const T*>(row.grad) + first;
      } else if (reads_gradient) {
        gather<T>(span(row.grad, row.grad_dtype, row.grad_walk, first, count), g_tile, nullptr);
        g = g_tile;
      }
      const Prefetcher next = prefetcher(row, first, x == x_tile, g);
      const auto apply = count % kBurst ? &Driver::apply<1> : &Driver::apply<kSideBySide>;
      finite &= (this->*apply)(row.frozen, scalars, x, g, next, row.offset + first, count);
      if (x == x_tile && !row.frozen) scatter(x_span, x_tile, residual);
      first += count;
    }
    return finite;
  }

  Prefetcher prefetcher(const Row& row, int64_t first, bool staged, bool gradient) const {
    Prefetcher next;
    // A staged tile has been read already. A channels-last tensor is out of order only nearby.
    const int64_t at = row.offset + first, later = row.param_walk ? 8 * kTile : staged * kTile;
    next.follow(row.param, size_of(row.param_dtype), first + later);
    if (gradient) next.follow(row.grad, size_of(row.grad_dtype), first + later);
    if (staged) next.follow(pass.residual, sizeof(T), at + kTile);
    for (const char* vector : pass.state) next.follow(vector, sizeof(T), at);
    if (Rule::kReadsOwnMoment) next.follow(pass.own_moment, sizeof(Stored), at);
    for (int64_t j = 0; j < pass.degree; ++j) {
      next.follow(pass.neighbours[j].main, sizeof(Stored), kHeader + at);
      next.follow(pass.neighbours[j].moment, sizeof(Stored), at);
    }
    return next;
  }

  Span span(const char* data, DType dtype, int64_t walk, int64_t first, int count) const {
    return {const_cast<char*>(data), dtype, walk ? pass.walks + walk : nullptr, first, count};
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
  __attribute__((noinline)) bool apply(bool frozen, const Scalars<T> scalars, T* x, const T* g,
                                       const Prefetcher& next, int64_t at, int count) const {
    using V = Pack<Vector<T>, N>;
    Lanes<T, Wire, N> lanes(pass, frozen);
    const bool tail = count < kAlignment, past_cache = size >= kPastCacheFrom;
    Stored* const main = reinterpret_cast<Stored*>(pass.outbox);
    Stored* const moment = reinterpret_cast<Stored*>(pass.outbox_moment);
    alignas(64) Stored bursts[2][kBurst] = {};
    bool finite = true;
    for (int start = 0; start < count; start += kBurst) {
      const int length = min(kBurst, count - start);
      for (int i = start; i < start + length; i += N * kLanes<T>) {
        lanes.at = at + i;
        if (N > 1 && i % 16 == 0) next.ahead_of<N * kLanes<T>>(i);
        lanes.main_to = bursts[0] + (i - start);
        lanes.moment_to = bursts[1] + (i - start);
        lanes.x = V::at(x + i);
        if (g) lanes.g = V::at(g + i) * scalars.gain;
        Rule::apply(lanes, scalars);
        lanes.x.write(x + i);
        // Lanes past a tensor's end hold padding, which may be anything.
        if (tail) finite &= lanes.published_finite(min(kLanes<T>, count - i));
      }
      if (main) deliver(main + kHeader + at + start, bursts[0], length, past_cache);
      if (moment) deliver(moment + at + start, bursts[1], length, past_cache);
    }
    return tail ? finite : lanes.published_finite(kLanes<T>);
  }
};

template <class Rule>
bool run_if_named(const Pass& pass, const char* name) {
  if (std::strcmp(pass.phase, name)) return false;
  if (pass.state_dtype == kFloat64) {
    Driver<Rule, double, ExactWire<double>>(pass).run();
  } else if (pass.bfloat16_messages) {
    Driver<Rule, float, BFloat16Wire>(pass).run();
  } else {
    Driver<Rule, float, ExactWire<float>>(pass).run();
  }
  return true;
}

}  // namespace

bool run(const Pass& pass) {
  using namespace rules;
  return run_if_named<Adam<Geometry::kEuclidean>>(pass, "euclidean") ||
         run_if_named<Adam<Geometry::kExpectation>>(pass, "expectation") ||
         run_if_named<Adam<Geometry::kNatural>>(pass, "natural") ||
         run_if_named<Mix>(pass, "mix") ||
         run_if_named<SgdStep>(pass, "sgd_step") ||
         run_if_named<QgmStep>(pass, "qgm_step") ||
         run_if_named<QgmMix>(pass, "qgm_mix") ||
         run_if_named<Track>(pass, "track") ||
         run_if_named<TrackStep>(pass, "track_step") ||
         run_if_named<CorrectedBank>(pass, "corrected_bank") ||
         run_if_named<CorrectedStep>(pass, "corrected_step") ||
         run_if_named<CorrectedMix>(pass, "corrected_mix");
}

}  // namespace fastkl::FASTKL_ISA

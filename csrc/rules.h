// The rules of docs/algorithms.md. State vectors are numbered as in the rule's Phase.
#pragma once

#include "lanes.h"
#include "scalars.h"

namespace fastkl::FASTKL_ISA::rules {

#define FASTKL_APPLY                                    \
  template <class L, class T, class V = typename L::V> \
  static FASTKL_INLINE void apply(L& lanes, const Scalars<T>& s)

struct Rule { static constexpr bool kReadsOwnMoment = false, kTakesSums = false; };
struct ReadsGradient : Rule { static constexpr bool kGradient = true; };
struct IgnoresGradient : Rule { static constexpr bool kGradient = false; };

// A weighted mean in difference form, which rounding must not carry below zero.
template <class V, class T>
FASTKL_INLINE V mix_positive(V exact, V sent, T weight_sum, V received) {
  return max(exact + (received - weight_sum * sent), received / 2);
}

enum class Geometry { kEuclidean, kExpectation, kNatural };

template <Geometry kGeometry>
struct Adam : ReadsGradient {
  static constexpr bool kTakesSums = kGeometry == Geometry::kEuclidean;
  FASTKL_APPLY {
    V m = lanes.get(0), v = lanes.get(1);
    if (kGeometry == Geometry::kEuclidean || !lanes.has_moments()) {
      lanes.x += lanes.pull(lanes.x);
    } else if constexpr (kGeometry == Geometry::kExpectation) {
      const auto terms = [](V delta, V other) { return Terms<V>{other, delta * delta}; };
      V precision = s.prior + s.samples * s.unbias2_before * v;
      // It comes first so that it runs while the messages are read.
      const V own = L::kExact ? V{} : reciprocal(precision);
      const auto sums = lanes.sums(terms);
      const V spread = max(sums.second - sums.pull * sums.pull, V{});
      if constexpr (L::kExact) {
        // With no rounding to cancel, this client's variance need not be worked out.
        precision /= max(1 - sums.weight_sum, T(0)) + precision * (sums.first + spread);
      } else {
        precision = reciprocal(mix_positive(own, lanes.sent(own), sums.weight_sum, sums.first) + spread);
      }
      const V mean = m * s.unbias1_before;
      v = max((precision - s.prior) * s.per_sample, mean * mean) * s.bias2_before;
      lanes.x += sums.pull;
    } else {
      const auto sums = lanes.sums([](V delta, V other) { return Terms<V>{other, other * delta}; });
      const V own = s.prior + s.samples * s.unbias2_before * v;
      const V precision = mix_positive(own, lanes.sent(own), sums.weight_sum, sums.first);
      v = max((precision - s.prior) * s.per_sample, V{}) * s.bias2_before;
      lanes.x += sums.second / precision;
    }
    if (s.has_grad) v = s.beta2 * v + s.one_minus_beta2 * lanes.g * lanes.g;
    lanes.set(1, v);
    const V root = sqrt(v * s.unbias2 + s.floor);
    if (kGeometry != Geometry::kEuclidean && lanes.publishes_moment()) {
      const V precision = s.prior + s.samples * s.unbias2 * v;
      lanes.publish_moment(kGeometry == Geometry::kNatural ? precision : reciprocal(precision));
    }
    if (s.has_grad) {
      m += s.one_minus_beta1 * (lanes.g + s.floor * lanes.x - m);
      lanes.x = s.decay_factor * lanes.x - s.lr * s.unbias1 * m / (root + s.eps);
    }
    lanes.set(0, m);
    lanes.publish(lanes.x);
  }
};

struct Mix : IgnoresGradient {
  FASTKL_APPLY { lanes.x += lanes.pull(lanes.x); }
};

struct SgdStep : ReadsGradient {
  FASTKL_APPLY {
    if (s.has_grad) {
      const V m = s.beta1 * lanes.get(0) + lanes.g + s.weight_decay * lanes.x;
      lanes.set(0, m);
      lanes.x -= s.lr * m;
    }
    lanes.publish(lanes.x);
  }
};

struct QgmStep : ReadsGradient {
  FASTKL_APPLY {
    if (s.has_grad) {
      const V carried = s.beta1 * lanes.get(0);
      const V direction = lanes.g + s.weight_decay * lanes.x + carried;
      lanes.set(0, carried + s.one_minus_beta1 * direction);
      lanes.x -= s.lr * direction;
    }
    lanes.publish(lanes.x);
  }
};

struct QgmMix : IgnoresGradient {
  FASTKL_APPLY {
    const V pull = lanes.pull(lanes.x);
    lanes.set(0, lanes.get(0) - s.one_minus_beta1 * s.per_lr * pull);
    lanes.x += pull;
  }
};

struct Track : ReadsGradient {
  FASTKL_APPLY {
    V y = lanes.get(0);
    if (s.has_grad) {
      const V g = lanes.g + s.weight_decay * lanes.x;
      y += g - lanes.get(1);
      lanes.set(0, y);
      lanes.set(1, g);
    }
    lanes.publish(y);
  }
};

struct TrackStep : IgnoresGradient {
  FASTKL_APPLY {
    V y = lanes.get(0);
    y += lanes.pull(y);
    lanes.set(0, y);
    if (s.has_grad) {
      const V m = s.beta1 * lanes.get(1) + y;
      lanes.set(1, m);
      lanes.x -= s.lr * m;
    }
    lanes.publish(lanes.x);
  }
};

// Without a gradient v falls no faster than y, or the rounding left in y would grow in y/√v.
template <class V, class T>
FASTKL_INLINE V corrected_moment(V v, V g, const Scalars<T>& s) {
  const V square = g * g;
  return max(s.beta2 * v + s.one_minus_beta2 * square, s.retention * v - T(1e4) * square);
}

// Mixes the last round's messages into x, v and m, and returns the new y and d.
template <class L, class T, class V = typename L::V>
FASTKL_INLINE Terms<V> corrected_mix(L& lanes, const Scalars<T>& s, V& v, V& m, int y_at) {
  V y = lanes.get(y_at), d = lanes.get(y_at + 1);
  if (!lanes.has_moments()) return {y, d};
  const V root = lanes.own_moment();
  const auto sums = lanes.sums([&](V delta, V other) {
    return Terms<V>{(min(root, other) + s.eps) * delta, other * other};
  });
  lanes.x += s.mixing * sums.pull;
  if (s.has_grad) m -= s.rate * s.mixing * sums.pull;
  if (s.fresh_moments) {
    v = mix_positive(v * s.unbias2_before, root * root, sums.weight_sum, sums.second) * s.bias2_before;
  }
  y = s.retention * y - s.correction * sums.first;
  d = s.persistence * d - s.acceleration * sums.pull;
  lanes.set(y_at, y);
  lanes.set(y_at + 1, d);
  return {y, d};
}

// The state is v, m and the bank, and then y and d if there are messages to mix.
struct CorrectedBank : ReadsGradient {
  static constexpr bool kReadsOwnMoment = true;
  FASTKL_APPLY {
    V v = lanes.get(0), m = lanes.get(1);
    if (lanes.has(3)) {
      corrected_mix(lanes, s, v, m, 3);
      lanes.set(1, m);
    }
    if (s.has_grad) {
      v = corrected_moment(v, lanes.g, s);
      const V direction = lanes.g / (sqrt(v * s.unbias2) + s.eps) + s.weight_decay * lanes.x;
      lanes.set(2, lanes.get(2) + s.own_share * s.lr * direction);
      lanes.x -= s.spread * (1 - s.own_share) * m;
    }
    lanes.set(0, v);
  }
};

// The state is v, m, y and d, and then the bank if there are local steps.
struct CorrectedStep : ReadsGradient {
  static constexpr bool kReadsOwnMoment = true;
  FASTKL_APPLY {
    V v = lanes.get(0), m = lanes.get(1);
    auto [scaled, step] = corrected_mix(lanes, s, v, m, 2);
    if (s.has_grad) {
      v = corrected_moment(v, lanes.g, s);
      scaled += s.own_share * s.lr * lanes.g;
      step += s.own_share * s.lr * s.weight_decay * lanes.x;
    }
    const V root = sqrt(v * s.unbias2);
    step += scaled / (root + s.eps);
    if (lanes.has(4)) {
      step += lanes.get(4);
      lanes.set(4, V{});
    }
    if (s.has_grad) {
      lanes.x -= s.spread * (1 - s.own_share) * m;
      m += s.rate * (step - s.own_share * m);
    }
    lanes.x -= step;
    lanes.set(0, v);
    lanes.set(1, m);
    lanes.publish(lanes.x);
    if (lanes.publishes_moment()) lanes.publish_moment(root);
  }
};

}  // namespace fastkl::FASTKL_ISA::rules

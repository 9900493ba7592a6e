// What a rule sees: a few SIMD vectors of a parameter, its state, and the messages about it.
#pragma once

#include "pack.h"

namespace fastkl::FASTKL_ISA {

// How a message stores its elements.
template <class T>
struct ExactWire {
  using Stored = T;
  static FASTKL_INLINE Vector<T> round(Vector<T> value) { return value; }
  static FASTKL_INLINE Vector<T> narrow(Vector<T> value) { return value; }
  static FASTKL_INLINE Vector<T> widen(Vector<T> stored) { return stored; }
};

struct BFloat16Wire : BFloat16 {
  using Stored = uint16_t;
};

// Weighted sums over the neighbours.
template <class T, class V>
struct Sums {
  T taken;          // Σ w
  V pull;           // Σ w δ, with δ = q(xⱼ) − q(xᵢ)
  V first, second;  // Σ w of the rule's own two terms
};

template <class V>
struct Terms {
  V first, second;
};

template <class T, class Wire, int N>
struct Lanes {
  using V = Pack<Vector<T>, N>;
  using Stored = typename Wire::Stored;
  using Packed = Pack<decltype(Wire::narrow(Vector<T>{})), N>;

  int64_t at = 0;  // in a flat vector
  V x{}, g{};
  Stored *main_to = nullptr, *moment_to = nullptr;  // where what is published goes

  // A frozen parameter hears nothing and keeps its state, but still publishes.
  Lanes(const Pass& whole, bool frozen) : pass(whole), frozen(frozen) {
    if (frozen) {
      pass.degree = 0;
      pass.own_moment = nullptr;
    }
  }

  FASTKL_INLINE bool has(int state) const { return pass.state[state]; }
  FASTKL_INLINE V get(int state) const { return V::at(pass.state[state] + at * sizeof(T)); }
  FASTKL_INLINE void set(int state, V value) {
    if (!frozen) value.write(pass.state[state] + at * sizeof(T));
  }

  FASTKL_INLINE bool hears_moments() const { return pass.own_moment; }
  FASTKL_INLINE V own_moment() const { return read(pass.own_moment, at); }
  static FASTKL_INLINE V sent(V value) { return value.template map<Wire::round>(); }

  FASTKL_INLINE V pull(V value) const {
    const V own = sent(value);
    V sum{};
    for (int64_t j = 0; j < pass.degree; ++j) {
      const Neighbour& neighbour = pass.neighbours[j];
      sum += T(neighbour.weight) * (read(neighbour.main, kHeader + at) - own);
    }
    return sum;
  }

  // `terms` maps a neighbour's δ and moment to Terms.
  template <class Function>
  FASTKL_INLINE Sums<T, V> sums(Function terms) const {
    const V own = sent(x);
    Sums<T, V> sums{};
    for (int64_t j = 0; j < pass.degree; ++j) {
      const Neighbour& neighbour = pass.neighbours[j];
      const T weight = neighbour.weight;
      const V delta = read(neighbour.main, kHeader + at) - own;
      const Terms<V> term = terms(delta, read(neighbour.moment, at));
      sums.taken += weight;
      sums.pull += weight * delta;
      sums.first += weight * term.first;
      sums.second += weight * term.second;
    }
    return sums;
  }

  FASTKL_INLINE void publish(V value) {
    if (pass.outbox) write(main_to, value);
  }
  FASTKL_INLINE bool publishes_moment() const { return pass.outbox_moment; }
  FASTKL_INLINE void publish_moment(V value) { write(moment_to, value); }

  FASTKL_INLINE bool published_finite(int lanes) const {
    const Vector<T> seen = poison;
    for (int lane = 0; lane < lanes; ++lane) {
      if (seen[lane] != 0) return false;
    }
    return true;
  }

 private:
  Pass pass;  // a copy, so that the compiler knows that no store changes it
  const bool frozen;
  Vector<T> poison{};  // NaN in the lanes that published something not finite

  static FASTKL_INLINE V read(const char* message, int64_t index) {
    return Packed::at(message + index * sizeof(Stored)).template map<Wire::widen>();
  }

  FASTKL_INLINE void write(Stored* to, V value) {
    for (const Vector<T>& part : sent(value).parts) poison += part * T(0);
    value.template map<Wire::narrow>().write(to);
  }
};

}  // namespace fastkl::FASTKL_ISA

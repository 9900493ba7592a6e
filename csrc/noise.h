// Gaussian noise from ChaCha20. The CPU runs it on SIMD vectors, and CUDA on one word a thread.
//
// Blocks come in groups of kGroup. Draw j of a group's block i is element j * kGroup + i of the
// group, so an element's noise depends on its index alone, and adjacent lanes store side by side.
#pragma once

#include <cmath>
#include <cstdint>

#if defined(__CUDACC__)
#define FASTKL_SHARED static __device__ __forceinline__
#else
#define FASTKL_SHARED static inline __attribute__((always_inline))
#endif

namespace fastkl {

constexpr int kGroup = 16;
constexpr int kDraws = 10;
constexpr int kHardenedDraws = 2;
constexpr double kTwoPi = 6.283185307179586;

struct Key {
  uint32_t words[8];
};

// `Lanes` names the types of words (W), floats (F), 64-bit words (L) and doubles (D), and has their
// few operations that differ between devices.
template <class Lanes, class W>
FASTKL_SHARED void quarter_round(W& a, W& b, W& c, W& d) {
  a += b, d = Lanes::rotated(d ^ a, 16);
  c += d, b = Lanes::rotated(b ^ c, 12);
  a += b, d = Lanes::rotated(d ^ a, 8);
  c += d, b = Lanes::rotated(b ^ c, 7);
}

// RFC 8439's block function, with its last four words as a 64-bit counter and a 64-bit stream.
// `lane` is added to the counter's low word, which it must not carry out of. `meanwhile` is called
// before each pair of rounds.
template <class Lanes, class W, class Call>
FASTKL_SHARED void chacha20(const Key& key, uint64_t stream, uint64_t counter, W lane, W (&x)[16],
                            Call meanwhile) {
  const uint32_t* k = key.words;
  const uint32_t start[16] = {
      0x61707865, 0x3320646e, 0x79622d32, 0x6b206574,
      k[0], k[1], k[2], k[3], k[4], k[5], k[6], k[7],
      uint32_t(counter), uint32_t(counter >> 32), uint32_t(stream), uint32_t(stream >> 32)};
  for (int i = 0; i < 16; ++i) x[i] = W{} + start[i];
  x[12] += lane;
  for (int round = 0; round < 20; round += 2) {
    meanwhile();
    quarter_round<Lanes>(x[0], x[4], x[8], x[12]);
    quarter_round<Lanes>(x[1], x[5], x[9], x[13]);
    quarter_round<Lanes>(x[2], x[6], x[10], x[14]);
    quarter_round<Lanes>(x[3], x[7], x[11], x[15]);
    quarter_round<Lanes>(x[0], x[5], x[10], x[15]);
    quarter_round<Lanes>(x[1], x[6], x[11], x[12]);
    quarter_round<Lanes>(x[2], x[7], x[8], x[13]);
    quarter_round<Lanes>(x[3], x[4], x[9], x[14]);
  }
  for (int i = 0; i < 16; ++i) x[i] += start[i];
  x[12] += lane;
}

template <class Lanes, class F = typename Lanes::F>
FASTKL_SHARED F logarithm(F value) {
  // Splits off a power of two, which leaves a factor between the roots of 1/2 and 2.
  const auto word = Lanes::to_bits(value), exponent = (word - 0x3f3504f3u) & 0xff800000u;
  const F factor = Lanes::from_bits(word - exponent);
  const F s = (factor - 1.f) / (factor + 1.f), t = s * s;
  const F series = 2.f + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9))));
  return Lanes::from_signed(exponent) * (0.69314718f * 0x1p-23f) + s * series;
}

// Box-Muller, three words a pair. With a radius from 64 bits the tail ends at 9.49 deviations.
template <class Lanes, class W = typename Lanes::W, class F = typename Lanes::F>
FASTKL_SHARED void normals(const W (&block)[16], F (&draws)[kDraws]) {
  // Stage by stage, since one pair's whole chain is too long for a CPU to overlap with the next.
  F radii[kDraws / 2];
  for (int pair = 0; pair < kDraws / 2; ++pair) {
    const W high = block[3 * pair], low = block[3 * pair + 1];
    radii[pair] =
        Lanes::from_unsigned(high) * 0x1p-32f + (Lanes::from_unsigned(low) + 0.5f) * 0x1p-64f;
  }
  for (F& radius : radii) radius = 0.f - 2.f * logarithm<Lanes>(radius);
  for (F& radius : radii) radius = Lanes::root(radius);
  for (int pair = 0; pair < kDraws / 2; ++pair) {
    const W turn = block[3 * pair + 2];
    const F radius = radii[pair];
    const W quadrant = (turn + (1u << 29)) >> 30;
    const F a = (Lanes::from_signed(turn - (quadrant << 30)) + 0.5f) * float(kTwoPi * 0x1p-32);
    const F t = a * a;
    const F sine =
        a + a * t * (-1.f / 6 + t * (1.f / 120 + t * (-1.f / 5040 + t * (1.f / 362880))));
    const F cosine = 1.f + t * (-1.f / 2 + t * (1.f / 24 + t * (-1.f / 720 + t * (1.f / 40320))));
    const F x = (quadrant & 1u) != 0u ? -sine : cosine, y = (quadrant & 1u) != 0u ? cosine : sine;
    const F signed_radius = Lanes::from_bits(Lanes::to_bits(radius) ^ (quadrant >> 1) << 31);
    draws[2 * pair] = signed_radius * x;
    draws[2 * pair + 1] = signed_radius * y;
  }
}

// c0 + c1 * t + ..., two terms at a time, which halves the chain of dependent operations.
template <class D, class... Rest>
FASTKL_SHARED D polynomial(D t, double c0, double c1, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0 + c1 * t;
  } else {
    return (c0 + c1 * t) + t * t * polynomial(t, rest...);
  }
}

constexpr uint64_t kBitsOfOne = 0x3ff0000000000000, kBitsOfRootHalf = 0x3fe6a09e667f3bcd;

// Exact below 2^52. Before AVX-512 no instruction converts 64-bit lanes.
template <class Lanes, class L>
FASTKL_SHARED typename Lanes::D to_double(L whole) {
  return Lanes::from_long_bits(whole | 0x4330000000000000u) - 0x1p52;
}

// The series here and below go on until the next term is under half a unit in the last place.
// The C library's functions take one number at a time, and would be most of the noise's cost.
template <class Lanes, class D = typename Lanes::D>
FASTKL_SHARED D long_logarithm(D value) {
  const auto word = Lanes::to_long_bits(value);
  const auto exponent = (word + (kBitsOfOne - kBitsOfRootHalf)) >> 52;
  const D factor = Lanes::from_long_bits(word + kBitsOfOne - (exponent << 52));
  const D s = (factor - 1.) / (factor + 1.);
  const D series = polynomial(s * s, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15,
                              2. / 17, 2. / 19);
  return (to_double<Lanes>(exponent) - 1023.) * 0.6931471805599453 + s * series;
}

// Half the sum of four float64 draws, whose low bits no longer betray the value that they are
// added to (Holohan and Braghin, arXiv 2107.10138; arXiv 2112.05307). Each of `block`'s 64-bit
// lanes holds one word.
template <class Lanes, class L = typename Lanes::L, class D = typename Lanes::D>
FASTKL_SHARED void hardened_normals(const L (&block)[16], D (&draws)[kHardenedDraws]) {
  constexpr int kPairs = 4;
  D radii[kPairs];
  for (int pair = 0; pair < kPairs; ++pair) {
    const D high = to_double<Lanes>(block[4 * pair]), low = to_double<Lanes>(block[4 * pair + 1]);
    radii[pair] = high * 0x1p-32 + (low + 0.5) * 0x1p-64;
  }
  // Each radius comes out halved.
  for (D& radius : radii) radius = 0. - 0.5 * long_logarithm<Lanes>(radius);
  for (D& radius : radii) radius = Lanes::root(radius);
  draws[0] = draws[1] = D{};
  for (int pair = 0; pair < kPairs; ++pair) {
    const L turn = block[4 * pair + 2] + (1u << 29), quadrant = turn >> 30;
    const D high = to_double<Lanes>(turn & 0x3fffffffu) - 0x1p29;
    const D low = to_double<Lanes>(block[4 * pair + 3]) + 0.5;
    const D a = (high + low * 0x1p-32) * (kTwoPi * 0x1p-32), t = a * a;
    const D sine = a + a * t * polynomial(t, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880,
                                          -1. / 39916800, 1. / 6227020800, -1. / 1307674368000,
                                          1. / 355687428096000);
    const D cosine = 1. + t * polynomial(t, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800,
                                         1. / 479001600, -1. / 87178291200, 1. / 20922789888000);
    // An odd quadrant turns (cosine, sine) into (-sine, cosine), and the last two turn it over.
    const L x = Lanes::to_long_bits(cosine), y = Lanes::to_long_bits(sine);
    const L swap = (x ^ y) & (0u - (quadrant & 1u));
    const L sign = (quadrant >> 1) << 63;
    const D radius = Lanes::from_long_bits(Lanes::to_long_bits(radii[pair]) ^ sign);
    draws[0] += radius * Lanes::from_long_bits(x ^ swap ^ quadrant << 63);
    draws[1] += radius * Lanes::from_long_bits(y ^ swap);
  }
}

}  // namespace fastkl

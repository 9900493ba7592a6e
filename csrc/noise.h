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

// `Lanes` names the types of words (W) and floats (F), and has their few operations that differ
// between devices.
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

// Half the sum of four float64 draws, whose low bits no longer betray the value that they are
// added to (Holohan and Braghin, arXiv 2107.10138; arXiv 2112.05307).
FASTKL_SHARED void hardened_normals(const uint32_t (&block)[16], double (&draws)[kHardenedDraws]) {
  draws[0] = draws[1] = 0;
  for (int i = 0; i < 16; i += 4) {
    const double uniform = block[i] * 0x1p-32 + (block[i + 1] + 0.5) * 0x1p-64;
    const double angle = kTwoPi * (block[i + 2] * 0x1p-32 + (block[i + 3] + 0.5) * 0x1p-64);
    const double radius = ::sqrt(-2 * ::log(uniform));
    draws[0] += radius * ::cos(angle) / 2;
    draws[1] += radius * ::sin(angle) / 2;
  }
}

}  // namespace fastkl

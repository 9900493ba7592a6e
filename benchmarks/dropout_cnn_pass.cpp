// The gradients of `dropout_cnn` for 3×32×32 images of ten classes, one image at a time.
//
// Pixels are kept in Z-order, so that a 2×2 patch is four rows in a row, and each convolution is
// one matrix product.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
constexpr int kClasses = 10, kFeatures = 1024;

// c[M, N] = a[M, K] × b[K, N], where a has those strides.
template <int M, int K, int N, int RowStride, int ColumnStride>
void multiply(const float* a, const float* b, float* c) {
  // The sums take at most half the registers.
  constexpr int kWide = std::min(N / kLanes, kLanes / 4), kHigh = 8 * kWide > kLanes ? 4 : 8;
  for (int m = 0; m < M; m += kHigh)
    for (int n = 0; n < N; n += kWide * kLanes) {
      Vector sums[kHigh][kWide] = {};
      for (int k = 0; k < K; ++k)
#pragma GCC unroll 8
        for (int i = 0; i < kHigh; ++i)
#pragma GCC unroll 4
          for (int j = 0; j < kWide; ++j)
            sums[i][j] += a[(m + i) * RowStride + k * ColumnStride] *
                          reinterpret_cast<const Vector*>(b + k * N + n)[j];
      for (int i = 0; i < kHigh; ++i)
        for (int j = 0; j < kWide; ++j)
          reinterpret_cast<Vector*>(c + (m + i) * N + n)[j] = sums[i][j];
    }
}

// A convolution and its ReLU, on patches of `In` values.
template <int Pixels, int In, int Out>
struct Layer {
  static constexpr int kSize = Out * In + Out;
  alignas(64) float transposed[In * Out], output[Pixels * Out], delta[Pixels * Out];
  const float *weight, *bias;

  void load(const float* const* params) {
    weight = params[0], bias = params[1];
    for (int o = 0; o < Out; ++o)
      for (int i = 0; i < In; ++i) transposed[i * Out + o] = weight[o * In + i];
  }

  void forward(const float* patches) {
    multiply<Pixels, In, Out, In, 1>(patches, transposed, output);
    for (int p = 0; p < Pixels; ++p)
      for (int o = 0; o < Out; ++o)
        output[p * Out + o] = std::max(output[p * Out + o] + bias[o], 0.f);
  }

  void backward(const float* patches, float* gradient, float* patches_delta) {
    float sums[Out] = {};
    for (int i = 0; i < Pixels * Out; ++i) delta[i] = output[i] > 0 ? delta[i] : 0;
    for (int p = 0; p < Pixels; ++p)
      for (int o = 0; o < Out; ++o) sums[o] += delta[p * Out + o];
    std::memcpy(gradient + Out * In, sums, sizeof sums);
    multiply<Out, Pixels, In, 1, Out>(delta, patches, gradient);
    if (patches_delta) multiply<Pixels, Out, In, Out, 1>(delta, weight, patches_delta);
  }
};

// A pixel's column from its place in Z-order, or its row from half of that place.
constexpr int even_bits(int z) { return (z & 1) | (z >> 1 & 2) | (z >> 2 & 4) | (z >> 3 & 8); }

Layer<256, 48, 16> first;
Layer<64, 64, 32> second;
Layer<16, 128, 64> third;
constexpr int kThird = first.kSize + second.kSize, kLinear = kThird + third.kSize;
constexpr int kLength = kLinear + kClasses * kFeatures + kClasses;
alignas(64) float padded[34][34 * 3], patches[256 * 48], features[kFeatures], own[kLength];

}  // namespace

// Adds each image's gradient, clipped to that norm, to `total`. Images and weights are
// channels-last, and `dropout` multiplies each image's features. Returns the sum of the losses.
extern "C" float dropout_cnn_pass(int count, const float* images, const int64_t* labels,
                                  const float* dropout, const float* const* params, float clip,
                                  float* total) {
  first.load(params), second.load(params + 2), third.load(params + 4);
  float loss = 0;
  for (int n = 0; n < count; ++n, images += 32 * 32 * 3, dropout += kFeatures) {
    for (int y = 0; y < 32; ++y) std::memcpy(&padded[y + 1][3], images + 96 * y, 96 * 4);
    for (int z = 0; z < 256; ++z)
      for (int y = 0; y < 4; ++y)
        std::memcpy(patches + 48 * z + 12 * y,
                    &padded[2 * even_bits(z >> 1) + y][6 * even_bits(z)], 12 * 4);
    first.forward(patches), second.forward(first.output), third.forward(second.output);
    const auto each_feature = [](auto use) {
      for (int z = 0; z < 16; ++z)
        for (int c = 0; c < 64; ++c) use(16 * c + 4 * even_bits(z >> 1) + even_bits(z), 64 * z + c);
    };
    each_feature([&](int f, int i) { features[f] = third.output[i] * dropout[f]; });

    float logits[kClasses], back[kFeatures] = {}, sum = 0;
    for (int k = 0; k < kClasses; ++k) {
      float logit = params[7][k];
#pragma omp simd reduction(+ : logit)
      for (int f = 0; f < kFeatures; ++f) logit += params[6][k * kFeatures + f] * features[f];
      logits[k] = logit;
    }
    const float largest = *std::max_element(logits, logits + kClasses);
    for (float logit : logits) sum += std::exp(logit - largest);
    loss += std::log(sum) + largest - logits[labels[n]];
    for (int k = 0; k < kClasses; ++k) {
      const float delta = std::exp(logits[k] - largest) / sum - (k == labels[n]);
      own[kLength - kClasses + k] = delta;
      for (int f = 0; f < kFeatures; ++f) {
        own[kLinear + k * kFeatures + f] = delta * features[f];
        back[f] += delta * params[6][k * kFeatures + f];
      }
    }
    each_feature([&](int f, int i) { third.delta[i] = back[f] * dropout[f]; });
    third.backward(second.output, own + kThird, second.delta);
    second.backward(first.output, own + first.kSize, first.delta);
    first.backward(patches, own, nullptr);

    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < kLength; ++i) squares += own[i] * own[i];
    const float scale = std::min(1.f, clip / std::sqrt(squares));
    for (int i = 0; i < kLength; ++i) total[i] += scale * own[i];
  }
  return loss;
}

// The loss and gradient of fastkl.models.resnet20, in float32 on one core.
//
// Most of its work is in 3×3 convolutions, which Winograd's F(4×4, 3×3) does with a quarter of the
// multiplications (Lavin and Gray, 2016). Features, weights and gradients are channels-last. A layer
// takes a few images at a time through all its parts, which keeps them in the cache.

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#define UNROLLED _Pragma("GCC unroll 16") for
#define INLINED __attribute__((always_inline))

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
constexpr int kImages = 16, kTiles = 16, kGroups = 4, kWidest = 64;
using Vec = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

Vec& at(const float* place) { return *(Vec*)place; }

// Hands out parts of one block, which has huge pages where the system gives them.
struct Arena {
  float* next;
  Arena() {
    static float* const block = [] {
      constexpr size_t page = 2 << 20, bytes = 8 * page;
      void* memory = std::aligned_alloc(page, bytes);
#ifdef MADV_HUGEPAGE
      madvise(memory, bytes, MADV_HUGEPAGE);
#endif
      return (float*)memory;
    }();
    next = block;
  }
  // The gap keeps equal parts in different cache sets.
  float* take(int size) { return std::exchange(next, next + size + 5 * 16); }
};

// Asks for memory a little at a time, so that it arrives during the multiplications.
struct Prefetch {
  const float* place;
  void next(int floats) {
    for (int i = 0; i < floats; i += 16, place += 16) __builtin_prefetch(place, 0, 2);
  }
};

// c[m, n] = a[m, k] · b[k, n], or += with `add`. m and n are multiples of 16.
template <int m, int n, int k, int a_row, int a_column>
[[gnu::noinline]] void multiply(const float* a, const float* b, float* c, bool add = false) {
  constexpr int vectors = n / kLanes;
  constexpr int wide = kLanes == 16 && vectors % 4 == 0 ? 4 : vectors % 2 == 0 ? 2 : 1;
  constexpr int tall = kLanes / wide;  // The sums fill half the registers.
  for (int j = 0; j < n; j += wide * kLanes)
    for (int i = 0; i < m; i += tall) {
      Vec sums[tall][wide];
      auto each = [&](auto visit) INLINED {
        UNROLLED(int r = 0; r < tall; ++r) UNROLLED(int s = 0; s < wide; ++s) {
          visit(sums[r][s], i + r, j + s * kLanes);
        }
      };
      if (add) each([=](Vec& sum, int row, int column) { sum = at(c + row * n + column); });
      else each([](Vec& sum, int, int) { sum = Vec{}; });
      _Pragma("GCC unroll 4") for (int p = 0; p < k; ++p) each([=](Vec& sum, int row, int column) {
        sum += a[row * a_row + p * a_column] * at(b + p * n + column);
      });
      each([=](Vec& sum, int row, int column) { at(c + row * n + column) = sum; });
    }
}

template <int rows, int columns>
void transpose(const float* from, float* to) {
  int __attribute__((vector_size(4 * kLanes))) zip;
  for (int l = 0; l < kLanes; ++l) zip[l] = l / 2 + l % 2 * kLanes;
  for (int i = 0; i < rows; i += kLanes)
    for (int j = 0; j < columns; j += kLanes) {
      Vec block[kLanes], next[kLanes];
      UNROLLED(int l = 0; l < kLanes; ++l) block[l] = at(from + (i + l) * columns + j);
      UNROLLED(int round = 0; round < (kLanes == 16 ? 4 : 3); ++round) {
        UNROLLED(int l = 0; l < kLanes; ++l) {
          next[l] = __builtin_shuffle(block[l / 2], block[(l + kLanes) / 2], zip + l % 2 * kLanes / 2);
        }
        UNROLLED(int l = 0; l < kLanes; ++l) block[l] = next[l];
      }
      UNROLLED(int l = 0; l < kLanes; ++l) at(to + (j + l) * rows + i) = block[l];
    }
}

// Winograd's matrices Bᵀ, G and Aᵀ, and their transposes, each applied to one line.
using Line = Vec[6];

INLINED inline void input(const Line x, Line y) {
  Vec a = x[4] - 4 * x[2], b = x[3] - 4 * x[1], c = x[4] - x[2], d = x[3] - x[1];
  y[0] = 4 * x[0] - 5 * x[2] + x[4], y[5] = 4 * x[1] - 5 * x[3] + x[5];
  y[1] = a + b, y[2] = a - b, y[3] = c + 2 * d, y[4] = c - 2 * d;
}

INLINED inline void filter(const Line x, Line y) {
  Vec a = -1.f / 6 * (x[0] + x[2]), b = 1.f / 24 * (x[0] + 4 * x[2]);
  y[0] = 0.25f * x[0], y[1] = a - 1.f / 6 * x[1], y[2] = a + 1.f / 6 * x[1];
  y[3] = b + 1.f / 12 * x[1], y[4] = b - 1.f / 12 * x[1], y[5] = x[2];
}

INLINED inline void filter_adjoint(const Line y, Line x) {
  Vec a = -1.f / 6 * (y[1] + y[2]), c = y[3] + y[4];
  x[0] = a + 0.25f * y[0] + 1.f / 24 * c, x[2] = a + y[5] + 1.f / 6 * c;
  x[1] = 1.f / 6 * (y[2] - y[1]) + 1.f / 12 * (y[3] - y[4]);
}

INLINED inline void output(const Line x, Line y) {
  Vec a = x[1] + x[2], b = x[1] - x[2], c = x[3] + x[4], d = x[3] - x[4];
  y[0] = x[0] + a + c, y[1] = b + 2 * d, y[2] = a + 4 * c, y[3] = b + 8 * d + x[5];
}

INLINED inline void output_adjoint(const Line y, Line x) {
  Vec a = y[0] + y[2], b = y[1] + y[3], c = y[0] + 4 * y[2], d = y[1] + 4 * y[3];
  x[0] = y[0], x[1] = a + b, x[2] = a - b, x[3] = c + 2 * d, x[4] = c - 2 * d, x[5] = y[3];
}

// Applies a matrix to the columns of a square, and then to its rows.
template <auto matrix, int from, int to, class Load, class Store>
INLINED inline void transform(Load load, Store store) {
  Line half[to], line, done;
  UNROLLED(int j = 0; j < from; ++j) {
    UNROLLED(int i = 0; i < from; ++i) line[i] = load(i, j);
    matrix(line, done);
    UNROLLED(int i = 0; i < to; ++i) half[i][j] = done[i];
  }
  UNROLLED(int i = 0; i < to; ++i) {
    matrix(half[i], done);
    UNROLLED(int j = 0; j < to; ++j) store(i, j, done[j]);
  }
}

// An operand's 36 matrices in Winograd's domain. The gap keeps them in different cache sets.
template <int size>
struct Planes {
  static constexpr int stride = size + 16;
  float* data;
  // It has room for a plane before the first, so that products can overwrite the planes just read.
  explicit Planes(Arena& arena) : data(arena.take(37 * stride) + stride) {}
  float* operator[](int plane) const { return data + plane * stride; }
  auto reader(int offset) const {
    return [p = data + offset](int i, int j) { return at(p + (6 * i + j) * stride); };
  }
  auto writer(int offset) const {
    return [p = data + offset](int i, int j, Vec v) { at(p + (6 * i + j) * stride) = v; };
  }
};

// A 3×3 convolution that keeps the side and the width, on `images` at a time. Its backward pass is
// the convolution of dy with the filters turned by half a circle.
template <int width, int side>
struct Winograd {
  static constexpr int across = side / 4, tiles = across * across, images = kTiles / tiles;
  static constexpr int size = images * side * side * width, pairs = width * width;
  Planes<kTiles * width> v, dm;
  Planes<pairs> u, du;

  Winograd(Arena scratch, const float* weight, bool forward)
      : v(scratch), dm(scratch), u(scratch), du(scratch) {
    // The filters' gradient can take their place, unless further images need them.
    if (images == kImages) du.data = u[-1];
    if (forward) transpose<width, 9 * width>(weight, dm.data), weight = dm.data;
    const int rows_apart = forward ? width : 9 * width, taps_apart = forward ? pairs : -width;
    if (!forward) weight += 8 * width;
    for (int pair = 0; pair < pairs; pair += kLanes) {
      const float* w = weight + pair / width * rows_apart + pair % width;
      auto load = [=](int i, int j) { return at(w + (3 * i + j) * taps_apart); };
      transform<filter, 3, 6>(load, u.writer(pair));
    }
  }

  void forward(const float* x, float* y, Prefetch first, Prefetch second) {
    read(x);
    for (int p = 0; p < 36; ++p) {
      first.next(size / 32), second.next(size / 32);
      multiply<kTiles, width, width, width, 1>(v[p], u[p], v[p - 1]);
    }
    write([=](int place, Vec value) { at(y + place) = value; });
  }

  // Adds to dx, and to the weights' gradient if there were images before.
  void backward(const float* x, const float* dy, float* dx, bool more, Prefetch first,
                Prefetch second) {
    read(dy);
    each_tile([&](int offset, int corner, int, int) {
      auto load = [=](int i, int j) { return at(x + corner + (i * side + j) * width); };
      transform<output_adjoint, 4, 6>(load, dm.writer(offset));
    });
    for (int p = 0; p < 36; ++p) {
      first.next(size / 32), second.next(size / 32);
      multiply<width, width, kTiles, 1, width>(v[p], dm[p], du[p], more);
      multiply<kTiles, width, width, width, 1>(v[p], u[p], v[p - 1]);
    }
    write([=](int place, Vec value) { at(dx + place) += value; });
  }

  void add_gradient(float* d_weight) {
    for (int pair = 0; pair < pairs; pair += kLanes)
      transform<filter_adjoint, 6, 3>(du.reader(pair), [=](int i, int j, Vec value) {
        at(d_weight + (pair / width * 9 + 8 - 3 * i - j) * width + pair % width) += value;
      });
  }

 private:
  INLINED static bool there(int row, int column, int i, int j) {
    return (i > 0 || row > 0) && (i < 5 || row < side - 4) && (j > 0 || column > 0) &&
           (j < 5 || column < side - 4);
  }

  template <class Visit>
  static void each_tile(Visit visit) {
    for (unsigned t = 0; t < kTiles; ++t) {
      int row = t % tiles / across * 4, column = t % across * 4;
      int corner = ((t / tiles * side + row) * side + column) * width;
      _Pragma("GCC unroll 1") for (int c = 0; c < width; c += kLanes)
          visit(t * width + c, corner + c, row, column);
    }
  }

  void read(const float* x) {
    each_tile([&](int offset, int corner, int row, int column) {
      auto load = [=](int i, int j) {
        return there(row, column, i, j) ? at(x + corner + ((i - 1) * side + j - 1) * width) : Vec{};
      };
      transform<input, 6, 6>(load, v.writer(offset));
    });
  }

  template <class Store>
  void write(Store store) {
    each_tile([&](int offset, int corner, int, int) {
      transform<output, 6, 4>(v.reader(offset - v.stride), [=](int i, int j, Vec value) {
        store(corner + (i * side + j) * width, value);
      });
    });
  }
};

// Any other convolution, as a product with each image's patches. It has Winograd's interface.
template <int in, int out, int kernel, int stride, int side>
struct Direct {
  static constexpr int images = 1, taps = kernel * kernel, out_side = side / stride;
  static constexpr int pixels = out_side * out_side, patch = (taps * in + 15) / 16 * 16;
  float *rows, *w, *dw;

  Direct(Arena scratch, const float* weight, bool forward)
      : rows(scratch.take(pixels * patch)), w(scratch.take(out * patch)),
        dw(scratch.take(out * patch)) {
    if (patch > taps * in) std::fill_n(rows, dw + out * patch - rows, 0.f);
    for (int k = 0; k < out; ++k)
      std::copy_n(weight + k * taps * in, taps * in, (forward ? dw : w) + k * patch);
    if (forward) transpose<out, patch>(dw, w);
  }

  void forward(const float* x, float* y, Prefetch, Prefetch) {
    read(x);
    multiply<pixels, out, taps * in, patch, 1>(rows, w, y);
  }

  void backward(const float* x, const float* dy, float* dx, bool more, Prefetch, Prefetch) {
    read(x);
    multiply<out, patch, pixels, 1, out>(dy, rows, dw, more);
    if constexpr (in % 16 == 0) {  // Otherwise x is the image.
      multiply<pixels, patch, out, out, 1>(dy, w, rows);
      each_tap([&](float* place, int source) {
        if (source >= 0)
          for (int c = 0; c < in; c += kLanes) at(dx + source + c) += at(place + c);
      });
    }
  }

  void add_gradient(float* d_weight) {
    for (int k = 0; k < out; ++k)
      for (int i = 0; i < taps * in; ++i) d_weight[k * taps * in + i] += dw[k * patch + i];
  }

 private:
  // The source is -1 in the padding.
  template <class Visit>
  void each_tap(Visit visit) {
    float* const start = rows;
    for (unsigned pixel = 0; pixel < pixels; ++pixel) UNROLLED(int tap = 0; tap < taps; ++tap) {
      unsigned row = pixel / out_side * stride + tap / kernel - kernel / 2;
      unsigned column = pixel % out_side * stride + tap % kernel - kernel / 2;
      int source = row < side && column < side ? (row * side + column) * in : -1;
      visit(start + pixel * patch + tap * in, source);
    }
  }

  void read(const float* x) {
    each_tap([&](float* place, int source) {
      if constexpr (in % 16 == 0)
        for (int c = 0; c < in; c += kLanes) at(place + c) = source < 0 ? Vec{} : at(x + source + c);
      else if (source < 0) __builtin_memset(place, 0, 4 * in);
      else __builtin_memcpy(place, x + source, 4 * in);
    });
  }
};

// A feature map, and the loss's gradient with respect to it. That is zero before and after its use.
struct Features {
  float *value, *gradient;
};

// The parameters are taken in the model's order.
struct Pass {
  static constexpr int largest = kImages * 16 * 16 * 16, scratch_size = 1 << 19;
  const float* const* params;
  float* const* gradients;
  int next_param = 0, next_gradient = 0;
  Arena memory = {}, scratch = memory;
  // No more than three features have a gradient at one time.
  float* shared_gradients = (memory.take(scratch_size), memory.take(3 * largest));
  std::vector<std::function<void()>> tape = {};

  Features features(int size) {
    return {memory.take(size), shared_gradients + next_gradient++ % 3 * largest};
  }
};

// Replaces each channel's value with the sum over its group, times `factor`.
template <int channels>
void over_groups(float* values, float factor) {
  constexpr int size = channels / kGroups;
  for (float* group = values; group < values + channels; group += size)
    std::fill_n(group, size, factor * std::accumulate(group, group + size, 0.f));
}

// Visits an image's vectors with one of several sums, whose additions need not wait for each other.
template <int size, int channels, class Visit>
INLINED inline void sum_up(float* first, float* second, Visit visit) {
  Vec sums[kWidest / kLanes][2] = {};
  _Pragma("GCC unroll 1") for (int i = 0; i < size; i += kWidest) {
    UNROLLED(int c = 0; c < kWidest; c += kLanes) visit(i + c, c % channels, sums[c / kLanes]);
  }
  UNROLLED(int c = 0; c < kWidest; c += kLanes) {
    at(first + c % channels) += sums[c / kLanes][0], at(second + c % channels) += sums[c / kLanes][1];
  }
}

// Convolution, GroupNorm, the addition of `other` if there is one, and ReLU if `rectified`.
template <int in, int out, int kernel, int stride, int side, bool rectified = true>
Features layer(Pass& pass, Features x, Features other = {}) {
  using Conv = std::conditional_t<in == out, Winograd<out, side>, Direct<in, out, kernel, stride, side>>;
  constexpr int in_size = side * side * in, size = side * side * out / (stride * stride);
  constexpr float share = float(kGroups) / size, epsilon = 1e-5f;
  const int first = std::exchange(pass.next_param, pass.next_param + 3);
  const float *weight = pass.params[first], *scale = pass.params[first + 1];
  const float* shift = pass.params[first + 2];
  float *normalised = pass.memory.take(kImages * size), *inverses = pass.memory.take(kImages * out);
  const Features y = pass.features(kImages * size);

  Conv conv(pass.scratch, weight, true);
  for (int n = 0; n < kImages; ++n) {
    float *z = normalised + n * size, *value = y.value + n * size, *inverse = inverses + n * out;
    if (n % Conv::images == 0)
      conv.forward(x.value + n * in_size, z, {z + Conv::images * size}, {value});
    alignas(64) float mean[out] = {}, variance[out] = {};
    sum_up<size, out>(mean, variance, [&](int i, int, Vec* sums) { sums[0] += at(z + i); });
    over_groups<out>(mean, share);
    sum_up<size, out>(mean, variance, [&](int i, int c, Vec* sums) {
      Vec centred = at(z + i) - at(mean + c);
      sums[1] += centred * centred;
    });
    over_groups<out>(variance, share);
    for (int c = 0; c < out; ++c) inverse[c] = 1 / std::sqrt(variance[c] + epsilon);
    sum_up<size, out>(mean, variance, [&](int i, int c, Vec*) {
      Vec result = at(z + i) = (at(z + i) - at(mean + c)) * at(inverse + c);
      result = result * at(scale + c) + at(shift + c);
      if (other.value) result += at(other.value + n * size + i);
      at(value + i) = rectified ? (result < 0 ? Vec{} : result) : result;
    });
  }

  pass.tape.push_back([=, scratch = pass.scratch, gradients = pass.gradients + first]() mutable {
    float* dz = scratch.take(Conv::images * size);
    Conv conv(scratch, weight, false);
    for (int n = 0; n < kImages; ++n) {
      const float *z = normalised + n * size, *value = y.value + n * size;
      float *dy = y.gradient + n * size, *own = dz + n % Conv::images * size;
      alignas(64) float sum[out] = {}, product[out] = {};
      sum_up<size, out>(sum, product, [&](int i, int, Vec* sums) {
        Vec g = std::exchange(at(dy + i), Vec{});
        at(own + i) = g = !rectified ? g : at(value + i) > 0 ? g : Vec{};
        if (other.value) at(other.gradient + n * size + i) += g;
        sums[0] += g, sums[1] += g * at(z + i);
      });
      for (int c = 0; c < out; c += kLanes) {
        at(gradients[1] + c) += at(product + c), at(gradients[2] + c) += at(sum + c);
        at(sum + c) *= at(scale + c), at(product + c) *= at(scale + c);
      }
      over_groups<out>(sum, share), over_groups<out>(product, share);
      sum_up<size, out>(sum, product, [&](int i, int c, Vec*) {
        Vec g = at(own + i) * at(scale + c) - at(sum + c);
        at(own + i) = (g - at(z + i) * at(product + c)) * at(inverses + n * out + c);
      });
      if (int start = n + 1 - Conv::images; (n + 1) % Conv::images == 0)
        conv.backward(x.value + start * in_size, dz, x.gradient + start * in_size, start > 0,
                      {z + size}, {x.value + (n + 1) * in_size});
    }
    conv.add_gradient(gradients[0]);
  });
  return y;
}

// Three residual blocks. The first halves the side if it changes the width.
template <int in, int out, int side>
Features stage(Pass& pass, Features x) {
  constexpr int stride = out / in, after = side / stride;
  if constexpr (stride > 1) {
    Features inner = layer<in, out, 3, stride, side>(pass, x);
    Features residual = layer<out, out, 3, 1, after, false>(pass, inner);
    pass.next_gradient++;  // The sum may share its gradient with `inner`, but not with x.
    x = layer<in, out, 1, stride, side>(pass, x, residual);
  }
  for (int block = stride > 1; block < 3; ++block)
    x = layer<out, out, 3, 1, after>(pass, layer<out, out, 3, 1, after>(pass, x), x);
  return x;
}

// Pooling, the linear layer and the cross-entropy, forward and backward. Returns the losses' sum.
float head(Pass& pass, Features x, int classes, const int64_t* labels, int count, int all) {
  constexpr int pixels = 4 * 4, size = pixels * kWidest;
  const float *weight = pass.params[pass.next_param], *bias = pass.params[pass.next_param + 1];
  float *d_weight = pass.gradients[pass.next_param], *d_bias = pass.gradients[pass.next_param + 1];
  std::vector<float> logits(classes);
  float loss = 0;
  for (int n = 0; n < count; ++n) {
    float mean[kWidest] = {}, d_mean[kWidest] = {}, total = 0;
    for (int i = 0; i < size; i += kLanes) at(mean + i % kWidest) += at(x.value + n * size + i);
    for (float& value : mean) value /= pixels;
    for (int k = 0; k < classes; ++k) {
      Vec sum = {};
      for (int c = 0; c < kWidest; c += kLanes) sum += at(mean + c) * at(weight + k * kWidest + c);
      logits[k] = std::reduce((float*)&sum, (float*)&sum + kLanes, bias[k]);
    }
    float top = *std::max_element(logits.begin(), logits.end());
    loss += top - logits[labels[n]];
    for (float& logit : logits) total += logit = std::exp(logit - top);
    loss += std::log(total);
    for (int k = 0; k < classes; ++k) {
      float g = (logits[k] / total - (k == labels[n])) / all;
      d_bias[k] += g;
      for (int c = 0; c < kWidest; c += kLanes) {
        at(d_weight + k * kWidest + c) += g * at(mean + c);
        at(d_mean + c) += g / pixels * at(weight + k * kWidest + c);
      }
    }
    for (int i = 0; i < size; i += kLanes) at(x.gradient + n * size + i) = at(d_mean + i % kWidest);
  }
  return loss;
}

}  // namespace

// Takes images of 16×16×3, padded to a multiple of 16. Adds to the gradients and returns the loss.
extern "C" float resnet20_pass(int images, int classes, float* pixels, const int64_t* labels,
                               const float* const* params, float* const* gradients) {
  float loss = 0;
  for (int n = 0; n < images; n += kImages) {
    Pass pass{params, gradients};
    std::fill_n(pass.shared_gradients, 3 * pass.largest, 0.f);
    Features x = layer<3, 16, 3, 1, 16>(pass, {pixels + n * 16 * 16 * 3, nullptr});
    x = stage<32, kWidest, 8>(pass, stage<16, 32, 16>(pass, stage<16, 16, 16>(pass, x)));
    loss += head(pass, x, classes, labels + n, std::min(kImages, images - n), images);
    for (auto step = pass.tape.rbegin(); step != pass.tape.rend(); ++step) (*step)();
  }
  return loss / images;
}

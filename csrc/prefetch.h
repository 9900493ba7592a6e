// A pass reads more streams than the processor's own prefetcher keeps up with.
#pragma once

#include "simd.h"

namespace fastkl::FASTKL_ISA {

class Prefetcher {
 public:
  Prefetcher() {}  // Leaves the streams as they are, since clearing them costs a small tensor's time.

  // Element 0 of the run that is about to be computed is, or stands for, `data[first]`.
  FASTKL_INLINE void follow(const void* data, int element_size, int64_t first) {
    if (!data || count == kMostStreams) return;
    streams[count++] = {reinterpret_cast<uintptr_t>(data) + first * element_size, element_size};
  }

  template <int Elements>
  FASTKL_INLINE void ahead_of(int64_t index) const {
    for (int k = 0; k < count; ++k) {
      const uintptr_t first = streams[k].address + index * streams[k].element_size;
      const auto lines = [&](int from, int to) {
        for (int at = from; at < to; at += 64) prefetch_ahead(reinterpret_cast<const void*>(first + at));
      };
      lines(0, 2 * Elements);
      if (streams[k].element_size > 2) lines(2 * Elements, 4 * Elements);
      if (streams[k].element_size > 4) lines(4 * Elements, 8 * Elements);
    }
  }

 private:
  static constexpr int kMostStreams = 48;
  struct { uintptr_t address; int64_t element_size; } streams[kMostStreams];
  int count = 0;
};

}  // namespace fastkl::FASTKL_ISA

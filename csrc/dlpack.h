// The part of DLPack's C exchange interface (version 1) that reads a tensor without owning it.
// It is a stable ABI, so the extension needs no torch header and serves every torch version.
#pragma once

#include <cstdint>

namespace fastkl::dlpack {

struct Tensor {
  char* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint32_t dtype;  // a code, a number of bits and a number of lanes
  const int64_t* shape;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major, minor;
  const void* previous;
  const void* unused[3];
  // Returns 0, or sets a Python error.
  int (*describe)(void* object, Tensor* out);
};

constexpr const char* kCapsuleName = "dlpack_exchange_api";

}  // namespace fastkl::dlpack

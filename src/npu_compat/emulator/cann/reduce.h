// HCCL's data types, and its reductions over them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulator {

enum Reduction { kSum, kProduct, kMax, kMin, kNoReduction };

inline uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}
inline float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

struct BFloat16 {
  uint16_t bits;
  explicit BFloat16(float value) {
    uint32_t wide = bits_of(value);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return float_of(uint32_t{bits} << 16); }
};

// Written out, since compilers differ on whether they have such a type.
struct Float16 {
  uint16_t bits;
  explicit Float16(float value) {
    float size = std::fabs(value);
    uint32_t wide = bits_of(size);
    if (std::isnan(value)) bits = 0x7e00;
    else if (size >= 65520.0f) bits = 0x7c00;
    else if (size < 0x1p-14f) bits = std::lrint(size * 0x1p24f);
    else bits = (wide - (112u << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
    bits |= bits_of(value) >> 16 & 0x8000;
  }
  operator float() const {
    uint32_t rest = bits & 0x7fff;
    float size = rest < 0x400 ? rest * 0x1p-24f : float_of((rest << 13) + ((rest < 0x7c00 ? 112u : 224u) << 23));
    return bits & 0x8000 ? -size : size;
  }
};

template <class T, class Wide = T>
void fold(char* into, const char* from, uint64_t count, int reduction) {
  auto each = [&](auto combine) {
    T* totals = reinterpret_cast<T*>(into);
    const T* parts = reinterpret_cast<const T*>(from);
    for (uint64_t i = 0; i < count; ++i) totals[i] = T(combine(Wide(totals[i]), Wide(parts[i])));
  };
  if (reduction == kSum) each([](Wide a, Wide b) { return a + b; });
  if (reduction == kProduct) each([](Wide a, Wide b) { return a * b; });
  if (reduction == kMax) each([](Wide a, Wide b) { return std::max(a, b); });
  if (reduction == kMin) each([](Wide a, Wide b) { return std::min(a, b); });
}

struct DataType {
  const char* name;
  uint64_t bytes;
  void (*fold)(char*, const char*, uint64_t, int);  // Null for the types that HCCL moves but does not reduce.
  bool multiplies;
};

// By HcclDataType. Null for a type that an A2 or A3 card does not take.
inline const DataType* data_type(int code) {
  static const DataType types[] = {
      {"int8", 1, fold<int8_t>, true},   {"int16", 2, fold<int16_t>, false},
      {"int32", 4, fold<int32_t>, true}, {"float16", 2, fold<Float16, float>, true},
      {"float32", 4, fold<float>, true}, {"int64", 8, fold<int64_t>, true},
      {"uint64", 8, nullptr, false},     {"uint8", 1, nullptr, false},
      {"uint16", 2, nullptr, false},     {"uint32", 4, nullptr, false},
      {"float64", 8, nullptr, false},    {"bfloat16", 2, fold<BFloat16, float>, false},
  };
  return code >= 0 && code < int(sizeof types / sizeof *types) ? &types[code] : nullptr;
}

}  // namespace emulator

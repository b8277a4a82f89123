// Types and loads that all kernels share. `Array` and `Mask` mirror src/ops/cuda/args.rs.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
// An entry point, which takes one struct by value. `blocks` of `threads` must fit a multiprocessor with no register spilled.
#define KERNEL(name, threads, blocks, Args) extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Args args)

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int CHUNK_BYTES = 16;

enum DType : u32 { BOOL, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64 };

// Rows of adjacent elements. `data` is null for an array that was not given.
struct Array {
  const char* data;
  i64 bytes;  // that may be read, from `data` on
  i64 pitch;  // bytes between rows
  DType dtype;
  u32 size;  // bytes in an element

  INLINE const char* at(i64 row, i64 column) const { return data + row * pitch + column * size; }
  INLINE bool holds(const char* first, i64 count) const { return first >= data && first + count <= data + bytes; }
};

// A mask is compared by its bits, so that one code path serves every type.
struct Mask : Array {
  u64 one;
  u64 sign;  // the bits that a zero may have set
};

INLINE bool is_aligned(const void* address, u32 bytes) { return (u64(address) & (bytes - 1)) == 0; }

INLINE u32 divide_up(u32 count, u32 by) { return (count + by - 1) / by; }

INLINE float quiet_nan_f32() { return __uint_as_float(0x7fc00000u); }
INLINE double quiet_nan_f64() { return __longlong_as_double(0x7ff8000000000000ll); }

INLINE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// One special-function instruction, within 2 ulp. Results under 2^-126 become 0.
INLINE float fast_exp2(float x) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(x));
  return value;
}

INLINE void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// One element of any size, at any address.
INLINE u64 load_bits(const char* address, u32 size) {
  if (is_aligned(address, size)) {
    if (size == 1) return __ldg(reinterpret_cast<const u8*>(address));
    if (size == 2) return __ldg(reinterpret_cast<const u16*>(address));
    if (size == 4) return __ldg(reinterpret_cast<const u32*>(address));
    return __ldg(reinterpret_cast<const u64*>(address));
  }
  u64 bits = 0;
#pragma unroll 1
  for (u32 byte = 0; byte < size; byte++) bits |= u64(__ldg(reinterpret_cast<const u8*>(address + byte))) << (8 * byte);
  return bits;
}

// A u64 past 2^63 comes out negative, which every caller refuses.
INLINE i64 load_integer(const Array& array, i64 row, i64 column) {
  const u64 bits = load_bits(array.at(row, column), array.size);
  if (array.dtype == I8) return static_cast<signed char>(bits);
  if (array.dtype == I16) return static_cast<short>(bits);
  if (array.dtype == I32) return static_cast<int>(bits);
  return static_cast<i64>(bits);
}

INLINE double to_double(u64 bits, DType dtype) {
  if (dtype == F64) return __longlong_as_double(i64(bits));
  return dtype == F16 ? f16_to_float(u16(bits)) : __uint_as_float(u32(bits) << (dtype == BF16 ? 16 : 0));
}

// `COUNT` adjacent elements of `SIZE` bytes, held in registers.
template <int SIZE, int COUNT>
struct Pack {
  static constexpr int ELEMENT_BYTES = SIZE, BYTES = SIZE * COUNT, WORDS = BYTES / 4;
  // What `load_vector` needs of its address.
  static constexpr int ALIGNMENT = BYTES < CHUNK_BYTES ? BYTES : CHUNK_BYTES;
  u32 word[WORDS];

  INLINE void load_vector(const char* address) {
    if constexpr (WORDS == 1) {
      word[0] = __ldg(reinterpret_cast<const u32*>(address));
    } else if constexpr (WORDS == 2) {
      const uint2 pair = __ldg(reinterpret_cast<const uint2*>(address));
      word[0] = pair.x, word[1] = pair.y;
    } else {
#pragma unroll
      for (int w = 0; w < WORDS; w += 4) {
        const uint4 quad = __ldg(reinterpret_cast<const uint4*>(address + 4 * w));
        word[w] = quad.x, word[w + 1] = quad.y, word[w + 2] = quad.z, word[w + 3] = quad.w;
      }
    }
  }

  // For an address that is aligned only to an element.
  INLINE void load_elements(const char* address) {
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      if constexpr (SIZE == 1) {
        const u8* part = reinterpret_cast<const u8*>(address + 4 * w);
        word[w] = __ldg(part) | u32(__ldg(part + 1)) << 8 | u32(__ldg(part + 2)) << 16 | u32(__ldg(part + 3)) << 24;
      } else if constexpr (SIZE == 2) {
        const u16* part = reinterpret_cast<const u16*>(address + 4 * w);
        word[w] = __ldg(part) | u32(__ldg(part + 1)) << 16;
      } else {
        word[w] = __ldg(reinterpret_cast<const u32*>(address + 4 * w));
      }
    }
  }

  INLINE u64 bits(int index) const {
    if constexpr (SIZE == 8) {
      return word[2 * index] | u64(word[2 * index + 1]) << 32;
    } else {
      return word[index * SIZE / 4] >> (index * SIZE % 4 * 8) & ~0u >> (32 - 8 * SIZE);
    }
  }
};

// The values in a chunk of arrays that are read side by side: 16 bytes of the widest type.
template <DType... TYPES>
constexpr int CHUNK_VALUES = ((TYPES == F32) || ...) ? 4 : 8;

// The f32, bf16 or f16 values that one thread loads at once.
template <DType TYPE, int VALUES = CHUNK_VALUES<TYPE>>
struct Chunk : Pack<TYPE == F32 ? 4 : 2, VALUES> {
  static constexpr int SIZE = TYPE == F32 ? 4 : 2, COUNT = VALUES;

  // Zeroes the values whose bit is not set.
  INLINE void keep(u32 active) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (!(active >> i & 1)) this->word[i * SIZE / 4] &= SIZE == 4 ? 0 : i % 2 ? 0x0000ffffu : 0xffff0000u;
  }

  INLINE float value(int index) const {
    if constexpr (TYPE == F32) return __uint_as_float(this->word[index]);
    const u32 pair = this->word[index / 2];
    if constexpr (TYPE == BF16) return __uint_as_float(index % 2 ? pair & 0xffff0000u : pair << 16);
    return f16_to_float(u16(index % 2 ? pair >> 16 : pair));
  }
};

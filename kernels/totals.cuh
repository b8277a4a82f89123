// The exact sums of a response's gaps, and how threads combine them.
//
// Gaps are summed as whole numbers of 2^-32, so neither the order of the additions nor the shape of a launch can change a bit.
#pragma once
#include "common.cuh"

// The codes of `Status` in src/base/status.rs.
enum Status : u32 { OK, EMPTY, NON_FINITE, POSITIVE, STAND_IN, BAD_MASK, BAD_LAYOUT };

// Doubles near 1.5 * 2^20 are 2^-32 apart. So adding SHIFT to a gap rounds it as the contract asks,
// and the bits of the result are SHIFT_BITS plus the gap as a whole number.
constexpr double SHIFT = 1.5 * (1 << 20);
constexpr u64 SHIFT_BITS = 0x4138000000000000ull;

// The sums, modulo 2^64, of a few gaps and of their absolute values. Each still holds SHIFT_BITS once for every gap.
struct alignas(16) ShiftedSums {
  u64 signed_sum, absolute_sum;

  static INLINE ShiftedSums of(double gap) { return {u64(__double_as_longlong(gap + SHIFT)), u64(__double_as_longlong(fabs(gap) + SHIFT))}; }
  INLINE ShiftedSums operator+(ShiftedSums other) const { return {signed_sum + other.signed_sum, absolute_sum + other.absolute_sum}; }
  INLINE ShiftedSums operator-(ShiftedSums other) const { return {signed_sum - other.signed_sum, absolute_sum - other.absolute_sum}; }
};

constexpr int LOW_BITS = 48;
constexpr u32 NO_FAULT = 0xffffffffu;

// What is known of a response, or of some of its tokens.
struct Totals {
  // Each sum is low + high * 2^48. `carry` keeps the low parts so small that 2^15 of them can be added together.
  u64 signed_low, absolute_low;
  int signed_high, absolute_high;
  u32 tokens;  // that are active
  // The least of (token + 1) * 8 + status. So the first bad token wins, and a bad mask or layout wins over any token.
  u32 fault;

  static INLINE Totals none() { return {0, 0, 0, 0, 0, NO_FAULT}; }

  INLINE void note(Status status, int token = -1) { fault = min(fault, u32(token + 1) << 3 | status); }

  // Adds the sums of `gap_count` gaps. The caller counts the active tokens, since masked ones may be among these as zeros.
  INLINE void add(ShiftedSums sums, u32 gap_count) {
    signed_low += sums.signed_sum - SHIFT_BITS * gap_count;
    absolute_low += sums.absolute_sum - SHIFT_BITS * gap_count;
    if (absolute_low >> LOW_BITS) carry();
  }

  INLINE void carry() {
    constexpr u64 LOW = (1ull << LOW_BITS) - 1;
    signed_high += int(i64(signed_low) >> LOW_BITS), signed_low &= LOW;
    absolute_high += int(absolute_low >> LOW_BITS), absolute_low &= LOW;
  }

  INLINE void merge(const Totals& other) {
    signed_low += other.signed_low, absolute_low += other.absolute_low;
    signed_high += other.signed_high, absolute_high += other.absolute_high;
    tokens += other.tokens;
    fault = min(fault, other.fault);
  }

  // Merges each run of `lanes` lanes, a power of two, and gives them all the result. The whole warp must call it.
  INLINE void merge_lanes(u32 lanes) {
    const bool any_high_or_fault = __any_sync(ALL_LANES, (signed_high | absolute_high) != 0 || fault != NO_FAULT);
#pragma unroll 1
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
      signed_low += __shfl_xor_sync(ALL_LANES, signed_low, distance);
      absolute_low += __shfl_xor_sync(ALL_LANES, absolute_low, distance);
      tokens += __shfl_xor_sync(ALL_LANES, tokens, distance);
      if (any_high_or_fault) {
        signed_high += __shfl_xor_sync(ALL_LANES, signed_high, distance);
        absolute_high += __shfl_xor_sync(ALL_LANES, absolute_high, distance);
        fault = min(fault, __shfl_xor_sync(ALL_LANES, fault, distance));
      }
    }
  }

  // `merge`, for totals in global memory that other blocks add to as well.
  INLINE void merge_atomically(Totals other) {
    other.carry();
    atomicAdd(&signed_low, other.signed_low), atomicAdd(&absolute_low, other.absolute_low);
    atomicAdd(&signed_high, other.signed_high), atomicAdd(&absolute_high, other.absolute_high);
    atomicAdd(&tokens, other.tokens);
    atomicMin(&fault, other.fault);
  }

  // Reads totals that other blocks have added to, past this multiprocessor's cache.
  INLINE Totals reloaded() const volatile { return {signed_low, absolute_low, signed_high, absolute_high, tokens, fault}; }
};

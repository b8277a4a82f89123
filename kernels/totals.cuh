// The exact sums of a response's gaps, and how threads combine them.
//
// Gaps are whole numbers of 2^-32, so the order of additions, and with it the launch shape,
// cannot change a bit. Adding 1.5 * 2^20 to a gap leaves that number in the low bits of the double.
#pragma once
#include "common.cuh"

// The codes of `Status` in src/base/status.rs.
enum Status : u32 { OK, EMPTY, NON_FINITE, POSITIVE, STAND_IN, BAD_MASK, BAD_LAYOUT };

constexpr double SHIFT = 1.5 * (1 << 20);
constexpr u64 SHIFT_BITS = 0x4138000000000000ull;
constexpr int LOW_BITS = 52;
constexpr u32 NO_FAULT = 0xffffffffu;

INLINE u64 shifted(double gap) { return u64(__double_as_longlong(gap + SHIFT)); }

struct Totals {
  // Each sum is low + high * 2^52. `carry` keeps the low parts small enough for 1,024 to be added.
  u64 signed_low, absolute_low;
  int signed_high, absolute_high;
  u32 tokens;
  // The least of (token + 1) * 8 + status, so the first bad token wins, and a bad mask or layout before it.
  u32 fault;

  static INLINE Totals none() { return {0, 0, 0, 0, 0, NO_FAULT}; }

  INLINE void note(Status status, int token = -1) { fault = min(fault, u32(token + 1) << 3 | status); }

  // Leaves SHIFT_BITS in both sums, for `settle` to take off.
  INLINE void add(double gap) {
    signed_low += shifted(gap);
    absolute_low += shifted(fabs(gap));
  }

  INLINE void settle(u32 added) {
    signed_low -= SHIFT_BITS * added;
    absolute_low -= SHIFT_BITS * added;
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

  // Gives every lane the totals of its `lanes` neighbours. The whole warp must call it.
  INLINE void merge_lanes(u32 lanes) {
    const bool rare = __any_sync(ALL_LANES, (signed_high | absolute_high) != 0 || fault != NO_FAULT);
    for (u32 step = lanes / 2; step > 0; step /= 2) {
      signed_low += __shfl_xor_sync(ALL_LANES, signed_low, step);
      absolute_low += __shfl_xor_sync(ALL_LANES, absolute_low, step);
      tokens += __shfl_xor_sync(ALL_LANES, tokens, step);
      if (rare) {
        signed_high += __shfl_xor_sync(ALL_LANES, signed_high, step);
        absolute_high += __shfl_xor_sync(ALL_LANES, absolute_high, step);
        fault = min(fault, __shfl_xor_sync(ALL_LANES, fault, step));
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

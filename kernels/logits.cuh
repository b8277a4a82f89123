// A fused log-softmax and gather: one block reads one row of logits, once.
//
// The plain algorithm finds the row's maximum and then sums exp(x - maximum). Here each thread
// keeps a running reference in place of the maximum, and moves it, rescaling its sum, only when a
// tile exceeds it by a factor of two. That costs at most one extra exponential a tile.
#pragma once
#include "rows.cuh"

// Small tiles leave room for more blocks, so that some are reading while others start or finish a row.
constexpr int LOGITS_CHUNKS = 2;
constexpr float LOWEST_FLOAT = -3.402823466e38f;

struct LogitsArgs {
  const char* logits;
  i64 response_pitch, token_pitch;  // bytes
  Array ids;
  Mask mask;
  i64 tokens;  // in a response
  float* output;
  double inverse_temperature;
  float scale;  // log2(e) / temperature
  int vocab;
  int planes;  // in `output`
};

// As in src/ops/logits/planes.rs. A plane has one float for each block.
enum Plane { LOGPROB, REFERENCE, LOG_SUM, ENTROPY, KL, SIDE_PLANES };

template <class Float>
INLINE Float& entry(Float* planes, int plane) {
  return planes[u64(plane) * gridDim.x + blockIdx.x];
}

INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }

// This block's place in the batch.
struct Position {
  u32 response, token;
  i64 id;  // 0 without ids
  bool active, faulty;  // a masked position is neither

  INLINE explicit Position(const LogitsArgs& args) : response(blockIdx.x / u32(args.tokens)), token(blockIdx.x % u32(args.tokens)) {
    const u64 mask = args.mask.data ? load_bits(args.mask.at(response, token), args.mask.size) : args.mask.one;
    id = args.ids.data ? load_integer(args.ids, response, token) : 0;
    active = mask == args.mask.one && id >= 0 && id < args.vocab;
    faulty = !active && mask & ~args.mask.sign;
  }

  INLINE const char* row(const LogitsArgs& args) const { return args.logits + response * args.response_pitch + token * args.token_pitch; }
};

// Writes the planes of a position that is faulty, or else masked.
INLINE void write_no_result(const LogitsArgs& args, bool faulty, int planes) {
#pragma unroll 1
  for (int plane = 0; plane < planes; plane++) entry(args.output, plane) = faulty ? quiet_nan_f32() : plane == LOG_SUM ? minus_infinity() : 0.0f;
}

template <DType TYPE>
INLINE u32 load_logit(Row<TYPE> row, i64 id) {
  if constexpr (TYPE == F32) return __ldg(reinterpret_cast<const u32*>(row.data) + id);
  return __ldg(reinterpret_cast<const u16*>(row.data) + id);
}

INLINE float warp_max(float value) {
#pragma unroll
  for (u32 step = WARP / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

INLINE double warp_sum(double value) {
#pragma unroll
  for (u32 step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// The sum so far of 2^((x - reference) * scale). A finite start keeps tiles of -inf from making NaN.
struct RunningSum {
  float reference = LOWEST_FLOAT;
  double sum = 0;

  INLINE void move_to(float higher, float scale) {
    sum *= fast_exp2((reference - higher) * scale);
    reference = higher;
  }

  template <int N>
  INLINE void add(const Tile<N>& tile, float scale) {
    float highest = LOWEST_FLOAT;
#pragma unroll
    for (int i = 0; i < N; i++) highest = fmaxf(highest, tile.value[i]);
    if ((highest - reference) * scale > 1.0f) move_to(highest, scale);
    float partial[2] = {};
#pragma unroll
    for (int i = 0; i < N; i++) partial[i % 2] += fast_exp2((tile.value[i] - reference) * scale);
    sum += partial[0] + partial[1];
  }
};

// Gives every lane the warp's sum.
INLINE void merge_warp(RunningSum& running, float scale) {
  running.move_to(warp_max(running.reference), scale);
  running.sum = warp_sum(running.sum);
}

// Writes 0 for a masked position, and NaN for one that has no log-prob.
template <DType TYPE>
INLINE void token_logprob(const LogitsArgs& args) {
  const Position position(args);
  if (!position.active) {
    if (threadIdx.x == 0) write_no_result(args, position.faulty, args.planes);
    return;
  }
  const Row<TYPE> row{position.row(args)};
  RunningSum running;
  read_rows<LOGITS_CHUNKS>(args.vocab, [&](auto, const auto& tile) { running.add(tile, args.scale); }, row);

  // This load is under way while the block merges its sums.
  const u32 chosen = load_logit(row, position.id);
  __shared__ float references[ROW_BLOCK / WARP];
  __shared__ double sums[ROW_BLOCK / WARP];
  merge_warp(running, args.scale);
  if (threadIdx.x % WARP == 0) references[threadIdx.x / WARP] = running.reference, sums[threadIdx.x / WARP] = running.sum;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  running = threadIdx.x < ROW_BLOCK / WARP ? RunningSum{references[threadIdx.x], sums[threadIdx.x]} : RunningSum{};
  merge_warp(running, args.scale);
  if (threadIdx.x != 0) return;
  if (!(running.sum > 0)) return write_no_result(args, true, args.planes);
  const double log_sum = log(running.sum), logprob = (to_double(chosen, TYPE) - running.reference) * args.inverse_temperature - log_sum;
  entry(args.output, LOGPROB) = float(fmin(logprob, 0.0));
  if (args.planes > LOG_SUM) entry(args.output, REFERENCE) = running.reference, entry(args.output, LOG_SUM) = float(log_sum);
}

KERNEL(logits_f32, ROW_BLOCK, 5, LogitsArgs) { token_logprob<F32>(args); }
KERNEL(logits_bf16, ROW_BLOCK, 5, LogitsArgs) { token_logprob<BF16>(args); }
KERNEL(logits_f16, ROW_BLOCK, 5, LogitsArgs) { token_logprob<F16>(args); }

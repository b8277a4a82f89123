// A fused log-softmax and gather: one block reads one row of logits, once.
//
// The plain algorithm finds the row's maximum and then sums exp(x - maximum). Here each thread
// keeps a running reference in place of the maximum, and moves it, rescaling its sum, only when a
// tile exceeds it by a factor of two. That costs at most one extra exponential a tile.
#pragma once
#include "rows.cuh"

constexpr int LOGITS_CHUNKS = 4;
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
};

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
  float highest = running.reference;
#pragma unroll
  for (u32 step = WARP / 2; step > 0; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, step));
  running.move_to(highest, scale);
#pragma unroll
  for (u32 step = WARP / 2; step > 0; step /= 2) running.sum += __shfl_xor_sync(ALL_LANES, running.sum, step);
}

// Writes 0 for a masked position, and NaN for one that has no log-prob.
template <DType TYPE>
INLINE void token_logprob(const LogitsArgs& args) {
  const u32 response = blockIdx.x / u32(args.tokens), token = blockIdx.x % u32(args.tokens);
  const u64 mask = args.mask.data ? load_bits(args.mask.at(response, token), args.mask.size) : args.mask.one;
  const i64 id = load_integer(args.ids, response, token);
  if (mask != args.mask.one || id < 0 || id >= args.vocab) {
    if (threadIdx.x == 0) args.output[blockIdx.x] = mask & ~args.mask.sign ? quiet_nan_f32() : 0.0f;
    return;
  }
  const char* row = args.logits + response * args.response_pitch + token * args.token_pitch;
  const u32 chosen = threadIdx.x == 0 ? u32(load_bits(row + id * Chunk<TYPE>::SIZE, Chunk<TYPE>::SIZE)) : 0;
  RunningSum running;
  read_rows<LOGITS_CHUNKS>(args.vocab, [&](auto, const auto& tile) { running.add(tile, args.scale); }, Row<TYPE>{row});

  __shared__ float references[ROW_BLOCK / WARP];
  __shared__ double sums[ROW_BLOCK / WARP];
  merge_warp(running, args.scale);
  if (threadIdx.x % WARP == 0) references[threadIdx.x / WARP] = running.reference, sums[threadIdx.x / WARP] = running.sum;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  running = threadIdx.x < ROW_BLOCK / WARP ? RunningSum{references[threadIdx.x], sums[threadIdx.x]} : RunningSum{};
  merge_warp(running, args.scale);
  if (threadIdx.x != 0) return;
  const double logprob = (to_double(chosen, TYPE) - running.reference) * args.inverse_temperature - log(running.sum);
  args.output[blockIdx.x] = running.sum > 0 ? float(fmin(logprob, 0.0)) : quiet_nan_f32();
}

KERNEL(logits_f32, ROW_BLOCK, 4, LogitsArgs) { token_logprob<F32>(args); }
KERNEL(logits_bf16, ROW_BLOCK, 3, LogitsArgs) { token_logprob<BF16>(args); }
KERNEL(logits_f16, ROW_BLOCK, 3, LogitsArgs) { token_logprob<F16>(args); }

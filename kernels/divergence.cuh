// Divergences from two rows of logits, and their gradient: one block reads one pair of rows, once.
// src/ops/divergence/cpu.rs and gradient.rs explain the sums, their scaling and the derivatives.
//
// The forward pass does not look for maxima. A thread sums a tile against the references that it has,
// and only if the sums show a much higher logit, or a -inf, does it take the tile again with care.
#pragma once
#include "logits.cuh"

constexpr int DIVERGENCE_CHUNKS = 2;
constexpr float WEIGHT_BITS = 64, SHRINK = 0x1p-96f;
constexpr float LOWEST_DIFFERENCE = -0x1p33f;  // in place of -inf
// Lets a logit pass its side's reference by 20 bits, which costs little precision and overflows nothing.
constexpr float MOST_WEIGHT = 0x1p84f;

// Each side's output is its five planes. Either side may be the student.
struct DivergenceArgs {
  LogitsArgs first, second;
};

// A difference is a logit less its side's reference, and a weight is the exponential of that, both scaled. These are
// the sums of a side's weights, of each weight times its own difference, and of each times the other side's difference.
template <class Float>
struct Sums {
  Float weights, own, other;
};

struct Side {
  float reference;
  float unmatched;  // the highest logit that faces a -inf of the other side's
  Sums<double> sums;
};

// What a thread, a warp or the block has seen of both rows.
struct Seen {
  Side side[2];

  static INLINE Seen nothing() {
    const Side side{LOWEST_FLOAT, minus_infinity(), {0, 0, 0}};
    return {{side, side}};
  }

  // Explicit fused operations leave the compiler no choice, so equal rows keep equal sums.
  INLINE void move_to(const float (&higher)[2], const float (&scale)[2]) {
    const float fall[2] = {fmaf(higher[0], -SHRINK, side[0].reference * SHRINK), fmaf(higher[1], -SHRINK, side[1].reference * SHRINK)};
#pragma unroll
    for (int s = 0; s < 2; s++) {
      // The factor can underflow a float and still matter, so take its square root in float and square that in double.
      const double root = fast_exp2(fall[s] * scale[s] * 0.5f), factor = root * root;
      Sums<double>& sums = side[s].sums;
      sums = {__dmul_rn(sums.weights, factor), __dmul_rn(fma(double(fall[s]), sums.weights, sums.own), factor),
              __dmul_rn(fma(double(fall[1 - s]), sums.weights, sums.other), factor)};
      side[s].reference = higher[s];
    }
  }

  template <bool ANY_INFINITE, int N>
  INLINE void sum_tiles(const Tile<N>& first, const Tile<N>& second, const float (&scale)[2], Sums<float> (&sums)[2]) const {
    const float offset[2] = {-side[0].reference * SHRINK, -side[1].reference * SHRINK};
    sums[0] = sums[1] = {0, 0, 0};
#pragma unroll
    for (int i = 0; i < N; i++) {
      float difference[2] = {fmaf(first.value[i], SHRINK, offset[0]), fmaf(second.value[i], SHRINK, offset[1])}, weight[2];
#pragma unroll
      for (int s = 0; s < 2; s++) {
        weight[s] = fast_exp2(fmaf(difference[s], scale[s], WEIGHT_BITS));
        if (ANY_INFINITE) difference[s] = fmaxf(difference[s], LOWEST_DIFFERENCE);
      }
#pragma unroll
      for (int s = 0; s < 2; s++)
        sums[s] = {sums[s].weights + weight[s], fmaf(weight[s], difference[s], sums[s].own), fmaf(weight[s], difference[1 - s], sums[s].other)};
    }
  }

  template <int N>
  INLINE void add(const Tile<N>& first, const Tile<N>& second, const float (&scale)[2]) {
    Sums<float> sums[2];
    sum_tiles<false>(first, second, scale, sums);
    // A -inf has made its side's `own` NaN.
    if (!(sums[0].weights + sums[1].weights < MOST_WEIGHT) || isnan(sums[0].own + sums[1].own)) {
      float highest[2] = {side[0].reference, side[1].reference};
#pragma unroll
      for (int i = 0; i < N; i++) {
        const float logit[2] = {first.value[i], second.value[i]};
#pragma unroll
        for (int s = 0; s < 2; s++) {
          highest[s] = fmaxf(highest[s], logit[s]);
          if (logit[1 - s] == minus_infinity()) side[s].unmatched = fmaxf(side[s].unmatched, logit[s]);
        }
      }
      move_to(highest, scale);
      sum_tiles<true>(first, second, scale, sums);
    }
#pragma unroll
    for (int s = 0; s < 2; s++)
      side[s].sums.weights += sums[s].weights, side[s].sums.own += sums[s].own, side[s].sums.other += sums[s].other;
  }

  // Gives every lane what the warp has seen.
  INLINE void merge_warp(const float (&scale)[2]) {
    move_to({warp_max(side[0].reference), warp_max(side[1].reference)}, scale);
#pragma unroll
    for (Side& one : side) {
      one.unmatched = warp_max(one.unmatched);
      one.sums = {warp_sum(one.sums.weights), warp_sum(one.sums.own), warp_sum(one.sums.other)};
    }
  }
};

// NaN for a row with a fault.
INLINE double log_sum_of(const Side& side) { return side.sums.weights > 0 ? log(side.sums.weights * 0x1p-64) : quiet_nan_f64(); }

// `chosen` is the logit of the id.
INLINE void write_side(const LogitsArgs& args, const Side& side, double log_sum, double chosen, const LogitsArgs& other, double other_log_sum) {
  constexpr double LEAST_LOGPROB = -745.133;  // lower is a probability of 0 in a double
  if (isnan(log_sum)) return write_no_result(args, true, SIDE_PLANES);
  const auto logprob = [&](double logit) { return (logit - side.reference) * args.inverse_temperature - log_sum; };
  const double unit = -1 / (side.sums.weights * SHRINK);
  const double entropy = fma(side.sums.own * unit, args.inverse_temperature, log_sum);
  const double cross_entropy = fma(side.sums.other * unit, other.inverse_temperature, other_log_sum);
  const float kl = logprob(side.unmatched) > LEAST_LOGPROB ? -minus_infinity() : float(fmax(cross_entropy - entropy, 0.0));
  entry(args.output, LOGPROB) = args.ids.data ? float(fmin(logprob(chosen), 0.0)) : 0.0f;
  entry(args.output, REFERENCE) = side.reference;
  entry(args.output, LOG_SUM) = float(log_sum);
  entry(args.output, ENTROPY) = float(fmax(entropy, 0.0));
  entry(args.output, KL) = isnan(other_log_sum) ? quiet_nan_f32() : kl;
}

template <DType FIRST, DType SECOND>
INLINE void divergences(const DivergenceArgs& args) {
  const Position position(args.first);
  if (!position.active) {
    if (threadIdx.x == 0) write_no_result(args.first, position.faulty, SIDE_PLANES), write_no_result(args.second, position.faulty, SIDE_PLANES);
    return;
  }
  const Row<FIRST> first{position.row(args.first)};
  const Row<SECOND> second{position.row(args.second)};
  const float scale[2] = {args.first.scale / SHRINK, args.second.scale / SHRINK};
  Seen seen = Seen::nothing();
  read_rows<DIVERGENCE_CHUNKS>(args.first.vocab, [&](auto, const auto& a, const auto& b) { seen.add(a, b, scale); }, first, second);

  __shared__ Seen warps[ROW_BLOCK / WARP];
  seen.merge_warp(scale);
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = seen;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  seen = threadIdx.x < ROW_BLOCK / WARP ? warps[threadIdx.x] : Seen::nothing();
  seen.merge_warp(scale);
  if (threadIdx.x != 0) return;
  const double chosen[2] = {to_double(load_logit(first, position.id), FIRST), to_double(load_logit(second, position.id), SECOND)};
  const double log_sum[2] = {log_sum_of(seen.side[0]), log_sum_of(seen.side[1])};
  write_side(args.first, seen.side[0], log_sum[0], chosen[0], args.second, log_sum[1]);
  write_side(args.second, seen.side[1], log_sum[1], chosen[1], args.first, log_sum[0]);
}

// Each side's `output` holds its planes from the forward pass, and `weights` is laid out like both.
struct GradientArgs {
  LogitsArgs student, teacher;
  const float* weights;
  char* gradient;
  u32 has_teacher;  // if not, `teacher` repeats `student`, and there are only three planes
};

// What turns a row's logits into log-probs.
struct Softmax {
  float reference, inverse_temperature, log_sum;

  INLINE explicit Softmax(const LogitsArgs& args)
      : reference(entry(args.output, REFERENCE)), inverse_temperature(float(args.inverse_temperature)), log_sum(entry(args.output, LOG_SUM)) {}
  INLINE float logprob(float logit) const { return fmaf(logit - reference, inverse_temperature, -log_sum); }
};

// Two values in a word, each rounded to the nearest bf16 or f16.
template <DType TYPE>
INLINE u32 round_pair(float low, float high) {
  u32 word;
  if constexpr (TYPE == BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <DType TYPE, int COUNT>
INLINE void store_values(char* address, const float (&values)[COUNT]) {
  constexpr int SIZE = Chunk<TYPE>::SIZE, BYTES = COUNT * SIZE, WORDS = (BYTES + 3) / 4;
  u32 word[WORDS];
#pragma unroll
  for (int w = 0; w < WORDS; w++) {
    if constexpr (TYPE == F32) {
      word[w] = __float_as_uint(values[w]);
    } else {
      word[w] = round_pair<TYPE>(values[2 * w], values[(2 * w + 1) % COUNT]);
    }
  }
  if constexpr (BYTES == 16) {
    if (is_aligned(address, 16)) return void(*reinterpret_cast<uint4*>(address) = {word[0], word[1], word[2], word[3]});
  } else if constexpr (BYTES == 8) {
    if (is_aligned(address, 8)) return void(*reinterpret_cast<uint2*>(address) = {word[0], word[1]});
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if constexpr (TYPE == F32) {
      reinterpret_cast<u32*>(address)[i] = word[i];
    } else {
      reinterpret_cast<u16*>(address)[i] = u16(word[i / 2] >> i % 2 * 16);
    }
  }
}

// Fills a row with `bits`: all 0, or all 1, which is a NaN in every type.
INLINE void fill_row(char* row, i64 bytes, u32 bits) {
#pragma unroll 1
  for (i64 at = i64(threadIdx.x) * CHUNK_BYTES - i64(u64(row) % CHUNK_BYTES); at < bytes; at += ROW_BLOCK * CHUNK_BYTES) {
    if (at >= 0 && at + CHUNK_BYTES <= bytes) {
      *reinterpret_cast<uint4*>(row + at) = {bits, bits, bits, bits};
      continue;
    }
#pragma unroll 1
    for (i64 part = max(at, 0ll); part < min(at + CHUNK_BYTES, bytes); part += 2) *reinterpret_cast<u16*>(row + part) = u16(bits);
  }
}

template <DType STUDENT, DType TEACHER>
INLINE void student_gradient(const GradientArgs& args) {
  constexpr int SIZE = Chunk<STUDENT>::SIZE;
  constexpr float LOG2_E = 1.442695041f, DOMINANT_LOGPROB = -0.2877f;
  const i64 row_bytes = i64(args.student.vocab) * SIZE;
  char* const output = args.gradient + blockIdx.x * row_bytes;
  const Softmax student(args.student), teacher(args.teacher);
  const auto weight = [&](bool present, int plane) { return present ? entry(args.weights, plane) * student.inverse_temperature : 0.0f; };
  const float logprob = weight(args.student.ids.data, LOGPROB), log_sum = weight(true, LOG_SUM), entropy = weight(args.has_teacher, ENTROPY);
  const float reverse_kl = weight(args.has_teacher, KL), forward_kl = weight(args.has_teacher, SIDE_PLANES + KL);
  const bool uses_teacher = reverse_kl != 0 || forward_kl != 0;
  if (student.log_sum == minus_infinity() || !(uses_teacher || logprob != 0 || log_sum != 0 || entropy != 0)) return fill_row(output, row_bytes, 0);
  // An infinite KL does no harm while it has no weight.
  const auto term = [&](float factor, int plane) { return factor == 0 ? 0.0f : factor * entry(args.student.output, plane); };
  const float constant = forward_kl + log_sum - logprob - term(entropy, ENTROPY) - term(reverse_kl, KL);
  if (!isfinite(constant) || isnan(student.log_sum) || (uses_teacher && isnan(teacher.log_sum))) return fill_row(output, row_bytes, ~0u);

  const Position position(args.student);
  const int id = int(position.id);
  __shared__ int dominant;  // the dominant entry's index, which no thread has a register to spare for
  if (threadIdx.x == 0) dominant = -1;
  __syncthreads();
  float others_sum = 0;  // of this thread's other derivatives, without the 1 at the id
  const auto visit = [&](auto places, const auto& own, const auto& other) {
    constexpr int COUNT = decltype(places)::COUNT;
#pragma unroll
    for (int c = 0; c < decltype(places)::CHUNKS; c++) {
      if (!places.has(c)) continue;
      float values[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        // Keep the teacher's log-prob finite, because 0 * -inf would be NaN where its KL has no weight.
        const float log_p = student.logprob(own.value[c * COUNT + i]), log_q = fmaxf(teacher.logprob(other.value[c * COUNT + i]), LOWEST_FLOAT);
        const float p = fast_exp2(log_p * LOG2_E), q = fast_exp2(log_q * LOG2_E);
        const float factor = fmaf(log_p - log_q, reverse_kl, fmaf(log_p, -entropy, constant));
        // Not fused, so that the KLs of equal rows give exactly 0.
        values[i] = __fsub_rn(p > 0 ? __fmul_rn(p, factor) : 0.0f, __fmul_rn(q, forward_kl));
        if (log_p > DOMINANT_LOGPROB) dominant = places.start(c) + i, values[i] = 0;
        others_sum += values[i];
      }
      if (u32(id - places.start(c)) < COUNT) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) values[i] += places.start(c) + i == id ? logprob : 0.0f;
      }
      store_values<STUDENT>(output + i64(places.start(c)) * SIZE, values);
    }
  };
  read_rows<DIVERGENCE_CHUNKS>(args.student.vocab, visit, Row<STUDENT>{position.row(args.student)}, Row<TEACHER>{position.row(args.teacher)});

  // The dominant entry, if there is one, was skipped. The row's derivatives have a known sum, so it gets that sum less
  // all the others.
  __shared__ double warp_sums[ROW_BLOCK / WARP];
  const double of_warp = warp_sum(others_sum);
  if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = of_warp;
  __syncthreads();
  if (threadIdx.x != 0 || dominant < 0) return;
  double remainder = double(weight(true, LOG_SUM)) - (dominant == id ? 0.0f : logprob);
#pragma unroll
  for (const double sum : warp_sums) remainder -= sum;
  store_values<STUDENT, 1>(output + i64(dominant) * SIZE, {float(remainder)});
}

KERNEL(divergence_f32_f32, ROW_BLOCK, 3, DivergenceArgs) { divergences<F32, F32>(args); }
KERNEL(divergence_f32_bf16, ROW_BLOCK, 3, DivergenceArgs) { divergences<F32, BF16>(args); }
KERNEL(divergence_f32_f16, ROW_BLOCK, 3, DivergenceArgs) { divergences<F32, F16>(args); }
KERNEL(divergence_bf16_bf16, ROW_BLOCK, 2, DivergenceArgs) { divergences<BF16, BF16>(args); }
KERNEL(divergence_bf16_f16, ROW_BLOCK, 2, DivergenceArgs) { divergences<BF16, F16>(args); }
KERNEL(divergence_f16_f16, ROW_BLOCK, 2, DivergenceArgs) { divergences<F16, F16>(args); }

KERNEL(gradient_f32_f32, ROW_BLOCK, 3, GradientArgs) { student_gradient<F32, F32>(args); }
KERNEL(gradient_f32_bf16, ROW_BLOCK, 3, GradientArgs) { student_gradient<F32, BF16>(args); }
KERNEL(gradient_f32_f16, ROW_BLOCK, 3, GradientArgs) { student_gradient<F32, F16>(args); }
KERNEL(gradient_bf16_f32, ROW_BLOCK, 3, GradientArgs) { student_gradient<BF16, F32>(args); }
KERNEL(gradient_bf16_bf16, ROW_BLOCK, 3, GradientArgs) { student_gradient<BF16, BF16>(args); }
KERNEL(gradient_bf16_f16, ROW_BLOCK, 3, GradientArgs) { student_gradient<BF16, F16>(args); }
KERNEL(gradient_f16_f32, ROW_BLOCK, 3, GradientArgs) { student_gradient<F16, F32>(args); }
KERNEL(gradient_f16_bf16, ROW_BLOCK, 3, GradientArgs) { student_gradient<F16, BF16>(args); }
KERNEL(gradient_f16_f16, ROW_BLOCK, 3, GradientArgs) { student_gradient<F16, F16>(args); }

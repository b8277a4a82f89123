// Masked per-token gaps, and their means for each response. Read the files in this order:
//
//   totals.cuh     the exact sums
//   response.cuh   the plain algorithm, in which a warp scores a response one token at a time
//   step.cuh       how a thread takes 16 tokens at a time
//   teams.cuh      the kernel for any batch: a team of threads to a response
//   scan.cuh       the kernel for short packed responses: a warp to a run of them
//   queue.cuh      a second launch, for responses that were too long for either
//
// All give the same bits. src/ops/score/launch.rs chooses between them.
#pragma once
#include "scan.cuh"
#include "teams.cuh"

// The more blocks a multiprocessor holds, the more loads are under way. These are the most that spill no register.
constexpr int TEAM_BLOCKS = __CUDA_ARCH__ >= 900 ? 6 : 7, SCAN_BLOCKS = 8, QUEUE_BLOCKS = 5;

// Only the benchmarks launch `score_plain`, to show what the other kernels gain.
#define GENERAL_KERNELS(types, STUDENT, TEACHER)                                                                \
  KERNEL(score_teams_##types, SCORE_BLOCK, TEAM_BLOCKS, ScoreArgs) { score_by_teams<STUDENT, TEACHER>(args); }  \
  KERNEL(score_queued_##types, SCORE_BLOCK, QUEUE_BLOCKS, ScoreArgs) { score_queued<STUDENT, TEACHER>(args); }  \
  KERNEL(score_plain_##types, SCORE_BLOCK, 8, ScoreArgs) { score_plainly<STUDENT, TEACHER>(args, warp_in_grid()); }

#define TYPED_KERNELS(types, STUDENT, TEACHER) \
  GENERAL_KERNELS(types, STUDENT, TEACHER)     \
  KERNEL(score_scan_##types, SCORE_BLOCK, SCAN_BLOCKS, ScoreArgs) { score_by_scan<STUDENT, TEACHER>(args); }

TYPED_KERNELS(f32, F32, F32)
TYPED_KERNELS(bf16, BF16, BF16)
TYPED_KERNELS(f16, F16, F16)
TYPED_KERNELS(f32_bf16, F32, BF16)
TYPED_KERNELS(bf16_f32, BF16, F32)
// For any other pair of types, and for arrays that are not aligned to their elements.
GENERAL_KERNELS(any, ANY, ANY)

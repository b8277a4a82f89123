// The team kernel, which takes any batch. A team of 1 to 128 adjacent threads scores one response.
//
// It is the plain algorithm with four changes. The host fits the size of a team to the batch's mean length,
// a team reads in steps (step.cuh), masks are prefetched, and a long response is queued (queue.cuh).
#pragma once
#include "queue.cuh"

// Gives the team's first thread the totals of the whole team. The whole block must call it.
INLINE void merge_team(Totals& totals, Team team) {
  __shared__ Totals of_warp[SCORE_WARPS];
  totals.merge_lanes(min(team.threads, int(WARP)));
  if (team.threads <= WARP) return;
  const u32 warp = threadIdx.x / WARP;
  if (threadIdx.x % WARP == 0) of_warp[warp] = totals;
  __syncthreads();
  if (team.member != 0) return;
#pragma unroll 1
  for (u32 later = 1; later < team.threads / WARP; later++) totals.merge(of_warp[warp + later]);
}

// A team cannot load its first values until it has their mask. So each team prefetches the first step's mask for
// a row that will start about when its own row ends. If blocks start in another order, the prefetch is
// wasted, but the results are the same.
INLINE void prefetch_later_mask(const ScoreArgs& args, i64 index, Team team) {
  const i64 later_row = index + args.resident_teams;
  const int token = team.member * STEP_TOKENS;
  if (args.mask.data && args.layout == ROWS && later_row < args.rows && token < args.columns) prefetch(args.mask.at(later_row, token));
}

template <DType STUDENT, DType TEACHER>
INLINE void score_by_teams(const ScoreArgs& args) {
  const Team team = Team::of(1 << args.team_log2);
  const i64 index = (i64(blockIdx.x) * SCORE_BLOCK + threadIdx.x) >> args.team_log2;
  const Response response = find_response(args, index);
  prefetch_later_mask(args, index, team);
  // A row with a length may be wider than any response. `padded_tokens` stops short of that part of it.
  if (has_padded_gaps(args, index)) store_padding(args, response, team, response.padded_tokens, args.columns);

  // A team's first thread leaves a long response to the second launch, and tells the others so.
  __shared__ bool team_has_queued[SCORE_BLOCK];
  const auto is_queued = [&] { return args.queue && team_has_queued[threadIdx.x >> args.team_log2]; };
  if (args.queue) {
    const bool is_long = u32(response.padded_tokens) > args.limit_tokens;
    if (team.member == 0) team_has_queued[threadIdx.x >> args.team_log2] = is_long && try_to_queue(args, index, response.padded_tokens);
    __syncthreads();
  }

  Totals totals = is_queued() ? Totals::none() : add_share<STUDENT, TEACHER>(args, response, team);
  merge_team(totals, team);
  if (team.member == 0 && index < args.responses && !is_queued()) write_scores(args, index, totals);
}

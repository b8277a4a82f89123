// The scan, for packed responses that are short and of unequal lengths, where the teams of a warp would wait for the longest.
//
// A warp takes up to 32 adjacent responses, and each lane owns one. The warp reads their tokens in tiles of 256, eight to a lane,
// with no regard to where responses end, and makes the running sums of a tile's gaps. What a response has in the tile is then
// the difference of two running sums. That is exact, because the sums are of whole numbers.
//
// The host uses it only for offsets with no mask, and for arrays that are aligned to 16 bytes.
#pragma once
#include "queue.cuh"

constexpr int LANE_TOKENS = 8, TILE_TOKENS = WARP * LANE_TOKENS;

// The running sums of one tile. The extra lane stands for the tile's end.
struct RunningSums {
  ShiftedSums before_lane[WARP + 1];
  ShiftedSums within_lane[LANE_TOKENS][WARP + 1];  // of a lane's tokens before this one

  // The sums of no tokens are the same in every tile.
  INLINE void write_zeros(u32 lane) {
    within_lane[0][lane] = {};
    if (lane == 0) before_lane[0] = within_lane[0][WARP] = {};
  }

  INLINE ShiftedSums before(u32 token) const { return before_lane[token / LANE_TOKENS] + within_lane[token % LANE_TOKENS][token / LANE_TOKENS]; }
};

// Loads a lane's tokens, from `token` on. Those past the end of the array stay 0.
template <class Values>
INLINE void load_lane(Values& values, const Array& array, i64 token, i64 array_tokens) {
  constexpr int SIZE = Values::SIZE;
  const char* address = array.data + token * SIZE;
  if (token + LANE_TOKENS <= array_tokens) return values.load_vector(address);
#pragma unroll
  for (int i = 0; i < LANE_TOKENS - 1; i++) {
    if (token + i >= array_tokens) break;
    const u32 bits = SIZE == 4 ? __ldg(reinterpret_cast<const u32*>(address) + i) : __ldg(reinterpret_cast<const u16*>(address) + i);
    values.word[i * SIZE / 4] |= bits << i * SIZE % 4 * 8;
  }
}

// Fills in the running sums of the tile at `tile_start`, in which the warp's responses have the tokens from `begin` up to `end`.
// False if a value may be invalid. The whole warp must call it.
template <DType STUDENT, DType TEACHER>
INLINE bool scan_tile(const ScoreArgs& args, i64 tile_start, u32 begin, u32 end, RunningSums& running) {
  const u32 lane = threadIdx.x % WARP;
  Chunk<STUDENT, LANE_TOKENS> student = {};
  Chunk<TEACHER, LANE_TOKENS> teacher = {};
  if (lane * LANE_TOKENS < end) {
    const i64 token = tile_start + lane * LANE_TOKENS;
    load_lane(student, args.student, token, args.columns);
    load_lane(teacher, args.teacher, token, args.columns);
    if (args.gaps) {
      // The tokens before `begin`, which is in the first lane, and those from `end` on may be another warp's.
      const u32 before_end = (1u << min(end - lane * LANE_TOKENS, u32(LANE_TOKENS))) - 1;
      const u32 from_begin = ~0u << (lane == 0 ? begin : 0);
      store_gaps(reinterpret_cast<float*>(args.gaps) + token, student, teacher, before_end & from_begin);
    }
  }

  __syncwarp();  // every lane has read the sums of the tile before
  QuickCheck check;
  ShiftedSums sums = {};
#pragma unroll
  for (int i = 0; i < LANE_TOKENS; i++) {
    if (i > 0) running.within_lane[i][lane] = sums;
    sums = sums + check.gap_of(student.value(i), teacher.value(i));
  }
  // Each round doubles the number of lanes that `sums` covers, until it covers all up to this one.
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) {
    const ShiftedSums earlier{__shfl_up_sync(ALL_LANES, sums.signed_sum, distance), __shfl_up_sync(ALL_LANES, sums.absolute_sum, distance)};
    if (lane >= distance) sums = sums + earlier;
  }
  running.before_lane[lane + 1] = sums;
  __syncwarp();  // every lane has written its sums
  return __all_sync(ALL_LANES, check.passed());
}

// The first lane where `condition` holds, or WARP if there is none. The whole warp must call it.
INLINE u32 first_lane_where(bool condition) { return __reduce_min_sync(ALL_LANES, condition ? threadIdx.x % WARP : WARP); }

// What is left to do for a lane's response once the tiles are scanned.
enum Duty : u32 { NOTHING, WRITE_SCORES, SCORE_PLAINLY };

template <DType STUDENT, DType TEACHER>
INLINE void score_by_scan(const ScoreArgs& args) {
  __shared__ RunningSums of_warp[SCORE_WARPS];
  RunningSums& running = of_warp[threadIdx.x / WARP];
  const u32 lane = threadIdx.x % WARP;
  running.write_zeros(lane);

  const u32 block_responses = SCORE_WARPS * args.warp_responses;
  const i64 index = u64(blockIdx.x) * block_responses + (threadIdx.x / WARP * args.warp_responses + lane);
  Span span = {};
  Duty duty = NOTHING;
  if (lane < args.warp_responses && index < args.responses) duty = locate(args, index, span) ? WRITE_SCORES : SCORE_PLAINLY;

  // A warp with too many tokens queues each response that has more than an equal share of the limit.
  const u32 warp_tokens = __reduce_add_sync(ALL_LANES, u32(span.tokens()));
  const bool is_long = warp_tokens > args.limit_tokens && span.tokens() * args.warp_responses > args.limit_tokens;
  if (args.queue && is_long && try_to_queue(args, index, span.tokens())) {
    span = {};
    duty = NOTHING;
  }

  Totals totals = Totals::none();
  i64 next_token = span.start;
  u32 tokens_left = span.tokens();
  // Each tile starts at the first response that has tokens left, so queued responses are passed over.
#pragma unroll 1
  for (u32 leader; (leader = first_lane_where(tokens_left > 0)) < WARP;) {
    const i64 first_token = __shfl_sync(ALL_LANES, next_token, leader);
    const u32 begin = u32(first_token) % LANE_TOKENS;
    const i64 tile_start = first_token - begin;
    // This lane's response has the tile's tokens from `from` up to `to`.
    const bool is_in_tile = tokens_left > 0 && u64(next_token - tile_start) < TILE_TOKENS;
    const u32 from = is_in_tile ? u32(next_token - tile_start) : 0;
    const u32 to = is_in_tile ? min(from + tokens_left, u32(TILE_TOKENS)) : 0;
    const bool is_valid = scan_tile<STUDENT, TEACHER>(args, tile_start, begin, __reduce_max_sync(ALL_LANES, to), running);
    totals.add(running.before(to) - running.before(from), to - from);
    if (is_in_tile && !is_valid) duty = SCORE_PLAINLY;
    totals.tokens += to - from;
    next_token += to - from;
    tokens_left -= to - from;
  }
  if (duty == WRITE_SCORES) write_scores(args, index, totals);

  // The whole warp gives the plain algorithm each response that shared a tile with a doubtful value, or whose offsets do not fit.
#pragma unroll 1
  for (u32 owner; (owner = first_lane_where(duty == SCORE_PLAINLY)) < WARP;) {
    score_plainly<STUDENT, TEACHER>(args, __shfl_sync(ALL_LANES, index, owner));
    if (lane == owner) duty = NOTHING;
  }
}

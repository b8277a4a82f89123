// Masked per-token gaps and their means, at a cost that follows the tokens and not the longest response.
//
// A block takes a group of responses, and each thread finds one of them. The block cuts them all into
// steps, and deals those out evenly, in runs, to teams of 1 to 32 threads. Then each thread adds up
// what the teams found for its response, and writes the results.
//
// The host cannot see lengths, so a group may turn out to be too large for one block. That block
// then only cuts it into parts, and queues them. A second launch scores the parts, a block to each.
#pragma once
#include "step.cuh"

constexpr u32 SCORE_BLOCK = 128, SCORE_WARPS = SCORE_BLOCK / WARP, MAX_PARTS = 1024;

// One of `count` equal runs of a group's steps.
struct Part {
  u32 group, index, count;
};

struct QueuedPart {
  Part part;  // with a count of 0 if the queue had no room for all of the group
  // For the response that starts in this part and goes on past it: how many parts have added to its totals.
  u32 arrived;
  Totals totals;
};

// The parts follow it in memory. The host sets `length` to 0.
struct Queue {
  u64 length;

  INLINE QueuedPart* parts() { return reinterpret_cast<QueuedPart*>(this + 1); }
  static INLINE u32 room(const ScoreArgs& args) { return (args.queue_bytes - u32(sizeof(Queue))) / u32(sizeof(QueuedPart)); }
};

INLINE u32 divide_up(u32 count, u32 by) { return (count + by - 1) / by; }

// The sum of `value` over the threads before this one, and over all. The whole block must call it.
INLINE u32 sum_before(u32 value, u32 (&of_warp)[SCORE_WARPS], u32& total) {
  u32 through = value;
#pragma unroll
  for (u32 by = 1; by < WARP; by *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, through, by);
    if (threadIdx.x % WARP >= by) through += earlier;
  }
  if (threadIdx.x % WARP == WARP - 1) of_warp[threadIdx.x / WARP] = through;
  __syncthreads();
  total = 0;
#pragma unroll
  for (u32 warp = 0; warp < SCORE_WARPS; warp++) {
    if (warp < threadIdx.x / WARP) through += of_warp[warp];
    total += of_warp[warp];
  }
  return through - value;
}

// Queues a group of this size in parts of about half the limit. False if there is no room for them.
INLINE bool queue_group(const ScoreArgs& args, u32 size) {
  __shared__ u64 first;
  const u32 count = min(2 * size / args.limit, MAX_PARTS), room = Queue::room(args);
  if (threadIdx.x == 0) first = atomicAdd(&args.queue->length, u64(count));
  __syncthreads();
  const bool has_room = first + count <= room;
#pragma unroll 1
  for (u32 index = threadIdx.x; index < count && first + index < room; index += SCORE_BLOCK)
    args.queue->parts()[first + index] = {{blockIdx.x, index, has_room ? count : 0}, 0, Totals::none()};
  return has_room;
}

// Wide teams load longer runs of memory, and narrow ones waste less at the end of a short response
// and have fewer totals to merge. A thread gets about four steps of each response.
INLINE u32 team_for(u32 size, u32 responses) {
  return size >= 128 * responses ? 32 : size >= 16 * responses ? 8 : size >= 8 * responses ? 4 : size >= 4 * responses ? 2 : 1;
}

// What a block knows of its group. Steps are numbered through all of its responses, and each has at least one.
struct Group {
  Response responses[SCORE_BLOCK];
  u32 first_steps[SCORE_BLOCK + 1];
  // What team t found of response r is at r + t. No two such pairs meet there, since teams take their runs in order.
  Totals found[2 * SCORE_BLOCK];

  INLINE u32 response_of(u32 step) const {
    u32 response = 0;
#pragma unroll
    for (u32 by = SCORE_BLOCK / 2; by > 0; by /= 2)
      if (first_steps[response + by] <= step) response += by;
    return response;
  }
};

// Scores this team's run of `run` steps, of those from `begin` to `end`. Each step is loaded while the one before is added.
template <class Step>
INLINE void score_run(const ScoreArgs& args, Group& group, u32 team_log2, u32 begin, u32 end, u32 run) {
  const int team = 1 << team_log2, lane = int(threadIdx.x) & (team - 1);
  const u32 team_index = threadIdx.x >> team_log2, own_begin = begin + team_index * run, own_end = min(own_begin + run, end);
  u32 response = group.response_of(own_begin);
  Totals totals = Totals::none();
  Step step;
  // All of a warp's teams go round together, for the shuffles.
#pragma unroll 1
  for (u32 at = own_begin; at <= own_begin + run; at++) {
    Step next;
    if (at < own_end) {
      if (group.first_steps[response + 1] <= at) response++;
      const Response found = group.responses[response];
      next.response = response;
      next.first = int(at - group.first_steps[response]) * team * STEP_TOKENS + lane * Step::COUNT -
                   lead_of<Step::COUNT>(found.student, Step::STUDENT_SIZE);
      next.fetch(args, found, team);
    }
    const bool has_step = step.response != NO_RESPONSE, is_last = has_step && step.response != next.response;
    if (has_step) step.add(args, group.responses[step.response], team, totals);
    if (__any_sync(ALL_LANES, is_last)) {
      Totals of_team = totals;
      of_team.merge_lanes(team);
      if (is_last && lane == 0) group.found[step.response + team_index] = of_team;
      if (is_last) totals = Totals::none();
    }
    step = next;
  }
}

// Adds one part's share of a response to those of its other `count` - 1 parts. The last to arrive writes the results.
INLINE void join_parts(const ScoreArgs& args, i64 response, QueuedPart& first_part, u32 count, Totals totals) {
  first_part.totals.merge_atomically(totals);
  __threadfence();
  if (atomicAdd(&first_part.arrived, 1u) != count - 1) return;
  __threadfence();
  write_scores(args, response, first_part.totals.reloaded());
}

// `queued` is where the part is in the queue, if it is one of several.
template <class Step>
INLINE void score_part(const ScoreArgs& args, Part part, u32 queued) {
  __shared__ Group group;
  __shared__ u32 sizes[SCORE_WARPS], step_counts[SCORE_WARPS];
  const i64 first_response = i64(part.group) * args.group, index = first_response + threadIdx.x;
  const u32 responses = u32(min(args.responses - first_response, i64(args.group)));
  const bool owns = threadIdx.x < responses;

  u32 own_size = 0, reach = 0;
  if (owns) {
    const Response own = group.responses[threadIdx.x] = find_response<Step::COUNT>(args, index, Step::STUDENT_SIZE);
    if (args.mask.data && own.length > 0) prefetch(own.mask);
    own_size = max(divide_up(own.extent, STEP_TOKENS), 1u);
    reach = max(lead_of<Step::COUNT>(own.student, Step::STUDENT_SIZE) + own.extent, 1);
    if (args.gaps && args.layout == LENGTHS && part.count == 1) {
#pragma unroll 1
      for (i64 column = own.extent; column < args.columns; column++) store_gap(args, own.gaps, column, 0.0, own.fits());
    }
  }
  // A size is a count of one thread's steps.
  u32 size, steps;
  sum_before(own_size, sizes, size);
  if (part.count == 1 && args.queue && size > args.limit && queue_group(args, size)) return;

  const u32 team_log2 = 31 - __clz(args.team ? args.team : team_for(size, responses));
  const u32 own_steps = (divide_up(reach, STEP_TOKENS) + (1 << team_log2) - 1) >> team_log2;
  const u32 own_first = sum_before(own_steps, step_counts, steps), own_end = own_first + own_steps;
  group.first_steps[threadIdx.x] = own_first;
  if (threadIdx.x == 0) group.first_steps[SCORE_BLOCK] = steps;
  __syncthreads();

  const u32 part_steps = part.count == 1 ? steps : divide_up(steps, part.count);
  const u32 begin = part.index * part_steps, end = min(begin + part_steps, steps);
  const u32 run = divide_up(part_steps << team_log2, SCORE_BLOCK);
  score_run<Step>(args, group, team_log2, begin, end, run);
  __syncthreads();

  const u32 from = max(own_first, begin), to = min(own_end, end);
  if (from >= to) return;
  Totals totals = Totals::none();
  if (!group.responses[threadIdx.x].fits()) totals.note(BAD_LAYOUT);
#pragma unroll 1
  for (u32 team = (from - begin) / run; begin + team * run < to; team++) totals.merge(group.found[threadIdx.x + team]);
  if (to - from == own_steps) return write_scores(args, index, totals);
  const u32 first_part = own_first / part_steps, last_part = (own_end - 1) / part_steps;
  join_parts(args, index, args.queue->parts()[queued - part.index + first_part], last_part - first_part + 1, totals);
}

template <class Step>
INLINE void score(const ScoreArgs& args) {
  const u32 length = args.from_queue ? u32(min(args.queue->length, u64(Queue::room(args)))) : gridDim.x;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < length; index += gridDim.x) {
    const Part part = args.from_queue ? args.queue->parts()[index].part : Part{index, 0, 1};
    if (part.count > 0) score_part<Step>(args, part, index);
    __syncthreads();  // before the next part overwrites the group
  }
}

KERNEL(score_f32, SCORE_BLOCK, 4, ScoreArgs) { score<TypedStep<F32, F32>>(args); }
KERNEL(score_bf16, SCORE_BLOCK, 4, ScoreArgs) { score<TypedStep<BF16, BF16>>(args); }
KERNEL(score_f16, SCORE_BLOCK, 4, ScoreArgs) { score<TypedStep<F16, F16>>(args); }
KERNEL(score_f32_bf16, SCORE_BLOCK, 4, ScoreArgs) { score<TypedStep<F32, BF16>>(args); }
KERNEL(score_bf16_f32, SCORE_BLOCK, 4, ScoreArgs) { score<TypedStep<BF16, F32>>(args); }
// For any other pair of types, and for arrays that are not aligned to their elements.
KERNEL(score_any, SCORE_BLOCK, 4, ScoreArgs) { score<PlainStep<1>>(args); }

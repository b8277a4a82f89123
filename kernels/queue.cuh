// The queue, which keeps a long response from setting the time of a launch.
//
// The host cannot see lengths, so the first launch may meet a response that is too long for its threads. It only adds that
// response to the queue. A second launch lays the queued responses end to end, and gives each of its warps an equal run.
// No warp ever waits for another, so it does not matter how many blocks run at once, or in what order.
#pragma once
#include "step.cuh"

// A slice is one step of a whole warp. A response has at most 2^15 of them, which is as many totals as can be added together.
constexpr int SLICE_TOKENS = WARP * STEP_TOKENS;
static_assert(MAX_TOKENS / SLICE_TOKENS <= 1 << (63 - LOW_BITS));

struct QueuedResponse {
  i64 index;
  u32 first_slice, end_slice;  // numbered through the whole queue
  u32 slices_done;
  Totals totals;  // of those slices
};

// `args.queue_room` responses follow this in memory.
struct Queue {
  // The high half counts the responses that have asked for a place, and the low half their slices. One addition
  // advances both, so the responses are in the order of their slices. The host sets it to 0, and keeps the room
  // so small that the low half cannot overflow before the queue is full.
  u64 counts;

  INLINE QueuedResponse* responses() { return reinterpret_cast<QueuedResponse*>(this + 1); }
};

// False if the queue is full, and then the caller must score the response itself.
INLINE bool try_to_queue(const ScoreArgs& args, i64 index, int tokens) {
  const u32 slices = divide_up(tokens, SLICE_TOKENS);
  const u64 counts = atomicAdd(&args.queue->counts, 1ull << 32 | slices);
  const u32 place = u32(counts >> 32), first_slice = u32(counts);
  if (place >= args.queue_room) return false;
  args.queue->responses()[place] = {index, first_slice, first_slice + slices, 0, Totals::none()};
  return true;
}

// A binary search for the response that has this slice.
INLINE QueuedResponse* find_slice(QueuedResponse* responses, u32 count, u32 slice) {
  u32 low = 0, high = count - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (responses[middle].end_slice <= slice) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return responses + low;
}

// Adds the totals of some slices to their response's. Whoever brings the last slices writes the results.
INLINE void hand_in(const ScoreArgs& args, QueuedResponse& queued, u32 slices, Totals totals) {
  const u32 all_slices = queued.end_slice - queued.first_slice;
  if (slices < all_slices) {
    queued.totals.merge_atomically(totals);
    __threadfence();  // so that whoever sees these slices counted also sees their totals
    if (atomicAdd(&queued.slices_done, slices) + slices != all_slices) return;
    __threadfence();  // so that the totals are read after the count
    totals = queued.totals.reloaded();
  }
  write_scores(args, queued.index, totals);
}

// The second launch.
template <DType STUDENT, DType TEACHER>
INLINE void score_queued(const ScoreArgs& args) {
  const u32 count = min(u32(args.queue->counts >> 32), args.queue_room);
  if (count == 0) return;
  QueuedResponse* const responses = args.queue->responses();
  const u32 all_slices = responses[count - 1].end_slice;
  const u32 warp_slices = divide_up(all_slices, gridDim.x * SCORE_WARPS);
  u32 slice = u32(warp_in_grid()) * warp_slices;
  const u32 end_slice = min(slice + warp_slices, all_slices);
  if (slice >= end_slice) return;

  const Team warp = Team::of(WARP);
#pragma unroll 1
  for (QueuedResponse* queued = find_slice(responses, count, slice); slice < end_slice; queued++) {
    const u32 slices = min(queued->end_slice, end_slice) - slice;
    const int from_token = int(slice - queued->first_slice) * SLICE_TOKENS;
    const Response piece = find_response(args, queued->index).piece(args, from_token, from_token + int(slices) * SLICE_TOKENS);
    Totals totals = add_share<STUDENT, TEACHER>(args, piece, warp);
    totals.merge_lanes(WARP);
    if (warp.member == 0) hand_in(args, *queued, slices, totals);
    slice += slices;
  }
}

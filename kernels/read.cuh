// The benchmarks' yardstick: reads up to three arrays and does nothing with them.
#pragma once
#include "common.cuh"

constexpr int READ_BLOCK = 256, READ_CHUNKS = 4;

struct ReadArgs {
  const uint4* arrays[3];
  // Where each array ends, in chunks, were they laid end to end.
  i64 ends[3];
  u32* sink;
};

INLINE void plain_read(const ReadArgs& args) {
  uint4 chunks[READ_CHUNKS] = {};
#pragma unroll
  for (int c = 0; c < READ_CHUNKS; c++) {
    const i64 index = (i64(blockIdx.x) * READ_CHUNKS + c) * READ_BLOCK + threadIdx.x;
    const uint4* address = index < args.ends[0]   ? args.arrays[0] + index
                           : index < args.ends[1] ? args.arrays[1] + (index - args.ends[0])
                                                  : args.arrays[2] + (index - args.ends[1]);
    if (index < args.ends[2]) chunks[c] = __ldg(address);
  }
  u32 folded = 0;
#pragma unroll
  for (int c = 0; c < READ_CHUNKS; c++) folded ^= chunks[c].x ^ chunks[c].y ^ chunks[c].z ^ chunks[c].w;
  // Almost never true, but the compiler cannot know, so it keeps the loads.
  if (folded == 0x9e3779b9u) *args.sink = folded;
}

KERNEL(read_plain, READ_BLOCK, 8, ReadArgs) { plain_read(args); }

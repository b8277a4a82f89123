// How a block reads rows of logits: once, side by side, and a step ahead of the arithmetic.
//
// Float sums depend on their order, so which thread gets which value, and when, depends only on the
// value's index. A row that is not aligned is therefore shifted in registers. Handling its first few
// values apart would change which thread gets the rest.
#pragma once
#include "common.cuh"

constexpr int ROW_BLOCK = 256;

template <DType TYPE>
struct Row {
  const char* data;  // aligned to an element
};

// A thread's values of one row, in one step.
template <int N>
struct Tile {
  float value[N];
};

// Where a tile's values are in the row: `value[c * COUNT + i]` is at `start(c) + i`. A chunk is
// either wholly present, or absent and all -inf.
template <int CHUNK_COUNT, int TILE_CHUNKS>
struct Places {
  static constexpr int COUNT = CHUNK_COUNT, CHUNKS = TILE_CHUNKS;
  int first, begin, end;

  INLINE int start(int chunk) const { return first + chunk * ROW_BLOCK * COUNT; }
  INLINE bool has(int chunk) const { return (chunk > 0 || first >= begin) && start(chunk) < end; }
};

// Hides where an address came from. The compiler would otherwise keep a running pointer for every load, and spill them.
INLINE const char* opaque(const char* address) {
  asm("" : "+l"(address));
  return address;
}

// The loads of one row that a thread has in flight.
//
// A chunk that is not aligned is loaded as the aligned pairs of words in its middle, and one spare
// word before or after them. That reads up to 2 bytes before the chunk, and up to 4 after it.
template <DType TYPE, int COUNT, int CHUNKS>
struct RowReader {
  using Values = Chunk<TYPE, COUNT>;
  static constexpr int SIZE = Values::SIZE, WORDS = Values::WORDS;
  static constexpr u32 MINUS_INFINITY = TYPE == F32 ? 0xff800000u : TYPE == BF16 ? 0xff80ff80u : 0xfc00fc00u;

  const char* row;
  Values body[CHUNKS] = {};
  u32 spare[CHUNKS] = {};

  INLINE bool aligned() const { return is_aligned(row, Values::BYTES); }
  INLINE bool spare_is_first() const { return u64(row) & 4; }

  // Only starts the loads. Nothing here may use what they bring, or the thread would wait for them.
  INLINE void fetch(Places<COUNT, CHUNKS> places) {
    constexpr int BETWEEN = ROW_BLOCK * Values::BYTES;
    const char* address = opaque(row + i64(places.first) * SIZE);
    if (aligned()) {
#pragma unroll
      for (int c = 0; c < CHUNKS; c++)
        if (places.has(c)) body[c].load_vector(address + c * BETWEEN);
      return;
    }
    const char* pairs = reinterpret_cast<const char*>(u64(address) + 4 & ~7ull);
    const char* single = opaque(pairs + (spare_is_first() ? -4 : Values::BYTES));
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      if (!places.has(c)) continue;
#pragma unroll
      for (int w = 0; w < WORDS; w += 2) {
        const uint2 pair = __ldg(reinterpret_cast<const uint2*>(pairs + c * BETWEEN + 4 * w));
        body[c].word[w] = pair.x, body[c].word[w + 1] = pair.y;
      }
      spare[c] = __ldg(reinterpret_cast<const u32*>(single + c * BETWEEN));
    }
  }

  template <bool SPARE_FIRST>
  INLINE void shift_into(Values (&chunks)[CHUNKS]) const {
    const u32 bits = SIZE == 4 ? 0 : u32(u64(row)) % 4 * 8;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      u32 words[WORDS + 1];
      words[SPARE_FIRST ? 0 : WORDS] = spare[c];
#pragma unroll
      for (int w = 0; w < WORDS; w++) words[w + SPARE_FIRST] = body[c].word[w];
#pragma unroll
      for (int w = 0; w < WORDS; w++) chunks[c].word[w] = __funnelshift_r(words[w], words[w + 1], bits);
    }
  }

  // Waits for what `fetch` started.
  INLINE Tile<COUNT * CHUNKS> take(Places<COUNT, CHUNKS> places) const {
    Values chunks[CHUNKS];
    if (spare_is_first()) {
      shift_into<true>(chunks);
    } else {
      shift_into<false>(chunks);
    }
    if (!places.has(0) || !places.has(CHUNKS - 1)) {
#pragma unroll
      for (int w = 0; w < CHUNKS * WORDS; w++)
        if (!places.has(w / WORDS)) chunks[w / WORDS].word[w % WORDS] = MINUS_INFINITY;
    }
    Tile<COUNT * CHUNKS> tile;
#pragma unroll
    for (int i = 0; i < COUNT * CHUNKS; i++) tile.value[i] = chunks[i / COUNT].value(i % COUNT);
    return tile;
  }

  INLINE Tile<1> load_one(int index) const {
    Values chunk = {};
    chunk.word[0] = SIZE == 4 ? __ldg(reinterpret_cast<const u32*>(row) + index) : __ldg(reinterpret_cast<const u16*>(row) + index);
    return {{chunk.value(0)}};
  }
};

template <int COUNT, int CHUNKS, class Visit, class... Readers>
INLINE void run_readers(int vocab, Visit& visit, Readers... readers) {
  // The first chunk and the last few values go one to a thread, so that no wide load leaves the row.
  const int thread = int(threadIdx.x), end = max((vocab - 2) / COUNT * COUNT, COUNT);
  const Places<1, 1> edge{thread < COUNT ? thread : end + thread - COUNT, 0, vocab};
  Places<COUNT, CHUNKS> places{thread * COUNT, COUNT, end};
  (readers.fetch(places), ...);
  // These are visited while the first tile is on its way.
  if (edge.has(0)) visit(edge, readers.load_one(edge.first)...);
#pragma unroll 1
  while (places.first < end) {
    const Places<COUNT, CHUNKS> next{places.start(CHUNKS), 0, end};
    const auto step = [&](const auto&... tiles) {
      (readers.fetch(next), ...);
      visit(places, tiles...);
    };
    step(readers.take(places)...);
    places.first = next.first;
  }
}

// Calls `visit(places, tiles...)`, with a `Tile` for each row, until the block's ROW_BLOCK threads have
// seen each value once. The tiles of one call hold the same places. They have `CHUNKS` chunks, or at
// the row's ends one value, so `visit` must take both. Threads make different numbers of calls.
template <int CHUNKS, class Visit, DType... TYPES>
INLINE void read_rows(int vocab, Visit visit, Row<TYPES>... rows) {
  constexpr int COUNT = CHUNK_VALUES<TYPES...>;
  run_readers<COUNT, CHUNKS>(vocab, visit, RowReader<TYPES, COUNT, CHUNKS>{rows.data}...);
}

// A step: the 16 tokens of one response that a thread has in flight.
//
// The plain algorithm is `add_token` for each of them, and `PlainStep` is just that. `TypedStep` departs from it:
// - It loads whole chunks. A teacher or mask that is aligned unlike the student is loaded by element.
// - It reads the mask first, and never loads a chunk with no active token.
// - It only notices that something may be wrong, and then gives the step to the plain algorithm.
#pragma once
#include "response.cuh"

constexpr int STEP_TOKENS = 16;
constexpr u32 NO_RESPONSE = 0xffffffffu;

// A step's tokens are `CHUNKS` chunks of `COUNT`. Between two of them lie those of the team's other threads.
template <int CHUNK_TOKENS>
struct PlainStep {
  static constexpr int COUNT = CHUNK_TOKENS, CHUNKS = STEP_TOKENS / COUNT;
  static constexpr u32 STUDENT_SIZE = 1;  // a chunk of one token has no lead, whatever the type

  u32 response = NO_RESPONSE;  // in the block's group
  int first = 0;               // token; negative where the chunk starts before the response

  INLINE int start(int chunk, int team) const { return first + chunk * team * COUNT; }

  INLINE void fetch(const ScoreArgs&, const Response&, int) {}

  INLINE void add(const ScoreArgs& args, const Response& found, int team, Totals& totals) {
#pragma unroll 1
    for (int i = 0; i < STEP_TOKENS && start(i / COUNT, team) < found.extent; i++) {
      const int token = start(i / COUNT, team) + i % COUNT;
      if (0 <= token && token < found.extent) add_token(args, found, token, totals);
    }
  }
};

template <int COUNT>
INLINE void store_gaps(float* gaps, const float (&values)[COUNT], u32 present) {
  if (present == (1u << COUNT) - 1 && is_aligned(gaps, CHUNK_BYTES)) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 4)
      *reinterpret_cast<float4*>(gaps + i) = float4{values[i], values[i + 1], values[i + 2], values[i + 3]};
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (present >> i & 1) gaps[i] = values[i];
  }
}

template <DType STUDENT, DType TEACHER>
struct TypedStep : PlainStep<CHUNK_VALUES<STUDENT, TEACHER>> {
  using Plain = PlainStep<CHUNK_VALUES<STUDENT, TEACHER>>;
  using Plain::CHUNKS, Plain::COUNT, Plain::first, Plain::start;
  static constexpr int STUDENT_SIZE = Chunk<STUDENT>::SIZE, TEACHER_SIZE = Chunk<TEACHER>::SIZE;
  static constexpr u32 ALL_ACTIVE = (1u << STEP_TOKENS) - 1;

  u32 active = 0;  // a bit for each token
  bool suspect = false;
  Chunk<STUDENT, COUNT> student[CHUNKS] = {};
  Chunk<TEACHER, COUNT> teacher[CHUNKS] = {};

  static INLINE u32 of_chunk(u32 bits, int chunk) { return bits >> chunk * COUNT & (1u << COUNT) - 1; }

  // A bit for each of the step's tokens that is between 0 and `end`.
  INLINE u32 tokens_before(int end, int team) const {
    u32 bits = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) bits |= (1u << max(min(end - start(c, team), COUNT), 0)) - 1 << c * COUNT;
    return bits & ALL_ACTIVE << max(-first, 0);
  }

  // Loads the chunks of an array that have an active token.
  template <int SIZE, class Packs>
  INLINE void load(Packs& packs, const char* array, int team, bool aligned) const {
    const char* address = array + first * SIZE;
    if (aligned || is_aligned(address, Pack<SIZE, COUNT>::ALIGNMENT)) {
#pragma unroll
      for (int c = 0; c < CHUNKS; c++)
        if (of_chunk(active, c)) packs[c].load_vector(address + c * team * COUNT * SIZE);
    } else {
#pragma unroll
      for (int c = 0; c < CHUNKS; c++)
        if (of_chunk(active, c)) packs[c].load_elements(address + c * team * COUNT * SIZE);
    }
  }

  // Narrows `active` by the mask. A value that is not plainly 0 or 1, perhaps a neighbour's, makes the step suspect.
  template <int SIZE>
  INLINE void read_mask(const Response& found, int team, u64 one) {
    Pack<SIZE, COUNT> packs[CHUNKS] = {};
    load<SIZE>(packs, found.mask, team, false);
    // The next step's values must wait for its mask, so that is sent for now.
    const int ahead = start(CHUNKS, team) + int(threadIdx.x & team - 1) * (STEP_TOKENS - COUNT);
    if (ahead < found.length) prefetch(found.mask + ahead * SIZE);
    u32 ones = 0;
    if constexpr (SIZE == 1) {
#pragma unroll
      for (int i = 0; i < STEP_TOKENS; i += 4) {
        const u32 word = packs[i / COUNT].word[i % COUNT / 4];
        suspect |= (word & 0xfefefefeu) != 0;
        ones |= word * 0x01020408u >> 24 << i;  // gathers each byte's low bit
      }
    } else {
#pragma unroll
      for (int i = 0; i < STEP_TOKENS; i++) {
        const u64 bits = packs[i / COUNT].bits(i % COUNT);
        suspect |= bits != 0 && bits != one;
        ones |= u32(bits != 0) << i;
      }
    }
    active &= ones;
  }

  // Starts the loads of the values, and does not wait for them.
  INLINE void fetch(const ScoreArgs& args, const Response& found, int team) {
    suspect = first < found.safe_from || start(CHUNKS - 1, team) + COUNT > found.safe_to;
    active = suspect ? 0 : tokens_before(found.length, team);
    if (args.mask.size == 1) read_mask<1>(found, team, args.mask.one);
    else if (args.mask.size == 8) read_mask<8>(found, team, args.mask.one);
    else if (args.mask.size == 4) read_mask<4>(found, team, args.mask.one);
    else if (args.mask.size == 2) read_mask<2>(found, team, args.mask.one);
    load<STUDENT_SIZE>(student, found.student, team, true);
    load<TEACHER_SIZE>(teacher, found.teacher, team, false);
  }

  INLINE void write_gaps(const Response& found, int team) const {
    const u32 present = tokens_before(found.extent, team);
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      float gaps[COUNT];
      // These are the bits of the double difference rounded to float, since 53 >= 2 * 24 + 2.
#pragma unroll
      for (int i = 0; i < COUNT; i++) gaps[i] = student[c].value(i) - teacher[c].value(i);
      store_gaps(reinterpret_cast<float*>(found.gaps) + start(c, team), gaps, of_chunk(present, c));
    }
  }

  INLINE void add(const ScoreArgs& args, const Response& found, int team, Totals& totals) {
    if (!active && !suspect && !args.gaps) return;
    if (active != ALL_ACTIVE) {
#pragma unroll
      for (int c = 0; c < CHUNKS; c++) student[c].keep(of_chunk(active, c)), teacher[c].keep(of_chunk(active, c));
    }
    Totals added = totals;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      // A sum of magnitudes shows any value that is too low, NaN too, and keeps the slower compare unit free.
      float highest = 0, magnitudes = 0;
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        const float s = student[c].value(i), t = teacher[c].value(i);
        highest = fmaxf(highest, fmaxf(s, t));
        magnitudes += fabsf(s) + fabsf(t);
        added.add(double(s) - double(t));
      }
      suspect |= !((highest <= HIGHEST) & (magnitudes < -LOWEST));
    }
    if (suspect) return Plain::add(args, found, team, totals);
    added.tokens += __popc(active);
    added.settle(STEP_TOKENS);
    totals = added;
    if (args.gaps) write_gaps(found, team);
  }
};

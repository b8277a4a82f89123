// How a team of threads reads a response fast. Each thread takes a step of 16 tokens at a time.
//
// The plain algorithm is `add_plainly`. `add_in_steps` departs from it in three ways:
// - It loads whole chunks of 16 bytes, and starts all of a step's loads before it waits for one.
// - It reads the mask first, and never loads a chunk that has no active token.
// - It only notices that a value may be invalid, and then gives that step to the plain algorithm.
#pragma once
#include "response.cuh"

constexpr int STEP_TOKENS = 16;

// Gives the gaps of a chunk's tokens, and meanwhile makes a quick test of their values. The scan uses it too.
struct QuickCheck {
  float highest = 0, sum_of_magnitudes = 0;

  INLINE ShiftedSums gap_of(float student, float teacher) {
    highest = fmaxf(highest, fmaxf(student, teacher));
    // This sum shows a NaN or a value that is too low, and an addition is cheaper than a comparison.
    sum_of_magnitudes += fabsf(student) + fabsf(teacher);
    return ShiftedSums::of(double(student) - double(teacher));
  }

  // True means that every value is valid. False means only that the plain algorithm must check them.
  INLINE bool passed() const { return (highest <= HIGHEST) & (sum_of_magnitudes < -LOWEST); }
};

// Writes the gaps of those tokens of a chunk that have a bit in `present`.
// A difference of floats has the bits of the double difference rounded to float, since 53 >= 2 * 24 + 2.
template <class StudentChunk, class TeacherChunk>
INLINE void store_gaps(float* gaps, const StudentChunk& student, const TeacherChunk& teacher, u32 present) {
  constexpr int COUNT = StudentChunk::COUNT;
  const auto gap = [&](int i) { return student.value(i) - teacher.value(i); };
  if (present == (1u << COUNT) - 1 && is_aligned(gaps, CHUNK_BYTES)) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) *reinterpret_cast<float4*>(gaps + i) = float4{gap(i), gap(i + 1), gap(i + 2), gap(i + 3)};
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (present >> i & 1) gaps[i] = gap(i);
  }
}

// One thread's step. Its chunks are not adjacent: between two of them lies one chunk of each other thread of the team,
// so that the team's loads are of adjacent bytes.
// A set of the step's tokens, such as the active ones, is a `u32` with one bit for each of the 16.
template <DType STUDENT, DType TEACHER>
struct Step {
  static constexpr int CHUNK_TOKENS = CHUNK_VALUES<STUDENT, TEACHER>, CHUNKS = STEP_TOKENS / CHUNK_TOKENS;
  static constexpr u32 WHOLE_CHUNK = (1u << CHUNK_TOKENS) - 1, WHOLE_STEP = (1u << STEP_TOKENS) - 1;
  using StudentChunk = Chunk<STUDENT, CHUNK_TOKENS>;
  using TeacherChunk = Chunk<TEACHER, CHUNK_TOKENS>;

  int first_token;    // negative if the first chunk starts before the response
  int stride_tokens;  // from the start of one chunk to the start of the next

  INLINE int start_of(int chunk) const { return first_token + chunk * stride_tokens; }
  static INLINE u32 in_chunk(u32 tokens, int chunk) { return tokens >> chunk * CHUNK_TOKENS & WHOLE_CHUNK; }

  // The step's tokens from the response's start up to token `end`.
  INLINE u32 tokens_before(int end) const {
    const u32 from_start = WHOLE_STEP & WHOLE_STEP << max(-first_token, 0);
    if (start_of(CHUNKS - 1) + CHUNK_TOKENS <= end) return from_start;
    u32 before_end = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      const int count = max(min(end - start_of(c), CHUNK_TOKENS), 0);
      before_end |= ((1u << count) - 1) << c * CHUNK_TOKENS;
    }
    return from_start & before_end;
  }

  // Chunks are placed by the student's addresses, so another array's may not be aligned.
  template <class Packs>
  INLINE bool is_aligned_in(const char* array) const {
    return is_aligned(array + first_token * Packs::ELEMENT_BYTES, Packs::ALIGNMENT);
  }

  // Starts to load the chunks that have a `wanted` token: whole if they are aligned, and else by element.
  template <bool ALIGNED, class Packs>
  INLINE void load(Packs (&packs)[CHUNKS], const char* array, u32 wanted) const {
    const char* first = array + first_token * Packs::ELEMENT_BYTES;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      if (!in_chunk(wanted, c)) continue;
      const char* address = first + c * stride_tokens * Packs::ELEMENT_BYTES;
      ALIGNED ? packs[c].load_vector(address) : packs[c].load_elements(address);
    }
  }

  // Takes the masked tokens out of `tokens`. False if a mask value, perhaps a neighbouring response's, is not plainly 0 or 1.
  template <int SIZE>
  INLINE bool apply_mask(const char* mask, u64 one, u32& tokens) const {
    using MaskChunk = Pack<SIZE, CHUNK_TOKENS>;
    MaskChunk packs[CHUNKS] = {};
    is_aligned_in<MaskChunk>(mask) ? load<true>(packs, mask, tokens) : load<false>(packs, mask, tokens);
    u32 ones = 0;
    bool is_plain = true;
    if constexpr (SIZE == 1) {
#pragma unroll
      for (int i = 0; i < STEP_TOKENS; i += 4) {
        const u32 four_bytes = packs[i / CHUNK_TOKENS].word[i % CHUNK_TOKENS / 4];
        is_plain &= (four_bytes & 0xfefefefeu) == 0;
        // The product has the low bits of the four bytes side by side in its top byte.
        ones |= four_bytes * 0x01020408u >> 24 << i;
      }
    } else {
#pragma unroll
      for (int i = 0; i < STEP_TOKENS; i++) {
        const u64 bits = packs[i / CHUNK_TOKENS].bits(i % CHUNK_TOKENS);
        is_plain &= bits == 0 || bits == one;
        ones |= u32(bits != 0) << i;
      }
    }
    tokens &= ones;
    return is_plain;
  }

  INLINE bool apply_mask(const Mask& kind, const char* mask, u32& tokens) const {
    if (kind.size == 0) return true;
    if (kind.size == 1) return apply_mask<1>(mask, kind.one, tokens);
    if (kind.size == 8) return apply_mask<8>(mask, kind.one, tokens);
    return kind.size == 4 ? apply_mask<4>(mask, kind.one, tokens) : apply_mask<2>(mask, kind.one, tokens);
  }

  // Adds the `present` tokens and writes their gaps. If a value may be invalid, it adds nothing and returns false.
  INLINE bool try_to_add(const ScoreArgs& args, const Response& response, u32 present, Totals& totals) const {
    u32 active = present;
    if (!apply_mask(args.mask, response.mask, active)) return false;
    if (!active && !args.gaps) return true;

    StudentChunk student[CHUNKS] = {};
    TeacherChunk teacher[CHUNKS] = {};
    // With a branch between the two sides' loads, the compiler may wait for the first before it starts the second.
    if (is_aligned_in<TeacherChunk>(response.teacher)) {
      load<true>(student, response.student, active);
      load<true>(teacher, response.teacher, active);
    } else {
      load<true>(student, response.student, active);
      load<false>(teacher, response.teacher, active);
    }
    if (active != WHOLE_STEP) {
#pragma unroll
      for (int c = 0; c < CHUNKS; c++) student[c].keep(in_chunk(active, c)), teacher[c].keep(in_chunk(active, c));
    }

    ShiftedSums sums = {};
    bool is_valid = true;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      if (args.gaps) store_gaps(reinterpret_cast<float*>(response.gaps) + start_of(c), student[c], teacher[c], in_chunk(present, c));
      QuickCheck check;
#pragma unroll
      for (int i = 0; i < CHUNK_TOKENS; i++) sums = sums + check.gap_of(student[c].value(i), teacher[c].value(i));
      is_valid &= check.passed();
    }
    if (!is_valid) return false;
    totals.add(sums, STEP_TOKENS);
    totals.tokens += __popc(active);
    return true;
  }

  INLINE void add(const ScoreArgs& args, const Response& response, u32 present, Totals& totals) const {
    if (try_to_add(args, response, present, totals)) return;
#pragma unroll 1
    for (int i = 0; i < STEP_TOKENS; i++)
      if (present >> i & 1) add_token<STUDENT, TEACHER>(args, response, start_of(i / CHUNK_TOKENS) + i % CHUNK_TOKENS, totals);
  }
};

// Whether a chunk that starts at this token of the response lies inside all three arrays.
INLINE bool can_load_chunk(const ScoreArgs& args, const Response& response, int token, int chunk_tokens) {
  const auto inside = [&](const Array& array, const char* data) { return array.holds(data + token * int(array.size), chunk_tokens * array.size); };
  return inside(args.student, response.student) & inside(args.teacher, response.teacher) & inside(args.mask, response.mask);
}

template <DType STUDENT, DType TEACHER>
INLINE void add_in_steps(const ScoreArgs& args, const Response& response, Team team, Totals& totals) {
  using TypedStep = Step<STUDENT, TEACHER>;
  constexpr int CHUNK_TOKENS = TypedStep::CHUNK_TOKENS;

  // The response starts `lead_tokens` into its first chunk, and ends `tail_tokens` into its last.
  const int lead_tokens = int(u32(u64(response.student)) / TypedStep::StudentChunk::SIZE % CHUNK_TOKENS);
  const int tail_tokens = int(u32(lead_tokens + response.tokens) % CHUNK_TOKENS);
  int begin = 0, end = response.tokens;
  if (lead_tokens || tail_tokens) {
    // Those two chunks are loaded whole too, unless that would leave an array. Then their tokens are added one by one.
    if (lead_tokens && !can_load_chunk(args, response, -lead_tokens, CHUNK_TOKENS)) begin = min(CHUNK_TOKENS - lead_tokens, end);
    if (tail_tokens && !can_load_chunk(args, response, end - tail_tokens, CHUNK_TOKENS)) end = max(end - tail_tokens, begin);
#pragma unroll 1
    for (int i = team.member; i < begin + response.tokens - end; i += team.threads)
      add_token<STUDENT, TEACHER>(args, response, i < begin ? i : end + i - begin, totals);
  }

  const int first_chunk_token = begin > 0 ? CHUNK_TOKENS - lead_tokens : -lead_tokens;
  TypedStep step{first_chunk_token + team.member * CHUNK_TOKENS, team.threads * CHUNK_TOKENS};
#pragma unroll 1
  for (; step.first_token < end; step.first_token += team.threads * STEP_TOKENS) {
    // The next step's values cannot be loaded until its mask is known, so the team prefetches that mask.
    const int ahead_token = step.first_token + team.threads * STEP_TOKENS + team.member * (STEP_TOKENS - CHUNK_TOKENS);
    if (args.mask.data && ahead_token < end) prefetch(response.mask + ahead_token * args.mask.size);
    step.add(args, response, step.tokens_before(end), totals);
  }
}

// This thread's share of a response's totals and gaps, those of its padding included.
template <DType STUDENT, DType TEACHER>
INLINE Totals add_share(const ScoreArgs& args, const Response& response, Team team) {
  if (args.gaps) store_padding(args, response, team, response.tokens, response.padded_tokens);
  Totals totals = Totals::none();
  if (!response.fits) totals.note(BAD_LAYOUT);
  if constexpr (STUDENT == ANY) {
    add_plainly<ANY, ANY>(args, response, team, totals);
  } else {
    add_in_steps<STUDENT, TEACHER>(args, response, team, totals);
  }
  return totals;
}

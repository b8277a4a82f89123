// Where a response lies, the plain algorithm that scores it, and how its results are written.
#pragma once
#include "totals.cuh"

enum Layout : u32 { ROWS, LENGTHS, OFFSETS, SPANS };

constexpr int MAX_TOKENS = 1 << 24;
constexpr float HIGHEST = 1.0f / 1024, LOWEST = -8192.0f;
constexpr u32 SCORE_BLOCK = 128, SCORE_WARPS = SCORE_BLOCK / WARP;

// As a kernel's type of values: whatever type the array has, at any alignment.
constexpr DType ANY = F64;

struct Queue;

struct ScoreArgs {
  Array student, teacher, index;
  Mask mask;
  i64 rows, columns, responses;
  double *disagreement, *agreement;
  u32* tokens;
  u8* status;
  char* gaps;    // or null
  Queue* queue;  // or null, and then the first launch scores every response
  Layout layout;
  u32 gap_size;        // in bytes
  u32 team_log2;       // for the team kernel: a response has 2 to this power of threads
  u32 resident_teams;  // for the team kernel: how many teams the GPU runs at once
  u32 warp_responses;  // for the scan: the responses that a warp takes
  u32 limit_tokens;    // the most that a team, or a warp of the scan, scores without the queue
  u32 queue_room;      // in responses
};

// The tokens of one row from `start` up to `end`.
struct Span {
  i64 row, start, end;

  INLINE int tokens() const { return int(end - start); }
};

// Reads a response's length, offsets or span. False if they do not fit the arrays, and then `span` has no tokens.
// An index past the last response has no tokens either.
INLINE bool locate(const ScoreArgs& args, i64 index, Span& span) {
  span = {0, 0, 0};
  if (index >= args.responses) return true;
  if (args.layout == ROWS && args.columns <= MAX_TOKENS) {
    span = {index, 0, args.columns};
    return true;
  }
  i64 row = index, start = 0, end = args.columns;
  if (args.layout == OFFSETS) {
    row = 0;
    start = load_integer(args.index, 0, index);
    end = load_integer(args.index, 0, index + 1);
    if (index == 0 && start != 0) return false;
    if (index == args.responses - 1 && end != args.columns) return false;
  } else if (args.layout == LENGTHS) {
    span.row = row;  // whose gaps are written even if the length does not fit
    end = load_integer(args.index, 0, index);
  } else if (args.layout == SPANS) {
    row = load_integer(args.index, index, 0);
    start = load_integer(args.index, index, 1);
    end = load_integer(args.index, index, 2);
    if (row < 0 || row >= args.rows) return false;
  }
  if (start < 0 || end < start || end > args.columns || end - start > MAX_TOKENS) return false;
  span = {row, start, end};
  return true;
}

// The addresses of a response, or of a piece of one.
struct Response {
  const char *student, *teacher, *mask;
  char* gaps;
  int tokens;
  int padded_tokens;  // the tokens, and any padding after them whose gaps must be written
  int first_token;    // where this piece starts in its response
  bool fits;

  // The piece from token `from` up to token `to`, which may lie past the end.
  INLINE Response piece(const ScoreArgs& args, int from, int to) const {
    return {student + from * args.student.size,
            teacher + from * args.teacher.size,
            mask + from * args.mask.size,
            gaps + from * args.gap_size,
            max(min(tokens, to) - from, 0),
            min(padded_tokens, to) - from,
            from,
            fits};
  }
};

INLINE bool has_padded_gaps(const ScoreArgs& args, i64 index) { return args.gaps && args.layout == LENGTHS && index < args.responses; }

INLINE Response find_response(const ScoreArgs& args, i64 index) {
  Span span;
  const bool fits = locate(args, index, span);
  return {args.student.at(span.row, span.start),
          args.teacher.at(span.row, span.start),
          args.mask.at(span.row, span.start),
          args.gaps + (span.row * args.columns + span.start) * args.gap_size,
          span.tokens(),
          has_padded_gaps(args, index) ? int(min(args.columns, i64(MAX_TOKENS))) : span.tokens(),
          0,
          fits};
}

// The adjacent threads that share a response, and which of them this one is.
struct Team {
  int threads, member;

  static INLINE Team of(u32 threads) { return {int(threads), int(threadIdx.x & (threads - 1))}; }
};

INLINE i64 warp_in_grid() { return i64(blockIdx.x) * SCORE_WARPS + threadIdx.x / WARP; }

INLINE Status classify(double value) {
  if (value <= HIGHEST && value > LOWEST) return OK;
  return !isfinite(value) ? NON_FINITE : value > 0 ? POSITIVE : STAND_IN;
}

template <DType TYPE>
INLINE double load_value(const Array& array, const char* values, int token) {
  if constexpr (TYPE == ANY) return to_double(load_bits(values + token * array.size, array.size), array.dtype);
  if constexpr (TYPE == F32) return __ldg(reinterpret_cast<const float*>(values) + token);
  return to_double(__ldg(reinterpret_cast<const u16*>(values) + token), TYPE);
}

INLINE void store_gap(const ScoreArgs& args, char* gaps, i64 token, double gap, bool valid) {
  if (args.gap_size == 8) {
    reinterpret_cast<double*>(gaps)[token] = valid ? gap : quiet_nan_f64();
  } else {
    reinterpret_cast<float*>(gaps)[token] = valid ? float(gap) : quiet_nan_f32();
  }
}

// Writes the gaps of padding, from token `from` up to token `to`. They are 0, or NaN if the length does not fit.
INLINE void store_padding(const ScoreArgs& args, const Response& response, Team team, i64 from, i64 to) {
#pragma unroll 1
  for (i64 token = from + team.member; token < to; token += team.threads) store_gap(args, response.gaps, token, 0.0, response.fits);
}

// The plain algorithm for one token. Every rule about masks and values is here, and the fast paths come back to it when in doubt.
template <DType STUDENT, DType TEACHER>
INLINE void add_token(const ScoreArgs& args, const Response& response, int token, Totals& totals) {
  const u64 mask = args.mask.data ? load_bits(response.mask + token * args.mask.size, args.mask.size) : args.mask.one;
  double gap = 0;
  Status status = OK;
  if (mask == args.mask.one) {
    const double student = load_value<STUDENT>(args.student, response.student, token);
    const double teacher = load_value<TEACHER>(args.teacher, response.teacher, token);
    status = classify(student) != OK ? classify(student) : classify(teacher);
    totals.tokens++;
    if (status == OK) {
      gap = student - teacher;
      totals.add(ShiftedSums::of(gap), 1);
    } else {
      totals.note(status, response.first_token + token);
    }
  } else if (mask & ~args.mask.sign) {
    status = BAD_MASK;
    totals.note(status);
  }
  if (args.gaps) store_gap(args, response.gaps, token, gap, status == OK);
}

// The plain algorithm for this thread's share of a response: the team's threads take its tokens in turn.
template <DType STUDENT, DType TEACHER>
INLINE void add_plainly(const ScoreArgs& args, const Response& response, Team team, Totals& totals) {
#pragma unroll 1
  for (int token = team.member; token < response.tokens; token += team.threads) add_token<STUDENT, TEACHER>(args, response, token, totals);
}

INLINE void write_scores(const ScoreArgs& args, i64 index, Totals totals) {
  const u32 status = totals.fault != NO_FAULT ? totals.fault & 7 : totals.tokens == 0 ? EMPTY : OK;
  double signed_mean = quiet_nan_f64(), agreement = quiet_nan_f64();
  if (status == OK) {
    // After a carry both parts are exact as doubles, so the fused add rounds the sum once.
    totals.carry();
    constexpr double HIGH = double(1ull << LOW_BITS);
    const double units = double(totals.tokens) * double(1ull << 32);
    signed_mean = fma(double(totals.signed_high), HIGH, double(totals.signed_low)) / units;
    agreement = 0.0 - fma(double(totals.absolute_high), HIGH, double(totals.absolute_low)) / units;
  }
  args.disagreement[index] = signed_mean;
  args.agreement[index] = agreement;
  args.tokens[index] = totals.tokens;
  args.status[index] = u8(status);
}

// The whole plain algorithm: a warp scores one response. All of its lanes must call this.
template <DType STUDENT, DType TEACHER>
INLINE void score_plainly(const ScoreArgs& args, i64 index) {
  const Team warp = Team::of(WARP);
  const Response response = find_response(args, index);
  Totals totals = Totals::none();
  if (!response.fits) totals.note(BAD_LAYOUT);
  add_plainly<STUDENT, TEACHER>(args, response, warp, totals);
  if (has_padded_gaps(args, index)) store_padding(args, response, warp, response.tokens, args.columns);
  totals.merge_lanes(WARP);
  if (warp.member == 0 && index < args.responses) write_scores(args, index, totals);
}

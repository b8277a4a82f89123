// Where a response lies, the plain algorithm for one of its tokens, and its results.
#pragma once
#include "totals.cuh"

enum Layout : u32 { ROWS, LENGTHS, OFFSETS, SPANS };

constexpr int MAX_TOKENS = 1 << 24;
constexpr float HIGHEST = 1.0f / 1024, LOWEST = -8192.0f;

struct Queue;

struct ScoreArgs {
  Array student, teacher, index;
  Mask mask;
  i64 rows, columns, responses;
  double *disagreement, *agreement;
  u32* tokens;
  u8* status;
  char* gaps;    // or null
  Queue* queue;  // or null, and then every block scores its own group
  Layout layout;
  u32 gap_size;
  u32 group;  // responses that a block takes
  u32 team;   // threads that share a step, or 0 for the block to choose
  u32 limit;  // the largest size of a group that is not queued
  u32 queue_bytes;
  u32 from_queue;  // set in the second launch
};

struct alignas(16) Response {
  static constexpr int NOWHERE = -(1 << 30), ANYWHERE = 1 << 30;

  const char *student, *teacher, *mask;
  char* gaps;
  int length;
  int extent;  // the length, and any padding after it whose gaps must be written
  // Whole chunks may be loaded between these tokens, without leaving an array.
  int safe_from, safe_to;

  INLINE bool fits() const { return safe_to != NOWHERE; }
};

// The tokens between a chunk's start and a response's. Chunks of `COUNT` tokens are placed by the student's addresses.
template <int COUNT>
INLINE int lead_of(const char* student, u32 size) {
  return int(u32(u64(student)) / size % COUNT);
}

INLINE bool locate(const ScoreArgs& args, i64 response, i64& row, i64& start, i64& end) {
  row = response, start = 0, end = args.columns;
  if (args.layout == LENGTHS) {
    end = load_integer(args.index, 0, response);
  } else if (args.layout == OFFSETS) {
    row = 0, start = load_integer(args.index, 0, response), end = load_integer(args.index, 0, response + 1);
    if ((response == 0 && start != 0) || (response == args.responses - 1 && end != args.columns)) return false;
  } else if (args.layout == SPANS) {
    row = load_integer(args.index, response, 0);
    start = load_integer(args.index, response, 1), end = load_integer(args.index, response, 2);
  }
  return 0 <= row && row < args.rows && 0 <= start && start <= end && end <= args.columns && end - start <= MAX_TOKENS;
}

template <int COUNT>
INLINE Response find_response(const ScoreArgs& args, i64 index, u32 student_size) {
  i64 row, start, end;
  const bool fits = locate(args, index, row, start, end), padded_gaps = args.gaps && args.layout == LENGTHS;
  if (!fits) row = padded_gaps ? index : 0, start = end = 0;
  Response response{args.student.at(row, start), args.teacher.at(row, start), args.mask.at(row, start),
                    args.gaps + (row * args.columns + start) * args.gap_size, int(end - start)};
  response.extent = padded_gaps ? int(min(args.columns, i64(MAX_TOKENS))) : response.length;

  const auto can_load = [&](int first) {
    const auto inside = [&](const Array& array, const char* data) { return array.holds(data + first * int(array.size), COUNT * array.size); };
    return inside(args.student, response.student) & inside(args.teacher, response.teacher) & inside(args.mask, response.mask);
  };
  const int lead = lead_of<COUNT>(response.student, student_size), tail = (lead + response.length) % COUNT;
  response.safe_from = lead && !can_load(-lead) ? 0 : -lead;
  response.safe_to = !fits ? Response::NOWHERE : tail && !can_load(response.length - tail) ? response.length : Response::ANYWHERE;
  return response;
}

INLINE Status classify(double value) {
  if (value <= HIGHEST && value > LOWEST) return OK;
  return !isfinite(value) ? NON_FINITE : value > 0 ? POSITIVE : STAND_IN;
}

INLINE void store_gap(const ScoreArgs& args, char* gaps, i64 token, double gap, bool valid) {
  if (args.gap_size == 8) {
    reinterpret_cast<double*>(gaps)[token] = valid ? gap : quiet_nan_f64();
  } else {
    reinterpret_cast<float*>(gaps)[token] = valid ? float(gap) : quiet_nan_f32();
  }
}

INLINE void add_token(const ScoreArgs& args, const Response& response, int token, Totals& totals) {
  if (token >= response.length) return store_gap(args, response.gaps, token, 0.0, response.fits());
  const u64 mask = args.mask.data ? load_bits(response.mask + token * args.mask.size, args.mask.size) : args.mask.one;
  double gap = 0;
  Status status = OK;
  if (mask == args.mask.one) {
    const u64 student_bits = load_bits(response.student + token * args.student.size, args.student.size);
    const u64 teacher_bits = load_bits(response.teacher + token * args.teacher.size, args.teacher.size);
    const double student = to_double(student_bits, args.student.dtype);
    const double teacher = to_double(teacher_bits, args.teacher.dtype);
    status = classify(student) != OK ? classify(student) : classify(teacher);
    totals.tokens++;
    if (status == OK) {
      gap = student - teacher;
      totals.add(gap);
      totals.settle(1);
    } else {
      totals.note(status, token);
    }
  } else if (mask & ~args.mask.sign) {
    totals.note(status = BAD_MASK);
  }
  if (args.gaps) store_gap(args, response.gaps, token, gap, status == OK);
}

INLINE void write_scores(const ScoreArgs& args, i64 response, Totals totals) {
  const u32 code = totals.fault != NO_FAULT ? totals.fault & 7 : totals.tokens == 0 ? EMPTY : OK;
  double signed_mean = quiet_nan_f64(), absolute_mean = quiet_nan_f64();
  if (code == OK) {
    // After a carry both parts are exact as doubles, so the fused add rounds the sum once.
    totals.carry();
    constexpr double HIGH = double(1ull << LOW_BITS);
    const double units = double(totals.tokens) * double(1ull << 32);
    signed_mean = fma(double(totals.signed_high), HIGH, double(totals.signed_low)) / units;
    absolute_mean = 0.0 - fma(double(totals.absolute_high), HIGH, double(totals.absolute_low)) / units;
  }
  args.disagreement[response] = signed_mean;
  args.agreement[response] = absolute_mean;
  args.tokens[response] = totals.tokens;
  args.status[response] = u8(code);
}

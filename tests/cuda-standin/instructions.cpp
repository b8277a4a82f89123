// What each PTX instruction does to a warp's registers. One that is missing here stops its kernel from loading.
//
// A register has 64 bits whatever its type, and the bits above its type may hold anything: whoever
// reads an integer cuts it to size, or extends its sign.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "standin.h"

namespace standin {
namespace {

using u32 = uint32_t;
using u64 = uint64_t;

[[noreturn]] void unknown() {
  throw Fault{INVALID_PTX, "this instruction is missing from tests/cuda-standin/instructions.cpp"};
}

bool has(const Statement& statement, const char* word) { return std::ranges::count(statement.words, word) > 0; }

// Reads a register as an integer of a type such as `s32`, `b16` or `pred`.
struct Integer {
  unsigned bits;
  u64 mask, sign;

  explicit Integer(const std::string& type)
      : bits(type == "pred" ? 1 : unsigned(atoi(type.c_str() + 1))),
        mask(bits ? ~0ull >> (64 - bits) : 0),
        sign(type[0] == 's' ? mask - mask / 2 : 0) {}

  u64 operator()(u64 value) const { return ((value & mask) ^ sign) - sign; }
  // As unsigned numbers, these are in the type's order.
  u64 ordered(u64 value) const { return (value & mask) ^ sign; }
};

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 8, u64, std::conditional_t<sizeof(T) == 4, u32, uint16_t>>;

template <class T>
T as(u64 bits) {
  return std::bit_cast<T>(BitsOf<T>(bits));
}

// A GPU has one NaN for every f32 result.
u64 bits_of(float value) { return value != value ? 0x7fffffff : std::bit_cast<u32>(value); }
u64 bits_of(double value) { return std::bit_cast<u64>(value); }

template <class Visit>
void for_each_lane(Lanes lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(unsigned(std::countr_zero(lanes)));
}

template <class Indices, class Compute, size_t... I>
void set_lanes(Register* registers, Lanes active, const Indices indices, const Compute compute,
               std::index_sequence<I...>) {
  u64* const to = registers[indices[0]].lane;
  const u64* const from[] = {registers[indices[I + 1]].lane...};
  if (active != ALL_LANES) return for_each_lane(active, [&](unsigned lane) { to[lane] = compute(from[I][lane]...); });
#pragma GCC ivdep
  for (unsigned lane = 0; lane < WARP; lane++) to[lane] = compute(from[I][lane]...);
}

// Sets the first operand to `compute` of the `N` others, in each lane.
template <size_t N, class Compute>
Action lanewise(const Statement& statement, Compute compute) {
  const std::vector<Operand>& operands = statement.operands;
  if (operands.size() != N + 1 || operands[0].registers.size() != 1) unknown();
  std::array<size_t, N + 1> indices;
  for (size_t i = 0; i <= N; i++) indices[i] = operands[i].registers[0];
  return [=](Register* registers, Lanes active) {
    set_lanes(registers, active, indices, compute, std::make_index_sequence<N>());
  };
}

u64 permute_bytes(u64 low, u64 high, u64 selectors) {
  u64 result = 0;
  for (int byte = 0; byte < 4; byte++) {
    const u64 selector = selectors >> 4 * byte, chosen = (high << 32 | u32(low)) >> selector % 8 * 8 & 0xff;
    result |= (selector & 8 ? (chosen >> 7) * 0xff : chosen) << 8 * byte;
  }
  return result;
}

u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

Action integer_arithmetic(const Statement& s) {
  const std::string& op = s.words[0];
  const Integer read(s.words.back());
  if (has(s, "cc") || has(s, "sat")) unknown();
  if (op == "add") return lanewise<2>(s, [](u64 a, u64 b) { return a + b; });
  if (op == "sub") return lanewise<2>(s, [](u64 a, u64 b) { return a - b; });
  if (op == "neg") return lanewise<1>(s, [](u64 a) { return -a; });
  if (op == "abs") return lanewise<1>(s, [=](u64 a) { return a & read.sign ? -a : a; });
  if (op == "mul" && has(s, "hi"))
    return lanewise<2>(s, [=](u64 a, u64 b) {
      const auto wide = [&](u64 value) -> unsigned __int128 {
        return read.sign ? __int128(int64_t(read(value))) : read(value);
      };
      return u64(wide(a) * wide(b) >> read.bits);
    });
  if (op == "mul") return lanewise<2>(s, [=](u64 a, u64 b) { return read(a) * read(b); });
  if (op == "mad" && !has(s, "hi")) return lanewise<3>(s, [=](u64 a, u64 b, u64 c) { return read(a) * read(b) + c; });
  if (op == "div" || op == "rem")
    return lanewise<2>(s, [=, remainder = op == "rem"](u64 a, u64 b) {
      if (read(b) == 0) throw Fault{LAUNCH_FAILED, "division by zero"};
      const u64 quotient = read.sign ? u64(int64_t(read(a)) / int64_t(read(b))) : read(a) / read(b);
      return remainder ? a - quotient * b : quotient;
    });
  if (op == "min") return lanewise<2>(s, [=](u64 a, u64 b) { return read.ordered(a) < read.ordered(b) ? a : b; });
  if (op == "max") return lanewise<2>(s, [=](u64 a, u64 b) { return read.ordered(a) < read.ordered(b) ? b : a; });
  if (op == "and") return lanewise<2>(s, [](u64 a, u64 b) { return a & b; });
  if (op == "or") return lanewise<2>(s, [](u64 a, u64 b) { return a | b; });
  if (op == "xor") return lanewise<2>(s, [](u64 a, u64 b) { return a ^ b; });
  if (op == "not") return lanewise<1>(s, [](u64 a) { return ~a; });
  if (op == "shl") return lanewise<2>(s, [](u64 a, u64 by) { return u32(by) < 64 ? a << u32(by) : 0; });
  if (op == "shr" && read.sign)
    return lanewise<2>(s, [=](u64 a, u64 by) { return int64_t(read(a)) >> std::min(u32(by), 63u); });
  if (op == "shr") return lanewise<2>(s, [=](u64 a, u64 by) { return u32(by) < 64 ? read(a) >> u32(by) : 0; });
  if (op == "shf" && has(s, "wrap"))
    return lanewise<3>(s, [left = has(s, "l")](u64 low, u64 high, u64 by) {
      return (high << 32 | u32(low)) >> (left ? 32 - by % 32 : by % 32);
    });
  if (op == "popc") return lanewise<1>(s, [=](u64 a) { return std::popcount(read(a)); });
  if (op == "clz") return lanewise<1>(s, [=](u64 a) { return read.bits - std::bit_width(read(a)); });
  if (op == "prmt" && s.words.size() == 2) return lanewise<3>(s, permute_bytes);
  if (op == "bfe" && !read.sign)
    return lanewise<3>(s, [=](u64 a, u64 at, u64 count) { return read(a) >> at % 256 & low_bits(count % 256); });
  if (op == "bfi")
    return lanewise<4>(s, [](u64 field, u64 into, u64 at, u64 count) {
      const u64 place = low_bits(count % 256) << at % 256;
      return (into & ~place) | (field << at % 256 & place);
    });
  unknown();
}

// The documented worst case: 2 ulp off wherever the result is not exact.
float approximate_exp2(float x) {
  const float exact = x < -126 ? 0 : exp2f(x);
  return x == 0 || !std::isnormal(exact) ? exact : as<float>(bits_of(exact) + 2);
}

template <class T>
Action float_arithmetic(const Statement& s) {
  const std::string& op = s.words[0];
  const auto one = [&](auto f) { return lanewise<1>(s, [=](u64 a) { return bits_of(T(f(as<T>(a)))); }); };
  const auto two = [&](auto f) {
    return lanewise<2>(s, [=](u64 a, u64 b) { return bits_of(T(f(as<T>(a), as<T>(b)))); });
  };
  for (const char* modifier : {"rz", "rm", "rp", "sat", "NaN"})
    if (has(s, modifier)) unknown();
  if (op == "add") return two(std::plus<T>());
  if (op == "sub") return two(std::minus<T>());
  if (op == "mul") return two(std::multiplies<T>());
  if (op == "div") return two(std::divides<T>());
  if (op == "min") return two([](T a, T b) { return a < b || b != b ? a : b; });
  if (op == "max") return two([](T a, T b) { return a > b || b != b ? a : b; });
  if (op == "fma")
    return lanewise<3>(s, [](u64 a, u64 b, u64 c) { return bits_of(std::fma(as<T>(a), as<T>(b), as<T>(c))); });
  if (op == "neg") return one(std::negate<T>());
  if (op == "abs") return one([](T a) { return std::abs(a); });
  if (op == "ex2") return one([](T a) { return approximate_exp2(float(a)); });
  if (op == "lg2") return one([](T a) { return std::log2(a); });
  // The approximate f64 reciprocal reads and writes only the upper words.
  if (op == "rcp" && has(s, "approx") && sizeof(T) == 8)
    return lanewise<1>(s, [](u64 a) { return bits_of(1 / as<double>(a >> 32 << 32)) >> 32 << 32; });
  if (op == "rcp") return one([](T a) { return 1 / a; });
  unknown();
}

Action comparison(const Statement& s) {
  enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
  const std::pair<const char*, int> tests[] = {
      {"lt", LESS},    {"le", LESS | EQUAL},    {"eq", EQUAL},      {"ne", LESS | GREATER},
      {"gt", GREATER}, {"ge", GREATER | EQUAL}, {"nan", UNORDERED}, {"num", LESS | EQUAL | GREATER},
  };
  int wanted = 0;
  for (const auto& [name, outcomes] : tests) {
    if (s.words[1] == name) wanted = outcomes;
    if (s.words[1] == std::string(name) + "u") wanted = outcomes | UNORDERED;
  }
  if (!wanted) unknown();
  const auto by = [&](auto read) {
    return lanewise<2>(s, [=](u64 left, u64 right) {
      const auto a = read(left), b = read(right);
      return (wanted & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED)) != 0;
    });
  };
  if (s.words.back() == "f32") return by([](u64 bits) { return as<float>(bits); });
  if (s.words.back() == "f64") return by([](u64 bits) { return as<double>(bits); });
  return by([read = Integer(s.words.back())](u64 bits) { return read.ordered(bits); });
}

u64 to_f16(u64 f32) { return std::bit_cast<uint16_t>(_Float16(as<float>(f32))); }
u64 to_bf16(u64 f32) { return std::isnan(as<float>(f32)) ? 0x7fff : u32(f32 + 0x7fff + (f32 >> 16 & 1)) >> 16; }

Action conversion(const Statement& s) {
  const std::string &to = s.words.end()[-2], &from = s.words.back();
  const auto is_integer = [](const std::string& type) { return type[0] == 'u' || type[0] == 's'; };
  const Integer read(from), write(to);
  if (s.words.size() != 3 + size_t(has(s, "rn"))) unknown();
  if (is_integer(from) && is_integer(to)) return lanewise<1>(s, [=](u64 a) { return write(read(a)); });
  if (is_integer(from) && (to == "f32" || to == "f64"))
    return lanewise<1>(s, [=](u64 a) {
      const __int128 value = read.sign ? __int128(int64_t(read(a))) : read(a);
      return write.bits == 32 ? bits_of(float(value)) : bits_of(double(value));
    });
  if (from == "f16" && to == "f32") return lanewise<1>(s, [](u64 a) { return bits_of(float(as<_Float16>(a))); });
  if (from == "f32" && to == "f64") return lanewise<1>(s, [](u64 a) { return bits_of(double(as<float>(a))); });
  if (from == "f64" && to == "f32") return lanewise<1>(s, [](u64 a) { return bits_of(float(as<double>(a))); });
  if (from != "f32" || !(to.starts_with("f16") || to.starts_with("bf16"))) unknown();
  const auto narrow = to[0] == 'b' ? to_bf16 : to_f16;
  if (to.ends_with("x2")) return lanewise<2>(s, [=](u64 high, u64 low) { return narrow(high) << 16 | narrow(low); });
  return lanewise<1>(s, narrow);
}

// A copy, or several registers packed into one, or one unpacked into several.
Action move(const Statement& s) {
  const std::vector<size_t> to = s.operands[0].registers, from = s.operands[1].registers;
  if (to.size() == from.size()) return lanewise<1>(s, [](u64 a) { return a; });
  const size_t bits = Integer(s.words.back()).bits / (to.size() * from.size());
  return [=](Register* registers, Lanes active) {
    for_each_lane(active, [&](unsigned lane) {
      u64 whole = from.size() == 1 ? registers[from[0]].lane[lane] : 0;
      for (size_t i = 0; i < from.size(); i++) whole |= (registers[from[i]].lane[lane] & low_bits(bits)) << i * bits;
      for (size_t i = 0; i < to.size(); i++) registers[to[i]].lane[lane] = whole >> i * bits;
    });
  };
}

// Finds and checks the bytes that one lane reaches through an address operand.
struct Address {
  size_t base;
  int64_t offset;
  bool in_arguments, in_shared;

  Address(const Statement& s, const Operand& operand)
      : base(operand.registers[0]), offset(operand.offset), in_arguments(has(s, "param")), in_shared(has(s, "shared")) {
    if (has(s, "local") || has(s, "const")) unknown();
  }

  char* reach(const Register* registers, unsigned lane, size_t bytes, bool write) const {
    const u64 address = registers[base].lane[lane] + offset;
    running.lane = lane;
    if (address & (bytes - 1)) throw Fault{MISALIGNED_ADDRESS, "misaligned access"};
    if (in_shared) return shared_bytes(u32(address), bytes, write);
    if (!in_arguments) return device_bytes(address, bytes, write);
    if (address >= running.arguments->size()) throw Fault{ILLEGAL_ADDRESS, "out-of-bounds read of the arguments"};
    return const_cast<char*>(running.arguments->data()) + address;
  }
};

u64 read_bytes(const char* place, size_t size) {
  if (size == 8) return *reinterpret_cast<const u64*>(place);
  if (size == 4) return *reinterpret_cast<const u32*>(place);
  return size == 2 ? *reinterpret_cast<const uint16_t*>(place) : uint8_t(*place);
}

Action load_or_store(const Statement& s) {
  const bool stores = s.words[0] == "st";
  const Address address(s, s.operands[!stores]);
  const Integer read(s.words.back());
  return [=, values = s.operands[stores].registers, size = read.bits / 8](Register* registers, Lanes active) {
    for_each_lane(active, [&](unsigned lane) {
      char* place = address.reach(registers, lane, size * values.size(), stores);
      for (const size_t index : values) {
        u64& value = registers[index].lane[lane];
        if (stores) {
          memcpy(place, &value, size);
        } else {
          value = read(read_bytes(place, size));
        }
        place += size;
      }
    });
  };
}

// How `atom`, `red` and `redux` combine two integers.
std::function<u64(u64, u64)> combination(const Statement& s) {
  const Integer read(s.words.back());
  if (s.words.back()[0] == 'f') unknown();
  if (has(s, "add")) return std::plus<u64>();
  if (has(s, "min")) return [=](u64 a, u64 b) { return read.ordered(a) < read.ordered(b) ? a : b; };
  if (has(s, "max")) return [=](u64 a, u64 b) { return read.ordered(a) < read.ordered(b) ? b : a; };
  unknown();
}

Action atomic(const Statement& s) {
  if (has(s, "shared")) unknown();
  // `red` is `atom` with no result.
  const bool has_result = s.words[0] == "atom";
  const Address address(s, s.operands[has_result]);
  const size_t to = has_result ? s.operands[0].registers[0] : DISCARDED, from = s.operands.back().registers[0];
  const size_t size = Integer(s.words.back()).bits / 8;
  return [=, combine = combination(s)](Register* registers, Lanes active) {
    for_each_lane(active, [&](unsigned lane) {
      char* place = address.reach(registers, lane, size, false);
      const u64 old = read_bytes(place, size), combined = combine(old, registers[from].lane[lane]);
      memcpy(place, &combined, size);
      registers[to].lane[lane] = old;
    });
  };
}

// A prefetch cannot fault on a GPU, but one that leaves its array is a mistake all the same.
Action prefetch(const Statement& s) {
  return [address = Address(s, s.operands[0])](Register* registers, Lanes active) {
    for_each_lane(active, [&](unsigned lane) { address.reach(registers, lane, 1, false); });
  };
}

Action shuffle(const Statement& s) {
  const std::string mode = s.words[2];
  const std::vector<size_t> to = s.operands[0].registers;
  const size_t from = s.operands[1].registers[0], step = s.operands[2].registers[0], clamp = s.operands[3].registers[0];
  const bool up = mode == "up", down = mode == "down", butterfly = mode == "bfly";
  return [=](Register* registers, Lanes) {
    if (u32(registers[clamp].lane[0]) != (up ? 0 : 31))
      throw Fault{LAUNCH_FAILED, "only whole-warp shuffles are simulated"};
    const Register values = registers[from];
    for (unsigned lane = 0; lane < WARP; lane++) {
      const unsigned by = registers[step].lane[lane] % WARP, source = up          ? lane - by
                                                                      : down      ? lane + by
                                                                      : butterfly ? lane ^ by
                                                                                  : by;
      registers[to[0]].lane[lane] = values.lane[source < WARP ? source : lane];
      if (to.size() > 1) registers[to[1]].lane[lane] = source < WARP;
    }
  };
}

// `vote` and `redux`: every lane gets the same result.
Action reduction(const Statement& s) {
  const bool vote = s.words[0] == "vote";
  if (vote && !has(s, "any") && !has(s, "all")) unknown();
  const std::function<u64(u64, u64)> either = std::bit_or<u64>(), both = std::bit_and<u64>();
  const size_t to = s.operands[0].registers[0], from = s.operands[1].registers[0];
  return [=, combine = !vote           ? combination(s)
                       : has(s, "any") ? either
                                       : both](Register* registers, Lanes) {
    u64 result = registers[from].lane[0];
    for (unsigned lane = 1; lane < WARP; lane++) result = combine(result, registers[from].lane[lane]);
    std::ranges::fill(registers[to].lane, result);
  };
}

// Of the collectives, only this orders a warp's accesses to shared memory.
void warp_barrier(Register*, Lanes) { running.warp_epoch++; }

Action collective(const Statement& s) {
  const size_t members = s.operands.back().registers[0];
  const Action action = s.words[0] == "bar" ? warp_barrier : s.words[0] == "shfl" ? shuffle(s) : reduction(s);
  return [=](Register* registers, Lanes active) {
    if (u32(registers[members].lane[0]) != ALL_LANES)
      throw Fault{LAUNCH_FAILED, "only whole-warp collectives are simulated"};
    action(registers, active);
  };
}

}  // namespace

Action action_of(const Statement& s) {
  const std::string &op = s.words[0], &type = s.words.back();
  if (op == "ld" || op == "st") return load_or_store(s);
  if (op == "atom" || op == "red") return atomic(s);
  if (op == "prefetch") return prefetch(s);
  if (op == "membar" || op == "fence") return [](Register*, Lanes) {};
  if (op == "shfl" || op == "vote" || op == "redux" || (op == "bar" && has(s, "warp"))) return collective(s);
  if (op == "mov" || (op == "cvta" && has(s, "global"))) return move(s);
  if (op == "selp") return lanewise<3>(s, [](u64 a, u64 b, u64 first) { return first & 1 ? a : b; });
  if (op == "setp") return comparison(s);
  if (op == "cvt") return conversion(s);
  if (type == "f32") return float_arithmetic<float>(s);
  if (type == "f64") return float_arithmetic<double>(s);
  if (type[0] == 'f' || type.starts_with("bf")) unknown();
  return integer_arithmetic(s);
}

}  // namespace standin

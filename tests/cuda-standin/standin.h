// A test-only libcuda.so that runs the PTX of the image it is given, on the CPU. It never ships.
//
//   driver.cpp         the driver API: contexts, lazy streams, events, pools, graphs and launches
//   memory.cpp         allocations, and a check of every load and store that a kernel makes
//   image.cpp          the PTX text in a fatbin
//   parser.cpp         PTX text to a kernel's list of instructions
//   instructions.cpp   what each instruction does
//   scheduler.cpp      blocks and warps: branches, barriers and collectives
//
// It proves nothing about speed, the machine code made from the PTX, or races between blocks.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace standin {

// The values of CUresult that are used.
enum Result {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  INVALID_PTX = 218,
  UNSUPPORTED_PTX_VERSION = 222,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700,
  MISALIGNED_ADDRESS = 716,
  LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801,
  STREAM_CAPTURE_UNSUPPORTED = 900,
};

// Thrown by queued work that goes wrong, and by the parser.
struct Fault {
  Result code;
  std::string what;
};

// Settings and counters, which a test reaches by name through `standin_variable`.
struct Variables {
  uint64_t gpus = 1;
  uint64_t has_pools = 1;
  uint64_t pool_reserved = 0;
  uint64_t pool_growths = 0;  // times that a pool had to ask the system for memory
  uint64_t instructions = 0;  // that warps have run
  uint64_t longest_warp = 0;  // the most that one warp has run in one launch
};
extern Variables variables;

constexpr unsigned WARP = 32;
// A bit for each thread of a warp.
using Lanes = uint32_t;
constexpr Lanes ALL_LANES = ~0u;

// One register of a whole warp. Constants and special registers are kept in such registers too.
struct Register {
  uint64_t lane[WARP];
};
enum SpecialRegister { THREAD, LANE, BLOCK, BLOCK_THREADS, GRID_BLOCKS, PLANTED_BUG, DISCARDED, SPECIAL_REGISTERS };

// `%r1` or a constant is one register. `{%r1, %r2}` and `%r1|%p1` are several. `[%rd1+8]` has an offset.
struct Operand {
  std::vector<size_t> registers;
  int64_t offset = 0;
};

struct Statement {
  std::vector<std::string> words;  // `ld.global.u32` is three
  std::vector<Operand> operands;
};

using Action = std::function<void(Register* registers, Lanes active)>;

struct Instruction {
  enum Flow { NEXT, BRANCH, EXIT, BARRIER, COLLECTIVE } flow = NEXT;
  Action action;
  int guard = -1;  // the register of `@%p1`
  bool guard_negated = false;
  size_t target = 0;
  std::string text;
};

struct Kernel {
  std::string name;
  unsigned max_threads = 0;
  size_t argument_bytes = 0;
  std::vector<size_t> shared_variables;  // their sizes
  std::vector<uint64_t> initial;         // each register's first value
  std::vector<Instruction> code;
  std::vector<std::vector<Register>> warps;  // kept between launches
};

// image.cpp
std::string ptx_of(const char* fatbin);

// parser.cpp
Kernel parse_kernel(std::string_view ptx, const std::string& name);

// instructions.cpp
Action action_of(const Statement& statement);

// scheduler.cpp
void run_grid(Kernel& kernel, unsigned blocks, unsigned threads, const std::string& arguments);

// What is running. Two accesses with no barrier of the block between them have the same epoch.
// Those of one warp with no barrier of that warp between them also have the same `warp_epoch`.
struct Running {
  const std::string* arguments;
  unsigned first_thread, lane;
  uint64_t epoch, warp_epoch, blocks_first_epoch;
};
extern Running running;

// memory.cpp
enum class Space { DEVICE, PINNED };
// 0 if there is no room.
uint64_t allocate(Space space, size_t bytes);
// The size that it had, or 0 if there is no such allocation.
size_t release(Space space, uint64_t address);
// Stream-ordered memory has its address before its turn comes, and may not be used until then.
void set_usable(uint64_t address, bool usable);
// Makes an allocation as good as new: its bytes count as never written.
void forget_contents(uint64_t address);
bool is_pinned(const void* address, size_t bytes);
// Each checks one access, and gives the bytes.
char* device_bytes(uint64_t address, size_t bytes, bool write);
char* shared_bytes(uint64_t address, size_t bytes, bool write);
// Shared variables lie far apart, so that an overrun of one meets no other.
constexpr uint64_t shared_address(size_t variable) { return (variable + 1) << 20; }
void lay_out_shared(const std::vector<size_t>& sizes);

}  // namespace standin

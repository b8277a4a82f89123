// Allocations, and the checks on a kernel's loads and stores.
#include <cstring>
#include <map>

#include <sys/mman.h>

#include "standin.h"

namespace standin {
namespace {

constexpr size_t CAPACITY = 40ull << 30;
// Larger allocations stay untouched, so that a test can use a few pages of a huge one.
constexpr size_t POISONED_BYTES = 64 << 20;

// The bytes are followed by a flag for each, set once it is written. So an overrun meets no other allocation.
struct Allocation {
  size_t size;
  bool usable = true;
};
std::map<uint64_t, Allocation> allocations[2];
size_t allocated;

const Allocation* holder(Space space, uint64_t address, size_t bytes) {
  const auto after = allocations[int(space)].upper_bound(address);
  if (after == allocations[int(space)].begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(after);
  return address - start < allocation.size && bytes <= allocation.size - (address - start) ? &allocation : nullptr;
}

struct Access {
  unsigned thread = 0;
  uint64_t epoch = 0, warp_epoch = 0;

  bool is_of_another_warp(Access other) const { return epoch == other.epoch && thread / WARP != other.thread / WARP; }
  bool is_beside(Access other) const { return epoch == other.epoch && warp_epoch == other.warp_epoch; }
  bool races(Access other) const { return is_of_another_warp(other) || (is_beside(other) && thread != other.thread); }
};

struct SharedByte {
  Access write, read;
  // Of the reads before the last one: whether one was by another warp, or by another lane of the same warp.
  bool several_warps_read = false, several_lanes_read = false;

  void note(Access access, bool writes) {
    if (access.races(write)) throw Fault{LAUNCH_FAILED, "a race with a write to shared memory"};
    const bool other_warps_read = access.is_of_another_warp(read) || (access.epoch == read.epoch && several_warps_read);
    const bool other_lanes_read = access.is_beside(read) && (access.thread != read.thread || several_lanes_read);
    if (writes) {
      if (other_warps_read || other_lanes_read) throw Fault{LAUNCH_FAILED, "a race with a read of shared memory"};
      write = access;
    } else {
      if (write.epoch < running.blocks_first_epoch) throw Fault{LAUNCH_FAILED, "read of uninitialised shared memory"};
      read = access;
      several_warps_read = other_warps_read, several_lanes_read = other_lanes_read;
    }
  }
};

struct SharedVariable {
  std::vector<char> bytes;
  std::vector<SharedByte> history;
};
std::vector<SharedVariable> shared;

Fault out_of_bounds(size_t bytes, bool write, const char* memory) {
  const std::string access = write ? "write" : "read";
  return {ILLEGAL_ADDRESS, "out-of-bounds " + access + " of " + std::to_string(bytes) + " bytes of " + memory};
}

}  // namespace

uint64_t allocate(Space space, size_t bytes) {
  if (bytes > CAPACITY - allocated) return 0;
  void* memory = mmap(nullptr, 2 * bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return 0;
  if (bytes <= POISONED_BYTES) memset(memory, 0xff, bytes);
  allocated += bytes;
  allocations[int(space)][uint64_t(memory)] = {bytes};
  return uint64_t(memory);
}

size_t release(Space space, uint64_t address) {
  const auto allocation = allocations[int(space)].extract(address);
  if (!allocation) return 0;
  const size_t size = allocation.mapped().size;
  allocated -= size;
  munmap(reinterpret_cast<void*>(address), 2 * size);
  return size;
}

void set_usable(uint64_t address, bool usable) { allocations[int(Space::DEVICE)].at(address).usable = usable; }

void forget_contents(uint64_t address) {
  const size_t size = allocations[int(Space::DEVICE)].at(address).size;
  memset(reinterpret_cast<char*>(address + size), 0, size);
}

bool is_pinned(const void* address, size_t bytes) { return holder(Space::PINNED, uint64_t(address), bytes); }

char* device_bytes(uint64_t address, size_t bytes, bool write) {
  const Allocation* allocation = holder(Space::DEVICE, address, bytes);
  if (!allocation) throw out_of_bounds(bytes, write, "device memory");
  if (!allocation->usable) throw Fault{ILLEGAL_ADDRESS, "use of memory before its stream has allocated it"};
  char* written = reinterpret_cast<char*>(address + allocation->size);
  if (write) {
    memset(written, 1, bytes);
  } else if (memchr(written, 0, bytes)) {
    throw Fault{LAUNCH_FAILED, "read of uninitialised device memory"};
  }
  return reinterpret_cast<char*>(address);
}

void lay_out_shared(const std::vector<size_t>& sizes) {
  shared.clear();
  for (const size_t size : sizes) shared.push_back({std::vector<char>(size), std::vector<SharedByte>(size)});
}

char* shared_bytes(uint64_t address, size_t bytes, bool write) {
  const size_t index = address / shared_address(0) - 1, offset = address % shared_address(0);
  if (index >= shared.size() || offset + bytes > shared[index].bytes.size())
    throw out_of_bounds(bytes, write, "shared memory");
  const Access access{running.first_thread + running.lane, running.epoch, running.warp_epoch};
  for (size_t byte = 0; byte < bytes; byte++) shared[index].history[offset + byte].note(access, write);
  return &shared[index].bytes[offset];
}

}  // namespace standin

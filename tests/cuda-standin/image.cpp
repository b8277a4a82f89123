// Finds the PTX in a fatbin. NVIDIA does not document the format: this is what the pinned nvcc writes.
#include "standin.h"

namespace standin {
namespace {

constexpr size_t FILE_HEADER_BYTES = 16;

struct Entry {
  enum Kind : uint16_t { PTX = 1, MACHINE_CODE = 2 } kind;
  uint16_t version;
  uint32_t header_bytes;
  uint64_t padded_bytes;
  uint32_t compressed_bytes;
};

// An LZ4 block: runs of literal bytes, each but the last followed by a copy of earlier output.
std::string decompress(const uint8_t* next, const uint8_t* end) {
  const auto length = [&](size_t count) {
    for (bool more = count == 15; more; more = *next++ == 255) count += *next;
    return count;
  };
  std::string text;
  while (true) {
    const uint8_t lengths = *next++;
    const size_t literals = length(lengths >> 4);
    text.append(reinterpret_cast<const char*>(next), literals);
    if ((next += literals) >= end) return text;
    const size_t distance = next[0] | next[1] << 8;
    next += 2;
    for (size_t left = length(lengths & 15) + 4; left > 0; left--) text += text[text.size() - distance];
  }
}

}  // namespace

std::string ptx_of(const char* fatbin) {
  const uint8_t* next = reinterpret_cast<const uint8_t*>(fatbin) + FILE_HEADER_BYTES;
  while (true) {
    const Entry& entry = *reinterpret_cast<const Entry*>(next);
    next += entry.header_bytes;
    if (entry.kind == Entry::PTX) return decompress(next, next + entry.compressed_bytes).c_str();
    next += entry.padded_bytes;
  }
}

}  // namespace standin

// Runs a grid. Each warp runs as far ahead as it legally can, and blocks run last to first, so that
// code which relies on any other order goes wrong.
#include <algorithm>
#include <bit>

#include "standin.h"

namespace standin {

Running running;

namespace {

// Lanes that are at the same instruction.
struct Path {
  size_t at = 0;
  Lanes lanes = 0;
};

struct Warp {
  const Kernel& kernel;
  Register* registers;
  unsigned first_thread;
  // The path that is furthest behind is last, and runs first. That is how lanes meet again after a branch.
  std::vector<Path> paths;
  Path at_collective, at_barrier;
  uint64_t instructions = 0;

  void resume(size_t at, Lanes lanes) {
    if (!lanes) return;
    const auto place = std::ranges::find_if(paths, [&](Path path) { return path.at <= at; });
    if (place != paths.end() && place->at == at) {
      place->lanes |= lanes;
    } else {
      paths.insert(place, {at, lanes});
    }
  }

  Fault never_reaches(Lanes lanes, size_t at, const std::string& what) const {
    running.lane = unsigned(std::countr_zero(lanes));
    return {LAUNCH_FAILED, "never reaches the " + what + " `" + kernel.code[at].text + "`"};
  }

  void wait_at(Path& waiting, Path arriving, const char* what) const {
    if (waiting.lanes && waiting.at != arriving.at) throw never_reaches(arriving.lanes, waiting.at, what);
    waiting = {arriving.at, waiting.lanes | arriving.lanes};
  }

  Lanes passing(const Instruction& instruction) const {
    if (instruction.guard < 0) return ALL_LANES;
    Lanes set = 0;
    for (unsigned lane = 0; lane < WARP; lane++) set |= Lanes(registers[instruction.guard].lane[lane] & 1) << lane;
    return instruction.guard_negated ? ~set : set;
  }

  // Runs a path until it branches, waits, ends or catches up with another.
  void run_path() {
    auto [at, lanes] = paths.back();
    paths.pop_back();
    for (const size_t next_path = paths.empty() ? SIZE_MAX : paths.back().at; at != next_path; at++) {
      const Instruction& instruction = kernel.code[at];
      const Lanes active = lanes & passing(instruction);
      instructions++;
      if (!active) continue;
      if (instruction.flow == Instruction::NEXT) {
        try {
          instruction.action(registers, active);
        } catch (const Fault& fault) {
          throw Fault{fault.code, fault.what + ", at `" + instruction.text + "`"};
        }
        continue;
      }
      if (instruction.flow == Instruction::BRANCH) resume(instruction.target, active);
      if (instruction.flow == Instruction::BARRIER) wait_at(at_barrier, {at, active}, "barrier");
      if (instruction.flow == Instruction::COLLECTIVE) wait_at(at_collective, {at, active}, "warp collective");
      return resume(at + 1, lanes & ~active);
    }
    resume(at, lanes);
  }

  // Until every lane has ended or is at a barrier.
  void run() {
    running.first_thread = first_thread;
    while (!paths.empty()) {
      run_path();
      if (!paths.empty() || !at_collective.lanes) continue;
      if (at_collective.lanes != ALL_LANES)
        throw never_reaches(~at_collective.lanes, at_collective.at, "warp collective");
      kernel.code[at_collective.at].action(registers, ALL_LANES);
      resume(at_collective.at + 1, ALL_LANES);
      at_collective = {};
    }
  }
};

// If any thread waits at a barrier, all must, at the same one. Then it releases them and returns true.
bool pass_barrier(std::vector<Warp>& warps) {
  const auto waiting = std::ranges::find_if(warps, [](const Warp& warp) { return warp.at_barrier.lanes != 0; });
  if (waiting == warps.end()) return false;
  const size_t at = waiting->at_barrier.at;
  for (Warp& warp : warps) {
    const Lanes arrived = warp.at_barrier.at == at ? warp.at_barrier.lanes : 0;
    running.first_thread = warp.first_thread;
    if (arrived != ALL_LANES) throw warp.never_reaches(~arrived, at, "barrier");
    warp.at_barrier = {};
    warp.resume(at + 1, ALL_LANES);
  }
  return true;
}

void run_block(std::vector<Warp>& warps, unsigned block) {
  for (Warp& warp : warps) {
    std::ranges::fill(warp.registers[BLOCK].lane, block);
    warp.instructions = 0;
    warp.resume(0, ALL_LANES);
  }
  running.blocks_first_epoch = running.epoch + 1;
  do {
    running.epoch++;
    for (Warp& warp : warps) warp.run();
  } while (pass_barrier(warps));
  for (const Warp& warp : warps) {
    variables.instructions += warp.instructions;
    variables.longest_warp = std::max(variables.longest_warp, warp.instructions);
  }
}

}  // namespace

void run_grid(Kernel& kernel, unsigned blocks, unsigned threads, const std::string& arguments) {
  while (kernel.warps.size() < threads / WARP) {
    std::vector<Register>& registers = kernel.warps.emplace_back();
    for (const uint64_t value : kernel.initial) std::ranges::fill(registers.emplace_back().lane, value);
  }
  static const int planted_bug = getenv("STANDIN_BUG") ? atoi(getenv("STANDIN_BUG")) : 0;
  std::vector<Warp> warps;
  for (unsigned first = 0; first < threads; first += WARP) {
    Register* registers = kernel.warps[first / WARP].data();
    for (unsigned lane = 0; lane < WARP; lane++)
      registers[LANE].lane[lane] = lane, registers[THREAD].lane[lane] = first + lane;
    std::ranges::fill(registers[BLOCK_THREADS].lane, threads);
    std::ranges::fill(registers[GRID_BLOCKS].lane, blocks);
    std::ranges::fill(registers[PLANTED_BUG].lane, planted_bug);
    warps.push_back({kernel, registers, first});
  }
  running.arguments = &arguments;
  lay_out_shared(kernel.shared_variables);
  for (unsigned block = blocks; block-- > 0;) {
    try {
      run_block(warps, block);
    } catch (const Fault& fault) {
      const std::string thread = std::to_string(running.first_thread + running.lane);
      throw Fault{fault.code,
                  kernel.name + ", block " + std::to_string(block) + ", thread " + thread + ": " + fault.what};
    }
  }
}

}  // namespace standin

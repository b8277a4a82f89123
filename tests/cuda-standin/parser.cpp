// Reads one kernel of the PTX that nvcc writes. Functions must be inlined, and nothing may use local memory.
#include <algorithm>
#include <map>

#include "standin.h"

namespace standin {
namespace {

using Text = std::string_view;
constexpr size_t NOWHERE = Text::npos;

// The pieces of `text` between any of the `separators`. None is empty.
std::vector<std::string> split(Text text, Text separators) {
  std::vector<std::string> pieces;
  for (size_t start = text.find_first_not_of(separators); start != NOWHERE;) {
    const size_t end = text.find_first_of(separators, start);
    pieces.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return pieces;
}

uint64_t number_after(Text text, const std::string& label) {
  const size_t at = text.find(label);
  if (at == NOWHERE) throw Fault{INVALID_PTX, "the PTX has no " + label};
  return strtoull(text.data() + at + label.size(), nullptr, 10);
}

std::string as_run(const std::string& opcode) {
  static const std::vector<std::string> misread =
      split(getenv("STANDIN_MISREADS") ? getenv("STANDIN_MISREADS") : "", " ");
  return misread.size() == 2 && opcode == misread[0] ? misread[1] : opcode;
}

struct Parser {
  Text ptx;
  Kernel kernel;
  std::map<std::string, size_t> registers{
      {"%tid.x", THREAD},         {"%laneid", LANE},         {"%ctaid.x", BLOCK}, {"%ntid.x", BLOCK_THREADS},
      {"%nctaid.x", GRID_BLOCKS}, {"%envreg0", PLANTED_BUG}, {"_", DISCARDED},
  };
  std::map<std::string, size_t> labels;
  std::vector<std::pair<size_t, std::string>> branches;

  uint64_t initial_value(const std::string& name) {
    if (name.starts_with("0f") || name.starts_with("0d")) return strtoull(name.c_str() + 2, nullptr, 16);
    if (isdigit(name[0]) || name[0] == '-') return strtoull(name.c_str(), nullptr, 0);
    if (name == "WARP_SZ") return WARP;
    if (name == kernel.name + "_param_0") return 0;
    if (name[0] == '%' && name.find('.') != NOWHERE)
      throw Fault{INVALID_PTX, "grids and blocks have only one dimension"};
    if (name[0] != '_') return 0xbad0bad0bad0bad0;
    // What is left is a mangled name, which only a shared variable may have.
    for (size_t at = ptx.find(".shared .align"); at != NOWHERE; at = ptx.find(".shared .align", at + 1)) {
      // Such as `.shared .align 8 .b8 NAME[256];`, or the same with no count.
      const std::vector<std::string> words = split(ptx.substr(at, ptx.find(';', at) - at), " \t[]");
      if (words[4] != name) continue;
      const size_t count = words.size() > 5 ? std::stoul(words[5]) : 1;
      kernel.shared_variables.push_back(count * std::stoul(words[3].substr(2)) / 8);
      return shared_address(kernel.shared_variables.size() - 1);
    }
    throw Fault{INVALID_PTX, "only shared variables are simulated"};
  }

  size_t register_of(const std::string& name) {
    const auto [entry, is_new] = registers.emplace(name, kernel.initial.size());
    if (is_new) kernel.initial.push_back(initial_value(name));
    return entry->second;
  }

  Operand operand(Text text) {
    const std::vector<std::string> names = split(text, " \t{},|[]+");
    if (text.find('[') != NOWHERE) return {{register_of(names[0])}, names.size() > 1 ? std::stoll(names[1]) : 0};
    Operand parsed;
    for (const std::string& name : names) parsed.registers.push_back(register_of(name));
    return parsed;
  }

  std::vector<Operand> operands(Text text) {
    std::vector<Operand> parsed;
    for (size_t start = text.find_first_not_of(" \t"); start != NOWHERE;) {
      const size_t end = text.find(',', text[start] == '{' ? text.find('}', start) : start);
      parsed.push_back(operand(text.substr(start, end - start)));
      start = text.find_first_not_of(", \t", end);
    }
    return parsed;
  }

  void add_instruction(Text text) {
    Instruction instruction{.text = std::string(text)};
    const std::vector<std::string> pieces = split(text, " \t");
    const bool guarded = text[0] == '@';
    if (guarded) {
      instruction.guard_negated = text[1] == '!';
      instruction.guard = int(register_of(pieces[0].substr(1 + instruction.guard_negated)));
    }
    const std::string& opcode = pieces[guarded];
    const std::vector<std::string> words = split(as_run(opcode), ".");
    if (words[0] == "bra") {
      instruction.flow = Instruction::BRANCH;
      branches.emplace_back(kernel.code.size(), pieces.back());
    } else if (words[0] == "ret" || words[0] == "exit") {
      instruction.flow = Instruction::EXIT;
    } else if (opcode == "bar.sync") {
      instruction.flow = Instruction::BARRIER;
    } else {
      if (std::ranges::count(words, "sync") > 0) instruction.flow = Instruction::COLLECTIVE;
      instruction.action = action_of({words, operands(text.substr(text.find(opcode) + opcode.size()))});
    }
    kernel.code.push_back(std::move(instruction));
  }

  void add_line(Text line) {
    for (const std::string& piece : split(line.substr(0, line.find("//")), ";")) {
      const size_t start = piece.find_first_not_of(" \t{}");
      if (start == NOWHERE || piece[start] == '.') continue;
      const Text text = Text(piece).substr(start);
      if (text.ends_with(':')) {
        labels.emplace(text.substr(0, text.size() - 1), kernel.code.size());
        continue;
      }
      try {
        add_instruction(text);
      } catch (const Fault& fault) {
        throw Fault{fault.code, kernel.name + ", at `" + std::string(text) + "`: " + fault.what};
      }
    }
  }
};

}  // namespace

Kernel parse_kernel(std::string_view ptx, const std::string& name) {
  const size_t start = ptx.find(".entry " + name + "(");
  if (start == NOWHERE) throw Fault{NOT_FOUND, "the image has no kernel " + name};
  const Text entry = ptx.substr(start, ptx.find(".visible", start) - start);
  Parser parser{ptx, {.name = name, .initial = std::vector<uint64_t>(SPECIAL_REGISTERS)}};
  parser.kernel.max_threads = unsigned(number_after(entry, ".maxntid "));
  parser.kernel.argument_bytes = number_after(entry, "_param_0[");
  for (const std::string& line : split(entry.substr(entry.find('{')), "\n")) parser.add_line(line);
  for (const auto& [index, label] : parser.branches) parser.kernel.code[index].target = parser.labels.at(label);
  return std::move(parser.kernel);
}

}  // namespace standin

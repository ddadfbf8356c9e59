// Runs the PTX instructions that kernels have inline, by the manual's description of each.
// Which lane holds which element is from its section "Warp Level Matrix Multiply-Accumulate".
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "device.h"

namespace simulator {
namespace {
constexpr int ILLEGAL_INSTRUCTION = 715;

// Each operand is a list of `%n` by their numbers, or holds one plain number as its negative less 1.
struct Instruction {
  std::string name;
  std::vector<std::string> words;
  std::vector<std::vector<int>> operands;
  explicit Instruction(const std::string& text) : name(text.substr(0, text.find_first_of(" ;"))) {
    for (size_t start = 0, end = 0; end != name.npos; start = end + 1)
      words.push_back(name.substr(start, (end = name.find('.', start)) - start));
    bool is_in_list = false;
    for (char* at = (char*)&text[name.size()]; *at; ++at) {
      if (*at == '{') operands.emplace_back();
      if (*at == '{' || *at == '}') is_in_list = *at == '{';
      if (!isdigit(*at)) continue;
      if (!is_in_list) operands.emplace_back();
      bool is_register = at[-1] == '%';
      int number = strtol(at, &at, 10);
      operands.back().push_back(is_register ? number : -1 - number), --at;
    }
  }
};

template <class To, class From> To bits(From value) {
  To result{};
  memcpy(&result, &value, std::min(sizeof(To), sizeof(From)));
  return result;
}

struct Cell { int row, column; };
struct Fragments {
  const char *shape, *types;
  int a_count, b_count, c_count;  // elements in each lane
  Cell (*a)(int group, int member, int i);
  Cell (*b)(int group, int member, int i);
};
// A lane is `member` 0 to 3 of `group` 0 to 7. For B, the row is the step of the sum.
const Fragments FRAGMENTS[] = {
    {"m16n8k16", "f16 bf16", 8, 4, 4,
     [](int g, int t, int i) { return Cell{i < 2 || (i >= 4 && i < 6) ? g : g + 8, t * 2 + (i & 1) + (i >= 4 ? 8 : 0)}; },
     [](int g, int t, int i) { return Cell{t * 2 + (i & 1) + (i >= 2 ? 8 : 0), g}; }},
    {"m16n8k8", "f16 bf16", 4, 2, 4,
     [](int g, int t, int i) { return Cell{i < 2 ? g : g + 8, t * 2 + (i & 1)}; },
     [](int g, int t, int i) { return Cell{t * 2 + i, g}; }},
    {"m16n8k8", "tf32", 4, 2, 4,
     [](int g, int t, int i) { return Cell{i == 0 || i == 2 ? g : g + 8, i < 2 ? t : t + 4}; },
     [](int g, int t, int i) { return Cell{i == 0 ? t : t + 4, g}; }},
    {"m16n8k32", "s8 u8", 16, 8, 4,
     [](int g, int t, int i) { return Cell{i < 4 || (i >= 8 && i < 12) ? g : g + 8, t * 4 + (i & 3) + (i >= 8 ? 16 : 0)}; },
     [](int g, int t, int i) { return Cell{t * 4 + (i & 3) + (i >= 4 ? 16 : 0), g}; }},
    {"m8n8k16", "s8 u8", 4, 4, 2,
     [](int g, int t, int i) { return Cell{g, t * 4 + i}; },
     [](int g, int t, int i) { return Cell{t * 4 + i, g}; }},
};

double element(const uint32_t* words, int i, const std::string& type) {
  if (type[0] == 'f') return bits<_Float16>(((const uint16_t*)words)[i]);
  if (type[0] == 'b') return bits<float>(uint32_t(((const uint16_t*)words)[i]) << 16);
  if (type[0] == 't') return bits<float>(words[i] & 0xffffe000);  // the rest is ignored
  return type[0] == 's' ? ((const int8_t*)words)[i] : ((const uint8_t*)words)[i];
}

// mma.sync.aligned.SHAPE.row.col.D.A.B.C d, a, b, c
void multiply(int site, const Instruction& x, uint32_t** registers) {
  const Fragments* form = nullptr;
  for (auto& each : FRAGMENTS)
    if (x.words[3] == each.shape && strstr(each.types, x.words[7].c_str())) form = &each;
  bool is_integer = x.words[6] == "s32";
  auto &d = x.operands[0], &a = x.operands[1], &b = x.operands[2], &c = x.operands[3];
  size_t each = is_integer ? 4 : x.words[7] == "tf32" ? 1 : 2;
  if (!form || x.words[4] + x.words[5] != "rowcol" || a.size() * each != size_t(form->a_count) ||
      b.size() * each != size_t(form->b_count) || c.size() != size_t(form->c_count) || d.size() != c.size())
    fault(ILLEGAL_INSTRUCTION, "illegal instruction: %s", x.name.c_str());
  uint32_t own[WORDS] = {};
  for (size_t i = 0; i < a.size(); ++i) own[i] = *registers[a[i]];
  for (size_t i = 0; i < b.size(); ++i) own[4 + i] = *registers[b[i]];
  const Lanes& lanes = gather(site, own, 6);
  static double left[16][32], right[32][8];
  for (int from = 0; from < 32 && lane() == 0; ++from) {  // the lanes go on in order
    for (int i = 0; i < form->a_count; ++i) {
      Cell at = form->a(from >> 2, from % 4, i);
      left[at.row][at.column] = element(lanes[from], i, x.words[7]);
    }
    for (int i = 0; i < form->b_count; ++i) {
      Cell at = form->b(from >> 2, from % 4, i);
      right[at.row][at.column] = element(lanes[from] + 4, i, x.words[8]);
    }
  }
  for (int i = 0; i < form->c_count; ++i) {
    int row = (lane() >> 2) + (i >= 2 ? 8 : 0), column = lane() % 4 * 2 + (i & 1);
    double sum = 0;
    for (int k = 0; k < form->b_count * 4; ++k) sum += left[row][k] * right[k][column];
    uint32_t before = *registers[c[i]];
    *registers[d[i]] = is_integer ? before + int(sum) : bits<uint32_t>(float(bits<float>(before) + sum));
  }
}

// ldmatrix.sync.aligned.m8n8.xN{.trans}.shared.b16 r, [p]. Lanes 8i to 8i+7 give matrix i's rows.
void load_matrices(int site, const Instruction& x, uint32_t** registers, void* caller) {
  size_t count = x.operands[0].size();
  if (x.words[4] != "x" + std::to_string(count)) fault(ILLEGAL_INSTRUCTION, "illegal instruction: %s", x.name.c_str());
  uint32_t row[4] = {};
  if (lane() < 8 * count) {
    const char* source = at_shared(*registers[x.operands[1][0]]);
    access(source, 16, 16, false, caller);
    memcpy(row, source, 16);
  }
  const Lanes& lanes = gather(site, row, 4);
  for (size_t matrix = 0; matrix < count; ++matrix) {
    uint16_t pair[2];
    for (unsigned i = 0; i < 2; ++i) {
      unsigned r = lane() / 4, c = lane() % 4 * 2 + i;
      if (x.words[5] == "trans") std::swap(r, c);
      pair[i] = ((const uint16_t*)lanes[8 * matrix + r])[c];
    }
    memcpy(registers[x.operands[0][matrix]], pair, 4);
  }
}
}  // namespace

uint64_t shuffle(int site, unsigned members, uint64_t value, unsigned mask) {
  if (~members || mask > 31) fault(ILLEGAL_INSTRUCTION, "a shuffle is simulated only for a whole warp");
  uint32_t own[2] = {uint32_t(value), uint32_t(value >> 32)};
  const uint32_t* other = gather(site, own, 2)[lane() ^ mask];
  return other[0] | uint64_t(other[1]) << 32;
}

void execute(int site, const char* text, void* const* operands, const size_t* sizes) {
  // A library's text is known by its address only for as long as the library is loaded.
  static std::map<std::string, Instruction, std::less<>> parsed;
  auto found = parsed.find(text);
  const Instruction& x = (found != parsed.end() ? found : parsed.emplace(text, text).first)->second;
  auto registers = (uint32_t**)operands;
  auto value = [&](int i) -> uint64_t {
    int n = x.operands[i][0];
    return n < 0 ? -1 - n : sizes[n] == 8 ? *(uint64_t*)operands[n] : *registers[n];
  };
  void* caller = __builtin_return_address(0);
  if (x.words[0] == "mma") {
    multiply(site, x, registers);
  } else if (x.words[0] == "ldmatrix") {
    load_matrices(site, x, registers, caller);
  } else if (x.name == "cp.async.commit_group") {
    commit_copies();
  } else if (x.name == "cp.async.wait_group") {
    wait_for_copies(value(0));
  } else if (x.name == "cp.async.ca.shared.global" || (x.name == "cp.async.cg.shared.global" && value(2) == 16)) {
    start_copy(at_shared(value(0)), (const char*)value(1), value(2), value(x.operands.size() - 1), caller);
  } else if (x.name == "cvt.rna.tf32.f32") {  // to the nearest, with ties away from zero
    bool is_finite = std::isfinite(bits<float>(uint32_t(value(1))));
    *registers[x.operands[0][0]] = is_finite ? (value(1) + 0x1000) & 0xffffe000 : value(1);
  } else if (x.name == "cvt.rn.bf16.f32") {  // to the nearest, with ties to even
    uint32_t given = value(1), high = given >> 16, rest = given & 0xffff;
    high += rest > 0x8000 || (rest == 0x8000 && high % 2);
    *(uint16_t*)operands[x.operands[0][0]] = std::isnan(bits<float>(given)) ? 0x7fff : high;
  } else {
    fault(ILLEGAL_INSTRUCTION, "illegal instruction: %s", x.name.c_str());
  }
}
}  // namespace simulator

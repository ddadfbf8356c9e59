// Runs a block's threads as coroutines, and faults where a GPU would or might. That is on an access
// that is misaligned or out of bounds, on a barrier or a warp's instruction that some threads miss,
// and on a race in shared memory. If SIMULATED_COUNTS names a file, only a launch's first block runs,
// and the file gets a line: the kernel, shared memory's cycles and global memory's sectors, each
// beside the least that those accesses could take.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <vector>

#include "device.h"

namespace simulator {
char last_fault[256];

namespace {
constexpr int ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED = 716;
constexpr size_t STACK = 1 << 16, SHARED = 1 << 19, GAP = 1 << 10;
constexpr short NOBODY = -1, SEVERAL = -2;
enum State { READY, AT_WARP, AT_BARRIER, ENDED };

struct Copy { char* target; const char* source; size_t bytes, real; };
struct Thread {
  jmp_buf context;
  bool exists;
  State state;
  int site;
  unsigned gathers;
  std::deque<std::vector<Copy>> copies;  // the last group is still open
  std::map<void*, size_t> visits;
};
struct Use { unsigned epoch; short writer, reader; };
struct Touch { unsigned lane; uintptr_t address; size_t bytes; bool is_shared; };

alignas(1024) char stacks[1024][STACK], memory[SHARED];
Thread threads[1024];
Lanes gathered[32][2];
Use uses[SHARED];
std::map<int, std::pair<size_t, size_t>> arrays;  // by site, their start and their length
std::map<std::tuple<unsigned, void*, size_t>, std::vector<Touch>> touches;
jmp_buf scheduler;
const Function* function;
const unsigned long long* arguments;
const unsigned* extents;
Index block;
unsigned running, epoch;
size_t shared_end, dynamic_bytes;
int status;
const char* counts_file;
size_t cycles, least_cycles, sectors_moved, least_sectors;

Index unravel(unsigned long long i, const unsigned* n) {
  return {unsigned(i % n[0]), unsigned(i / n[0] % n[1]), unsigned(i / n[0] / n[1])};
}

// Unlike swapcontext, these make no system call.
void pause(State state, int site) {
  threads[running].state = state, threads[running].site = site;
  if (!_setjmp(threads[running].context)) _longjmp(scheduler, 1);
}

void work() {
  for (;;) function->call(arguments), pause(ENDED, 0);
}

void resume(unsigned i) {
  if (_setjmp(scheduler)) return;
  if (threads[running = i].exists) _longjmp(threads[i].context, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[i], 0, STACK}, threads[i].exists = true;
  makecontext(&start, work, 0);
  setcontext(&start);
}

bool all_at(unsigned first, unsigned end, State state) {
  return std::all_of(threads + first, threads + end, [&](Thread& each) {
    return each.state == state && each.site == threads[first].site;
  });
}

int refuse(const char* why) {
  snprintf(last_fault, sizeof last_fault, "%s", why);
  return ILLEGAL_INSTRUCTION;
}

// One warp runs as far as it can before the next starts, which shows a missing barrier soonest.
int run_block(unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    threads[i].gathers = 0, threads[i].visits.clear();
    if (threads[i].copies.size() != 1 || !threads[i].copies[0].empty()) threads[i].copies.assign(1, {});
  }
  do {
    ++epoch;
    for (unsigned first = 0; first < count; first += 32) {
      unsigned end = std::min(first + 32, count);
      do {
        for (unsigned i = first; i < end && !status; ++i) resume(i);
      } while (!status && end == first + 32 && all_at(first, end, AT_WARP));
      if (status) return status;
      if (std::any_of(threads + first, threads + end, [](Thread& x) { return x.state == AT_WARP; }))
        return refuse("not all 32 lanes reach a warp's instruction");
    }
  } while (all_at(0, count, AT_BARRIER));
  return all_at(0, count, ENDED) ? 0 : refuse("not all threads reach a barrier");
}

// Shared memory serves 128 bytes in a cycle, and one word from each of its 32 banks.
void count(const std::vector<Touch>& warp) {
  std::map<unsigned, std::map<unsigned, std::set<uintptr_t>>> phases;
  std::set<uintptr_t> sectors, bytes;
  for (const Touch& x : warp) {
    for (uintptr_t at = x.address; at < x.address + x.bytes; ++at) {
      if (x.is_shared) phases[x.lane * std::max<size_t>(x.bytes, 4) / 128][at / 4 % 32].insert(at / 4);
      else sectors.insert(at / 32), bytes.insert(at);
    }
  }
  for (auto& [_, banks] : phases) {
    size_t most = 0;
    for (auto& [_, words] : banks) most = std::max(most, words.size());
    cycles += most, ++least_cycles;
  }
  sectors_moved += sectors.size(), least_sectors += (bytes.size() + 31) / 32;
}

void write_counts() {
  cycles = least_cycles = sectors_moved = least_sectors = 0;
  for (auto& [_, warp] : touches) count(warp);
  touches.clear();
  Dl_info symbol;
  dladdr(function, &symbol);
  FILE* file = fopen(counts_file, "a");
  const char* name = symbol.dli_sname + strlen("simulated_");
  fprintf(file, "%s %zu %zu %zu %zu\n", name, cycles, least_cycles, sectors_moved, least_sectors);
  fclose(file);
}

void note_use(size_t start, size_t bytes, bool is_write) {
  for (Use* use = uses + start; use < uses + start + bytes; ++use) {
    if (use->epoch != epoch) *use = {epoch, NOBODY, NOBODY};
    short own = running;
    bool is_read = use->reader != NOBODY && use->reader != own;
    if ((use->writer != NOBODY && use->writer != own) || (is_write && is_read))
      fault(ILLEGAL_ADDRESS, "threads race on shared memory, with no barrier between them");
    if (is_write) use->writer = own;
    else use->reader = is_read ? SEVERAL : own;
  }
}
}  // namespace

Index thread_index() { return unravel(running, extents + 3); }
Index block_index() { return block; }
unsigned lane() { return running % 32; }

void fault(int why, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_fault, sizeof last_fault, format, values);
  status = why;
  _longjmp(scheduler, 1);
}

void* shared(int site, size_t bytes, size_t alignment) {
  if (!arrays.count(site)) {
    // It is aligned no better than it asked to be, and the gap catches what runs off its end.
    size_t start = (shared_end + GAP + 255) / 256 * 256 + alignment % 256;
    arrays[site] = {start, bytes}, shared_end = start + bytes;
    memset(memory + start, 0xff, bytes);
  }
  return memory + arrays[site].first;
}
void* dynamic_shared() { return shared(-1, dynamic_bytes, 16); }
unsigned shared_address(const void* pointer) { return (const char*)pointer - memory; }
char* at_shared(unsigned address) { return memory + address % SHARED; }

void access(const void* address, size_t bytes, size_t alignment, bool is_write, void* site) {
  uintptr_t at = uintptr_t(address), start = at - uintptr_t(memory);
  const char* what = is_write ? "store" : "load";
  if (at % alignment) fault(MISALIGNED, "misaligned address: a %s of %zu bytes", what, bytes);
  if (at - uintptr_t(stacks[running]) < STACK) return;
  auto holds = [&](auto& x) { return start >= x.second.first && start + bytes <= x.second.first + x.second.second; };
  if (start < SHARED ? std::none_of(arrays.begin(), arrays.end(), holds) : !is_allocated(at, bytes))
    fault(ILLEGAL_ADDRESS, "illegal address: a %s of %zu bytes is out of bounds", what, bytes);
  if (start < SHARED) note_use(start, bytes, is_write);
  if (counts_file && site)
    touches[{running / 32, site, threads[running].visits[site]++}].push_back({lane(), at, bytes, start < SHARED});
}

void barrier(int site) { pause(AT_BARRIER, site); }

const Lanes& gather(int site, const uint32_t* words, int count) {
  // A lane may give its next words before the others have read these, so there are two places.
  Lanes& lanes = gathered[running / 32][threads[running].gathers++ % 2];
  std::copy(words, words + count, lanes[lane()]);
  pause(AT_WARP, site);
  return lanes;
}

// Until it is waited for, a copy's target holds NaN.
void start_copy(char* target, const char* source, size_t bytes, size_t real, void* site) {
  access(target, bytes, bytes, true, site);
  if (real) access(source, real, bytes, false, (char*)site + 1);
  memset(target, 0xff, bytes);
  threads[running].copies.back().push_back({target, source, bytes, real});
}
void commit_copies() { threads[running].copies.emplace_back(); }
void wait_for_copies(size_t but) {
  for (auto& groups = threads[running].copies; groups.size() > but + 1; groups.pop_front()) {
    for (Copy& x : groups.front()) {
      access(x.target, x.bytes, 1, true, nullptr);
      memcpy(memset(x.target, 0, x.bytes), x.source, x.real);
    }
  }
}

int launch(const Function& given, const unsigned long long* values, const unsigned* sizes, size_t bytes) {
  function = &given, arguments = values, extents = sizes, dynamic_bytes = bytes, status = 0;
  counts_file = getenv("SIMULATED_COUNTS");
  unsigned long long blocks = counts_file ? 1 : 1ull * sizes[0] * sizes[1] * sizes[2];
  for (unsigned long long b = 0; b < blocks && !status; ++b) {
    block = unravel(b, sizes), shared_end = 0, arrays.clear();
    status = run_block(sizes[3] * sizes[4] * sizes[5]);
  }
  if (counts_file) write_counts();
  for (Thread& each : threads) each.exists &= !status;  // they were left in the middle of a kernel
  return status;
}
}  // namespace simulator

// A kernel is compiled with the sanitisers' calls, and these take the place of their libraries.
#define HOOKS(bytes) \
  void __tsan_read##bytes(void* at) { simulator::access(at, bytes, bytes, false, __builtin_return_address(0)); } \
  void __tsan_write##bytes(void* at) { simulator::access(at, bytes, bytes, true, __builtin_return_address(0)); }
extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { simulator::access(at, bytes, 1, false, nullptr); }
void __tsan_write_range(void* at, size_t bytes) { simulator::access(at, bytes, 1, true, nullptr); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds(void*, void*) {
  simulator::fault(simulator::ILLEGAL_ADDRESS, "illegal address: an index is past the end of a local array");
}
}

// What the simulated multiprocessor offers to a kernel's code, and to the driver.
#pragma once
#include <cstddef>
#include <cstdint>

namespace simulator {
struct Index { unsigned x, y, z; };
struct Function {
  size_t count;  // of the parameters
  void (*call)(const unsigned long long*);
  const size_t* sizes;
  unsigned most_threads;
  size_t static_bytes, most_dynamic_bytes;
};

// For kernels. A `site` tells one barrier or instruction in the source from the others.
Index thread_index() __attribute__((const));
Index block_index() __attribute__((const));
void* shared(int site, size_t bytes, size_t alignment);
void* dynamic_shared();
unsigned shared_address(const void* pointer);
void access(const void* address, size_t bytes, size_t alignment, bool is_write, void* site);
void barrier(int site);
uint64_t shuffle(int site, unsigned members, uint64_t value, unsigned mask);
void execute(int site, const char* instruction, void* const* operands, const size_t* sizes);
[[noreturn]] void fault(int status, const char* format, ...);

// For the driver. `extents` has the grid's three sizes and then the block's. It returns a CUresult.
int launch(const Function&, const unsigned long long* arguments, const unsigned* extents, size_t bytes);
bool is_allocated(uintptr_t start, size_t bytes);
extern char last_fault[];

// For the instructions. `gather` waits for the warp, and returns what each of its lanes gave.
constexpr int WORDS = 12;
using Lanes = uint32_t[32][WORDS];
const Lanes& gather(int site, const uint32_t* words, int count);
unsigned lane();
char* at_shared(unsigned address);
void start_copy(char* target, const char* source, size_t bytes, size_t real, void* site);
void commit_copies();
void wait_for_copies(size_t but);
}  // namespace simulator

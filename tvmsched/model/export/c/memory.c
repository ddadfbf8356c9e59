/* This file holds the constants, and allocates memory as runtime/host/memory.py does. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

enum { HUGE_PAGE = 2 << 20 };

/* x86-64 reaches only 2 GB from its code, so there the constants go in a section past the rest. */
#ifdef __x86_64__
#define SECTION ".lrodata"
#else
#define SECTION ".rodata"
#endif
__asm__(".pushsection " SECTION ", \"a\"\n"
        ".balign 4096\n"
        "constants_start: .incbin \"constants\"\n"
        ".popsection");
extern const char constants_start[] __attribute__((visibility("hidden")));
const char* const constants = constants_start;

bool reserve(Block* block, size_t size, size_t kept) {
  if (block->data && size <= block->size) return true;
  /* State grows at each step, so it gets room to double. */
  size = (kept ? 2 * size : size) + ALIGNMENT;
  if (!kept) release(block);
  void* data;
  if (posix_memalign(&data, size < HUGE_PAGE ? ALIGNMENT : HUGE_PAGE, size)) return false;
  if (size >= HUGE_PAGE) madvise(data, size - size % HUGE_PAGE, MADV_HUGEPAGE);
  if (kept) memcpy(data, block->data, kept);
  release(block);
  *block = (Block){data, size};
  return true;
}

void release(Block* block) {
  free(block->data);
  *block = (Block){0};
}

/* This kernel's arguments are a source, a target, and a word that has their size. */
int32_t copy_bytes(void* self, const Any* given, int32_t count, Any* result) {
  (void)self, (void)count, (void)result;
  const int64_t *bases = (int64_t*)given[0].value, *arguments = (int64_t*)given[1].value;
  void* at[3];
  for (int i = 0; i < 3; i++) at[i] = (void*)(bases[arguments[2 * i]] + arguments[2 * i + 1]);
  if (*(int64_t*)at[2]) memmove(at[1], at[0], *(int64_t*)at[2]);
  return 0;
}

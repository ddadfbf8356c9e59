// Lets a C++ compiler build a CUDA kernel. A block's threads are coroutines that meet at barriers.
#ifndef SIMULATED_CUDA_H
#define SIMULATED_CUDA_H
#include <math.h>
#include <stdlib.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define __fmul_rn(a, b) ((a) * (b))

struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
#define make_float2(...) (float2{__VA_ARGS__})
#define make_float4(...) (float4{__VA_ARGS__})

static struct Index { unsigned x, y, z; } threadIdx, blockIdx;
static ucontext_t scheduler, contexts[1024];
static char stacks[1024][1 << 15];
static unsigned long long* arguments;
static unsigned running;
static bool has_paused, is_coroutine;

static void __syncthreads() {
  if (!is_coroutine) abort();  // the first thread of the block met no barrier, and this one did
  has_paused = true;
  swapcontext(&contexts[running], &scheduler);
}

template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }

static Index unravel(unsigned long long i, const unsigned* sizes) {
  return {unsigned(i % sizes[0]), unsigned(i / sizes[0] % sizes[1]), unsigned(i / sizes[0] / sizes[1])};
}

template <auto kernel> struct Simulated;
template <class... Types, void (*kernel)(Types...)> struct Simulated<kernel> {
  size_t count = sizeof...(Types);
  void (*launch)(unsigned long long*, const unsigned*) = run;
  size_t sizes[sizeof...(Types) + 1] = {sizeof(Types)...};

  template <size_t... i> static void call(std::index_sequence<i...>) {
    kernel(*(Types*)&arguments[i]...);
  }
  static void thread() { call(std::index_sequence_for<Types...>()); }
  static void resume(unsigned i, const unsigned* block) {
    threadIdx = unravel(running = i, block);
    swapcontext(&scheduler, &contexts[i]);
  }
  static void prepare(unsigned i) {
    getcontext(&contexts[i]);
    contexts[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
    contexts[i].uc_link = &scheduler;
    makecontext(&contexts[i], thread, 0);
  }
  // `extents` has the grid's three sizes, and then the block's.
  static void run(unsigned long long* given, const unsigned* extents) {
    const unsigned* block = extents + 3;
    unsigned threads = block[0] * block[1] * block[2];
    arguments = given;
    for (unsigned long long b = 0; b < 1ull * extents[0] * extents[1] * extents[2]; ++b) {
      blockIdx = unravel(b, extents);
      has_paused = false, is_coroutine = true;
      prepare(0), resume(0, block);
      is_coroutine = has_paused;
      for (unsigned i = 1; i < threads; ++i) {
        if (is_coroutine) prepare(i), resume(i, block);
        else threadIdx = unravel(i, block), thread();
      }
      while (has_paused) {
        has_paused = false;
        for (unsigned i = 0; i < threads; ++i) resume(i, block);
      }
    }
  }
};
#endif

/* This file starts and wakes the native runner's helpers, as runtime/host/thread_pool.py does. */
#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime.h"

enum { INTEGER = 1 };

/* This counts the threads that running calls want. A program's models all share the first one. */
_Alignas(ALIGNMENT) int64_t tvmsched_demand[POOL_LINE];

typedef struct { Pool* pool; int number; pthread_t thread; sem_t bell; } Helper;

struct Pool {
  Block shared;
  int avoided;
  atomic_int count;
  atomic_bool is_stopped;
  Helper helpers[];
};

Kernel __tvm_ffi_lead, __tvm_ffi_follow;

/* The runner calls these three of TVM's. A function's handle is its address, and nothing fails. */
int TVMFFIFunctionCall(Kernel* kernel, const Any* arguments, int32_t count, Any* result) {
  return kernel(NULL, arguments, count, result);
}
int TVMFFIEnvCheckSignals(void) { return 0; }
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  (void)kind, (void)parts, (void)count;
}

static void call(Kernel* function, int count, const int64_t* values) {
  Any arguments[8] = {0};
  for (int i = 0; i < count; i++) arguments[i] = (Any){INTEGER, 0, values[i]};
  function(NULL, arguments, count, arguments + count);
}

static void* help(void* given) {
  Helper* helper = given;
  Pool* pool = helper->pool;
  for (;;) {
    while (sem_wait(&helper->bell) && errno == EINTR) continue;
    if (pool->is_stopped) return NULL;
    int64_t values[] = {(int64_t)pool->shared.data, helper->number, pool->count + 1, CLOCK_MONOTONIC,
                        POOL_PATIENCE_NS};
    call(__tvm_ffi_follow, 5, values);
  }
}

Pool* start_pool(int threads) {
  Pool* pool = calloc(1, sizeof(Pool) + threads * sizeof(Helper));
  size_t size = (POOL_SHARES + threads * POOL_LINE) * sizeof(int64_t);
  if (!pool || !reserve(&pool->shared, size, 0)) return free(pool), NULL;
  int64_t* shared = memset(pool->shared.data, 0, size);
  int cores = usable_cores(false);
  shared[POOL_DEMAND] = (int64_t)tvmsched_demand;
  shared[POOL_CORES] = threads > cores ? threads : cores;
  pool->avoided = -1;
  /* Helpers take none of the program's signals. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; pool->count < threads - 1; pool->count++) {
    Helper* helper = pool->helpers + pool->count;
    *helper = (Helper){.pool = pool, .number = pool->count + 1};
    sem_init(&helper->bell, 0, 0);
    /* If the OS allows no more threads, the rest take up the slack. */
    if (pthread_create(&helper->thread, NULL, help, helper)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool;
}

void stop_pool(Pool* pool) {
  pool->is_stopped = true;
  for (int i = 0; i < pool->count; i++) sem_post(&pool->helpers[i].bell);
  for (int i = 0; i < pool->count; i++) pthread_join(pool->helpers[i].thread, NULL);
  release(&pool->shared);
  free(pool);
}

/* Linux would often wake a helper on the caller's core, so they are kept off that one. */
static void wake(Pool* pool) {
  int core = sched_getcpu(), rung;
  cpu_set_t allowed;
  if (core != pool->avoided && !sched_getaffinity(0, sizeof allowed, &allowed)) {
    if (CPU_COUNT(&allowed) > 1) CPU_CLR(core, &allowed);
    for (int i = 0; i < pool->count; i++)
      pthread_setaffinity_np(pool->helpers[i].thread, sizeof allowed, &allowed);
    pool->avoided = core;
  }
  for (int i = 0; i < pool->count; i++)
    if (!sem_getvalue(&pool->helpers[i].bell, &rung) && rung < 1) sem_post(&pool->helpers[i].bell);
}

void run_on_pool(Pool* pool, bool alone, const int64_t* rows, int count, const int64_t* bases,
                 char* scratch, int64_t stride) {
  int threads = alone ? 1 : pool->count + 1;
  if (threads > 1) wake(pool);
  int64_t values[] = {(int64_t)pool->shared.data, threads, (int64_t)rows, count, (int64_t)bases,
                      (int64_t)scratch, stride};
  call(__tvm_ffi_lead, 7, values);
}

void forget_demand(void) { tvmsched_demand[0] = 0; }

/* This file asks what the CPU can do, and counts its cores as runtime/host/cpu.py does. */
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>

enum { A, B, C, D };
/* These are the registers that the OS must save, as XCR0 has them. */
enum { AVX = 0x6, AVX512 = 0xe6, TILES = 0x60000 };
enum { OSXSAVE = 1 << 27, ASK_FOR_REGISTERS = 0x1023, TILE_DATA = 18 };

/* A feature needs all of its rows. Code for AVX2 may use the rest of x86-64-v3 too. */
static const struct { const char* name; unsigned leaf, subleaf, word, bits, saved; } rows[] = {
    {"AVX2", 7, 0, B, bit_AVX2 | bit_BMI | bit_BMI2, AVX},
    {"AVX2", 1, 0, C, bit_AVX | bit_MOVBE | bit_POPCNT | bit_SSE4_2, AVX},
    {"AVX2", 0x80000001, 0, C, 1 << 5, AVX},
    {"FMA3", 1, 0, C, bit_FMA, AVX},
    {"F16C", 1, 0, C, bit_F16C, AVX},
    {"AVX512F", 7, 0, B, 1 << 16, AVX512},
    {"AVX512DQ", 7, 0, B, 1 << 17, AVX512},
    {"AVX512CD", 7, 0, B, 1 << 28, AVX512},
    {"AVX512BW", 7, 0, B, 1 << 30, AVX512},
    {"AVX512VL", 7, 0, B, 1u << 31, AVX512},
    {"AVX512VNNI", 7, 0, C, 1 << 11, AVX512},
    {"AVX512BF16", 7, 1, A, 1 << 5, AVX512},
    {"AMX-TILE", 7, 0, D, 1 << 22 | 1 << 24 | 1 << 25, TILES},
};

static bool has(const char* name) {
  unsigned r[4], saved = 0, high;
  if (__get_cpuid(1, r + A, r + B, r + C, r + D) && r[C] & OSXSAVE)
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  bool is_known = false;
  for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
    if (strcmp(rows[i].name, name)) continue;
    if (!__get_cpuid_count(rows[i].leaf, rows[i].subleaf, r + A, r + B, r + C, r + D)) return false;
    if (~r[rows[i].word] & rows[i].bits || ~saved & rows[i].saved) return false;
    if (rows[i].saved == TILES && syscall(SYS_arch_prctl, ASK_FOR_REGISTERS, TILE_DATA)) return false;
    is_known = true;
  }
  return is_known;
}
#else
#include <sys/auxv.h>

static bool has(const char* name) {
  if (!strcmp(name, "ASIMDDP")) return getauxval(AT_HWCAP) & 1 << 20;
  return !strcmp(name, "I8MM") && getauxval(AT_HWCAP2) & 1 << 13;
}
#endif

const char* missing_feature(void) {
  for (int i = 0; i < model.feature_count; i++)
    if (!has(model.features[i])) return model.features[i];
  return NULL;
}

/* Return the number that stands at this position in a file, or -1. */
static long number_in(const char* path, int position) {
  long number = -1;
  FILE* file = fopen(path, "re");
  for (int i = 0; file && i <= position; i++)
    if (fscanf(file, "%ld", &number) != 1) number = -1, i = position;
  if (file) fclose(file);
  return number;
}

/* Return the cores' worth of time that this process's container has, or 0 if it has no limit. */
static long quota(void) {
  long time = number_in("/sys/fs/cgroup/cpu.max", 0), period = number_in("/sys/fs/cgroup/cpu.max", 1);
  if (time < 0) {
    time = number_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", 0);
    period = number_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us", 0);
  }
  return time > 0 && period > 0 ? (time + period - 1) / period : 0;
}

int usable_cores(bool physical) {
  cpu_set_t allowed, cores;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
  CPU_ZERO(&cores);
  for (int i = 0; i < CPU_SETSIZE; i++) {
    if (!CPU_ISSET(i, &allowed)) continue;
    char path[96];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", i);
    long first = physical ? number_in(path, 0) : -1;
    CPU_SET(first < 0 ? i : first, &cores);
  }
  long count = CPU_COUNT(&cores), most = quota();
  return most && most < count ? most : count;
}

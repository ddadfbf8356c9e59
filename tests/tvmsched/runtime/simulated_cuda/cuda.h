// Lets a C++ compiler build a CUDA kernel, for the simulated multiprocessor to run.
#ifndef SIMULATED_CUDA_H
#define SIMULATED_CUDA_H
#include <math.h>
#include <stdlib.h>

#include <utility>

#include "device.h"

#define UNCHECKED __attribute__((no_sanitize_thread, noinline))
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __fmul_rn(a, b) ((a) * (b))
#define __dmul_rn(a, b) ((a) * (b))
#define __syncthreads() simulator::barrier(__LINE__)
#define __shfl_xor_sync(members, value, mask) shuffled(__LINE__, members, value, mask)
#define __cvta_generic_to_shared simulator::shared_address
#define threadIdx simulator::thread_index()
#define blockIdx simulator::block_index()

// A vector is copied by one access, which the compiler must not see into or it would take it apart.
UNCHECKED static void copy_vector(void* target, const void* source, size_t bytes) {
  char* site = (char*)__builtin_return_address(0);
  simulator::access(source, bytes, bytes, false, site);
  simulator::access(target, bytes, bytes, true, site + 1);
  __builtin_memmove(target, source, bytes);
}
#define COPIED_WHOLE(Name) \
  Name() = default; \
  __forceinline__ Name(const Name& other) { copy_vector(this, &other, sizeof other); } \
  __forceinline__ void operator=(const Name& other) { copy_vector(this, &other, sizeof other); }
template <class T> struct alignas(2 * sizeof(T)) Two {
  T x, y;
  Two(T x, T y) : x(x), y(y) {}
  COPIED_WHOLE(Two)
};
template <class T> struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
  Four(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  COPIED_WHOLE(Four)
};
#define VECTORS(name, T) \
  using name##2 = Two<T>; \
  using name##4 = Four<T>; \
  inline Two<T> make_##name##2(T x, T y) { return {x, y}; } \
  inline Four<T> make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, unsigned)
VECTORS(ushort, unsigned short) VECTORS(char, signed char) VECTORS(uchar, unsigned char)

template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
inline int __dp4a(int a, int b, int total) {
  for (int at = 0; at < 32; at += 8) total += (signed char)(a >> at) * (signed char)(b >> at);
  return total;
}
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

template <class T> UNCHECKED T shuffled(int site, unsigned members, T value, unsigned mask) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = simulator::shuffle(site, members, bits, mask);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// The stand-in for nvcc turns each `asm` statement into a call of this, with its outputs first.
template <class... Operands>
__forceinline__ void assembly(int site, const char* instruction, Operands&&... operands) {
  void* const places[] = {(void*)&operands..., nullptr};
  static constexpr size_t sizes[] = {sizeof operands..., 0};
  simulator::execute(site, instruction, places, sizes);
}

template <auto kernel> struct Simulated;
template <class... Types, void (*kernel)(Types...)> struct Simulated<kernel> {
  static constexpr size_t sizes[] = {sizeof(Types)..., 0};
  template <size_t... i>
  UNCHECKED static void call(const unsigned long long* arguments, std::index_sequence<i...>) {
    kernel(*(Types*)&arguments[i]...);
  }
  static void thread(const unsigned long long* arguments) {
    call(arguments, std::index_sequence_for<Types...>());
  }
  static constexpr simulator::Function function(unsigned threads, size_t bytes) {
    return {sizeof...(Types), thread, sizes, threads, bytes, bytes < 48 << 10 ? (48 << 10) - bytes : 0};
  }
};
#endif

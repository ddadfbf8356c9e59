// Half precision, as the C++ compiler has it. Each operation rounds, as CUDA's do.
#pragma once
using half = _Float16;
using __half = half;
using half2 = Two<half>;
using __half2 = half2;
#define __hgt(a, b) ((a) > (b))
#define __hlt(a, b) ((a) < (b))
#define __half2float(x) float(x)
#define __float2half(x) half(x)
#define __float2half_rn(x) half(x)

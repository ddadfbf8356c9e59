"""These functions call the PTX instructions that CUDA C++ has no words for.

Each call carries the source of a small device function, which TVM puts before the kernel. A source
that needs more than sm_75 says so in a comment, which the CUDA compiler's driver reads.
"""

from __future__ import annotations

import itertools

from tvm import tirx
from tvm.tirx import Expr, address_of

from schedules.hardware import TensorCore
from topi_ext import expr

_TYPES = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32", "int8": "s8", "uint8": "u8"}
_SHARED = '"r"((unsigned)__cvta_generic_to_shared(shared))'


def _call(name: str, parameters: str, body: str, *args: Expr, since: int = 75) -> Expr:
    source = (
        f"\n// needs sm_{since}\nstatic __device__ __forceinline__ void {name}({parameters}) {{\n"
    )
    return tirx.call_intrin("void", "tirx.cuda.func_call", name, *args, source + body + "\n}\n")


def copy_async(target: Expr, source: Expr, size: int, is_real: Expr) -> Expr:
    """Start copying `size` bytes to shared memory, or zeros unless `is_real`."""
    # Only a copy of 16 bytes may bypass L1.
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}, %2;"
    operands = f'{_SHARED}, "l"(global), "r"(is_real ? {size} : 0)'
    parameters = "void* shared, const void* global, bool is_real"
    body = f'  asm volatile("{text}" : : {operands} : "memory");'
    args = address_of(target), address_of(source), is_real
    return _call(f"copy_async_{size}", parameters, body, *args, since=80)


def commit_copies() -> Expr:
    """Make one group of the copies that this thread has started since the last."""
    body = '  asm volatile("cp.async.commit_group;" : : : "memory");'
    return _call("commit_copies", "", body, since=80)


def wait_for_copies(but: int) -> Expr:
    """Wait for all of this thread's groups of copies, `but` for the latest few."""
    body = f'  asm volatile("cp.async.wait_group {but};" : : : "memory");'
    return _call(f"wait_for_copies_{but}", "", body, since=80)


def load_matrices(registers: Expr, row: Expr, *, transposed: bool) -> Expr:
    """Load four matrices of 8 rows by 16 bytes. Each lane gives one `row` of shared memory."""
    turn = ".trans" * transposed
    text = f"ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
    outputs = ", ".join(f'"=r"(words[{i}])' for i in range(4))
    body = f'  asm volatile("{text}" : {outputs} : {_SHARED} : "memory");'
    name, parameters = "load_matrices" + "_transposed" * transposed, "unsigned* words, void* shared"
    return _call(name, parameters, body, address_of(registers), address_of(row))


def round_to_tf32(register: Expr) -> Expr:
    """Round a register to the nearest, since the tensor cores would cut its last bits off."""
    body = '  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(*word) : "f"(__uint_as_float(*word)));'
    return _call("round_to_tf32", "unsigned* word", body, address_of(register), since=80)


def store_bfloat16(target: Expr, value: Expr) -> Expr:
    body = '  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(*bits) : "f"(value));'
    parameters = "unsigned short* bits, float value"
    return _call("store_bfloat16", parameters, body, address_of(target), value, since=80)


def multiply(core: TensorCore, types: tuple[str, str], *operands: Expr) -> Expr:
    """Add the product of 16 rows and 16 columns, 32 bytes deep, to a warp's sums.

    The operands are the four sums of a lane's upper row, those of its lower row, and the four
    registers of each factor. Register `i + 2 * j` has half `i` of the rows and half `j` of the sum.
    """
    (m, n, k), is_integer = core.shape, core.operands == "int8"
    tall, deep = m // 8, k * {"tf32": 4, "int8": 1}.get(core.operands, 2) // 16
    total, letter, word = ("s32", "r", "int") if is_integer else ("f32", "f", "float")
    name = (
        f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{total}.{'.'.join(map(_TYPES.__getitem__, types))}"
    )
    lines = []
    for start, column, top in itertools.product(range(0, 2, deep), range(2), range(0, 2, tall)):
        rows, depths = range(top, top + tall), range(start, start + deep)
        sums = [f"{('upper', 'lower')[i]}[{2 * column + j}]" for i in rows for j in range(2)]
        a = [f"a[{i + 2 * j}]" for j in depths for i in rows]
        b = [f"b[{column + 2 * j}]" for j in depths]
        numbers = itertools.count()
        d, *factors = ("{" + ", ".join(f"%{next(numbers)}" for _ in x) + "}" for x in (sums, a, b))
        text = f"{name}.{total} {', '.join((d, *factors, d))};"
        outputs = ", ".join(f'"+{letter}"({x})' for x in sums)
        inputs = ", ".join(f'"r"({x})' for x in (*a, *b))
        lines.append(f'  asm volatile("{text}" : {outputs} : {inputs});')
    parameters = f"{word}* upper, {word}* lower, const unsigned* a, const unsigned* b"
    label = f"multiply_{'_'.join(types)}_k{k}"
    return _call(label, parameters, "\n".join(lines), *map(address_of, operands), since=core.since)


def shuffle(value: Expr, mask: int) -> Expr:
    """Return `value` as the lane has it whose number differs from this one's by the `mask`."""
    dtype = expr.dtype_of(value)
    wide = dtype if expr.element_bytes(dtype) >= 4 else "float32" if "float" in dtype else "int32"
    everyone = tirx.const(0xFFFFFFFF, "uint32")
    return tirx.call_extern(wide, "__shfl_xor_sync", everyone, value.astype(wide), mask).astype(
        dtype
    )

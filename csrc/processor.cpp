// __builtin_cpu_supports would need a runtime library that clang-cl does not link.
#include "processor.h"

#ifdef FOVEAL_X86
#include <cpuid.h>
#endif

namespace foveal {

namespace {

Processor asked() {
    Processor found;
#ifdef FOVEAL_X86
    const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    unsigned a = 0, b = 0, c = 0, d = 0;
    found.amd = __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return found;
    found.spare_adders = found.amd && (a >> 8 & 0xf) + (a >> 20 & 0xff) >= 0x19;  // The family.
    unsigned saved;  // The registers that the operating system keeps for a thread.
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return found;
    found.avx2 = has(saved, 0x06) && has(b, bit_AVX2);
    found.avx512 = found.avx2 && has(saved, 0xe0) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    found.vnni = found.avx512 && has(c, bit_AVX512VNNI);
    found.bf16 = found.avx512 && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVX512BF16);
#endif
    return found;
}

}  // namespace

Processor this_processor() {
    static const Processor found = asked();  // In a virtual machine each question traps.
    return found;
}

}  // namespace foveal

// __builtin_cpu_supports would need a runtime library that clang-cl does not link.
#include "processor.h"

#ifdef FOVEAL_X86
#include <cpuid.h>
#endif

namespace foveal {

Processor this_processor() {
    Processor found;
#ifdef FOVEAL_X86
    const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    unsigned a = 0, b = 0, c = 0, d = 0;
    found.amd = __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return found;
    unsigned saved;  // The registers that the operating system keeps for a thread.
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return found;
    found.avx2 = has(saved, 0x06) && has(b, bit_AVX2);
    found.avx512 = found.avx2 && has(saved, 0xe0) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
#endif
    return found;
}

}  // namespace foveal

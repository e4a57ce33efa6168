// What the processor and the operating system can run.
#pragma once

namespace foveal {

struct Processor {
    bool avx2 = false, avx512 = false, vnni = false, bf16 = false, amd = false;
    bool spare_adders = false;  // Two that work beside the two multipliers, as from Zen 3 on.
};

Processor this_processor();

}  // namespace foveal

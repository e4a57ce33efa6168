// What the processor and the operating system can run.
#pragma once

namespace foveal {

struct Processor {
    bool avx2 = false, avx512 = false, vnni = false, bf16 = false, amd = false;
};

Processor this_processor();

}  // namespace foveal

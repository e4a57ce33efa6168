// Memory and threads, compiled once for the baseline instruction set.
//
// Kernel files take these in place of the standard library's templates. The linker keeps one copy of each
// template, and a copy built for AVX-512 would crash an older processor.
#pragma once

#include "kernels.h"

namespace foveal {

// Uninitialised floats, aligned to a cache line. Allocate before a parallel region: it may throw.
class Buffer {
public:
    explicit Buffer(Index count);
    ~Buffer();
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;

    float* const data;
};

// Calls job(context, item, worker) for each item, with worker < threads. Free workers take the next item, so a
// result that must be repeatable has to depend on the item alone.
void run_parallel(Index items, int threads, void (*job)(const void*, Index, int), const void* context);

template <class Job>
void parallel_for(Index items, int threads, const Job& job) {
    const auto call = [](const void* context, Index item, int worker) {
        (*static_cast<const Job*>(context))(item, worker);
    };
    run_parallel(items, threads, call, &job);
}

bool has_threads();

}  // namespace foveal

// Memory and threads, compiled once for the baseline instruction set.
//
// Kernel files take these in place of the standard library's templates. The linker keeps one copy of each
// template, and a copy built for AVX-512 would crash an older processor.
#pragma once

#ifdef FOVEAL_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

#include "kernels.h"

namespace foveal {

// Runs of floats of one size, each on its own cache lines.
struct Pieces {
    float* data;
    Index stride;

    float* operator[](Index index) const { return data + index * stride; }
    Pieces from(Index index) const { return {data + index * stride, stride}; }
};

// Hands out consecutive pieces of a buffer. With no buffer it only counts.
//
// AddressSanitizer sees a buffer as one block, so for it each piece is followed by a gap that may not be touched.
struct Arena {
    float* base = nullptr;
    Index used = 0;

    Pieces take(Index number, Index count) {
        const Pieces pieces{base ? base + used : nullptr, (count + GAP + 15) / 16 * 16};
        used += number * pieces.stride;
#ifdef FOVEAL_SANITIZE
        for (Index i = 0; base && i < number; ++i)
            __asan_poison_memory_region(pieces[i] + count, (pieces.stride - count) * sizeof(float));
#endif
        return pieces;
    }

    float* take(Index count) { return take(1, count).data; }

#ifdef FOVEAL_SANITIZE
    static constexpr Index GAP = 96;  // More than a row of a panel.
#else
    static constexpr Index GAP = 0;
#endif
};

// The floats that a struct takes from its `arena`, which is the member after `arguments`.
template <class Layout, class... Arguments>
Index room(const Arguments&... arguments) {
    return Layout{arguments..., {}}.arena.used;
}

// `number` pieces of `count` uninitialised floats. It throws std::bad_alloc if there is no room.
class Buffer : public Pieces {
public:
    Buffer(Index number, Index count);
    ~Buffer();
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
};

// `count` uninitialised floats that the calling thread keeps for its next call, unless they are very many. Fresh pages
// cost more than a small layer's arithmetic.
class Reused {
public:
    enum Use { ROWS, BLOCK };  // A thread may hold one of each at a time.
    float* data;

    Reused(Use use, Index count);
    ~Reused();
    Reused(const Reused&) = delete;
    Reused& operator=(const Reused&) = delete;

private:
    const Use use_;
};

using Work = void (*)(const void* context, Index item, int worker);

// Calls work(context, item, worker) for each item, with worker < threads. Free workers take the next item, so a
// result that must be repeatable has to depend on the item alone. An exception is thrown again in the caller.
void run_parallel(Index items, int threads, Work work, const void* context);

template <class Job>
void parallel_for(Index items, int threads, const Job& job) {
    const auto call = [](const void* context, Index item, int worker) {
        (*static_cast<const Job*>(context))(item, worker);
    };
    run_parallel(items, threads, call, &job);
}

// As many of `wanted` threads as it is safe to start.
int usable_threads(Index wanted);

}  // namespace foveal

#include "runtime.h"

#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace foveal {
namespace {

constexpr std::align_val_t CACHE_LINE{64};

// A sharp softmax makes subnormal products, each of which can cost a hundred cycles. Flush them while a job runs.
struct FlushSubnormals {
#ifdef __x86_64__
    const unsigned saved = _mm_getcsr();
    FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
    ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

}  // namespace

Buffer::Buffer(Index count) : data(static_cast<float*>(::operator new(count * sizeof(float), CACHE_LINE))) {}

Buffer::~Buffer() { ::operator delete(data, CACHE_LINE); }

void run_parallel(Index items, [[maybe_unused]] int threads, void (*job)(const void*, Index, int),
                  const void* context) {
#ifdef _OPENMP
    // One thread never enters OpenMP, whose pool does not survive a fork.
    if (threads > 1 && items > 1) {
#pragma omp parallel num_threads(threads)
        {
            [[maybe_unused]] const FlushSubnormals flush;
#pragma omp for schedule(dynamic) nowait
            for (Index item = 0; item < items; ++item) job(context, item, omp_get_thread_num());
        }
        return;
    }
#endif
    [[maybe_unused]] const FlushSubnormals flush;
    for (Index item = 0; item < items; ++item) job(context, item, 0);
}

bool has_threads() {
#ifdef _OPENMP
    return true;
#else
    return false;
#endif
}

}  // namespace foveal

#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <optional>
#include <system_error>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifndef _WIN32
#include <pthread.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace foveal {
namespace {

constexpr std::align_val_t CACHE_LINE{64};
constexpr Index MAX_SCRATCH = Index(1) << 50;  // Floats. No sum or product on the way to this overflows.

// OpenMP ends the process if it cannot start a thread.
const Index most_threads = std::clamp<Index>(std::thread::hardware_concurrency(), 64, 1024);

// A sharp softmax makes subnormal products, each of which can cost a hundred cycles. Flush them while a job runs.
struct FlushSubnormals {
#ifdef __x86_64__
    const unsigned saved = _mm_getcsr();
    FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
    ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// One call of run_parallel. Any number of workers may join it.
struct Loop {
    const Index items;
    const Work work;
    const void* const context;
    std::exception_ptr failure = nullptr;
    std::atomic<bool> failed{false};
    std::atomic<Index> next{0};

    void join(int worker) noexcept {
        [[maybe_unused]] const FlushSubnormals flush;
        try {
            for (Index item; (item = next.fetch_add(1, std::memory_order_relaxed)) < items;)
                work(context, item, worker);
        } catch (...) {
            if (!failed.exchange(true)) failure = std::current_exception();
        }
    }
};

// Threads of our own, for builds without OpenMP and for forked processes. They last as long as the process.
class Pool {
public:
    void run(Loop& loop, int threads) {
        std::unique_lock<std::mutex> lock(mutex_);
        if (loop_) {  // Another caller has the helpers.
            lock.unlock();
            return loop.join(0);
        }
        try {
            for (; helpers_ < threads - 1; ++helpers_) std::thread(&Pool::help, this).detach();
        } catch (const std::system_error&) {  // Those that did start will do.
        }
        loop_ = &loop, places_ = threads - 1;
        lock.unlock();
        wanted_.notify_all();
        loop.join(0);
        lock.lock();
        places_ = 0;
        finished_.wait(lock, [&] { return busy_ == 0; });
        loop_ = nullptr;
    }

private:
    void help() {
        std::unique_lock<std::mutex> lock(mutex_);
        for (;;) {
            wanted_.wait(lock, [&] { return places_ > 0; });
            const int worker = places_--;
            ++busy_;
            lock.unlock();
            loop_->join(worker);
            lock.lock();
            if (--busy_ == 0) finished_.notify_one();
        }
    }

    std::mutex mutex_;
    std::condition_variable wanted_, finished_;
    Loop* loop_ = nullptr;
    int helpers_ = 0, places_ = 0, busy_ = 0;
};

#ifdef _OPENMP
Pool* pool = nullptr;
#else
Pool* pool = new Pool;
#endif

// No thread survives a fork, and OpenMP would wait for its own for ever.
#ifndef _WIN32
[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif

#ifdef FOVEAL_SANITIZE  // A buffer's end and its gaps must be those of this call.
constexpr Index MOST_KEPT = 0;
#else
constexpr Index MOST_KEPT = 16 << 20;
#endif
thread_local std::optional<Buffer> kept[2];

Pieces allocate(Index number, Index count) {
    if (count > MAX_SCRATCH / std::max<Index>(number, 1)) throw std::bad_alloc();
    Arena counting;
    counting.take(number, count);
    return Arena{static_cast<float*>(::operator new(counting.used * sizeof(float), CACHE_LINE))}.take(number, count);
}

}  // namespace

Buffer::Buffer(Index number, Index count) : Pieces(allocate(number, count)) {}

Buffer::~Buffer() { ::operator delete(data, CACHE_LINE); }

Reused::Reused(Use use, Index count) : use_(use) {
    if (!kept[use] || kept[use]->stride < count) kept[use].emplace(1, count);
    data = kept[use]->data;
}

Reused::~Reused() {
    if (kept[use_]->stride > MOST_KEPT) kept[use_].reset();
}

void run_parallel(Index items, int threads, Work work, const void* context) {
    Loop loop{items, work, context};
    if (threads == 1 || items <= 1) {
        loop.join(0);
    } else if (pool) {
        pool->run(loop, int(std::min<Index>(threads, items)));
    } else {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
        loop.join(omp_get_thread_num());
#endif
    }
    if (loop.failure) std::rethrow_exception(loop.failure);
}

int usable_threads(Index wanted) { return int(std::min(wanted, most_threads)); }

}  // namespace foveal

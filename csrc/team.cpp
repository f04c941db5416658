#include "team.h"

#include <chrono>

namespace TONNAGE_BUILD {
namespace {

// Longer than Python takes between two steps, so a busy engine never pays for a wake-up.
constexpr std::chrono::microseconds kStayAwake{1500};
// A few microseconds: longer than most waits at a barrier, and far shorter than a time slice.
constexpr int kSpinsBeforeYield = 200;

void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

Team::Team(int threads, std::span<std::byte> scratch)
    : workers_(threads), scratch_bytes_(scratch.size() / threads / 64 * 64) {
  for (int index = 0; index < threads; ++index) {
    Worker& worker = workers_[index];
    worker.team = this;
    worker.index = index;
    worker.scratch = scratch.data() + index * scratch_bytes_;
    if (index > 0) threads_.emplace_back([this, &worker] { serve(worker); });
  }
}

Team::~Team() {
  task_ = nullptr;
  ++started_;
  started_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Team::run(const std::function<void(Worker&)>& task) {
  task_ = &task;
  ++started_;
  started_.notify_all();
  task(workers_[0]);
  barrier();
}

void Team::serve(Worker& worker) {
  for (unsigned served = 0;; ++served) {
    const auto deadline = std::chrono::steady_clock::now() + kStayAwake;
    for (int spins = 0; started_ == served && std::chrono::steady_clock::now() < deadline; ++spins) relax(spins);
    started_.wait(served);
    if (!task_) return;
    (*task_)(worker);
    barrier();
  }
}

void Team::barrier() {
  const unsigned passed = passed_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == size()) {
    arrived_.store(0, std::memory_order_relaxed);
    passed_.store(passed + 1, std::memory_order_release);
    return;
  }
  for (int spins = 0; passed_.load(std::memory_order_acquire) == passed; spins += spins < kSpinsBeforeYield) {
    relax(spins);
  }
}

}  // namespace TONNAGE_BUILD

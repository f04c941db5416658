#include "thread_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <chrono>
#include <climits>
#include <stdexcept>

namespace TONNAGE_BUILD {
namespace {

using Clock = std::chrono::steady_clock;

constexpr unsigned kIdle = (1 << 22) - 1;
// Between runs: longer than Python takes between two steps, so a busy engine never pays for a wake-up.
constexpr std::chrono::microseconds kStayAwake{1500};
// Within a run: longer than most items. A longer wait means an item's thread has lost its core, and may want ours.
constexpr std::chrono::microseconds kSpinInRun{300};
// A few microseconds.
constexpr int kSpinsPerClockReading = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// Not std::atomic::wait, which first yields: beside a busy process, each yield gives away a whole time slice.
void futex(std::atomic<uint32_t>& word, int operation, int value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

ThreadPool::ThreadPool(int threads, std::span<std::byte> scratch)
    : workers_(threads),
      scratch_bytes_(scratch.size() / threads / 64 * 64),
      process_(getpid()),
      state_(std::bit_cast<uint64_t>(State{0, 0, kIdle, 0})) {
  for (int index = 0; index < threads; ++index) {
    Worker& worker = workers_[index];
    worker.pool = this;
    worker.index = index;
    worker.scratch = scratch.data() + index * scratch_bytes_;
    if (index > 0) threads_.emplace_back([this, &worker] { serve(worker); });
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() != process_) {  // a forked child has none of the threads, so it must neither join nor destroy them
    new std::vector<std::thread>(std::move(threads_));
    return;
  }
  stopping_ = true;
  while (!advance(state(), kIdle, 0)) std::this_thread::yield();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(std::span<const Operation> operations) {
  if (operations.empty()) return;
  if (operations.size() >= kIdle) throw std::invalid_argument("too many operations were recorded");
  operations_ = operations;
  while (!advance(state(), 0, 0)) relax();  // a late thread may be on its way out of the idle phase
  while (state().operation != kIdle) {
    if (const State joined = take_part(workers_[0]); joined.operation != kIdle) wait_for_next(joined);
  }
}

void ThreadPool::serve(Worker& worker) {
  for (State last = state(); !stopping_;) {
    wait_for_next(last);
    last = state();
    if (last.operation != kIdle) last = take_part(worker);
  }
}

ThreadPool::State ThreadPool::state() const { return std::bit_cast<State>(state_.load()); }

// Enters the current phase, works until it has no item left, and returns that phase. The last to leave starts the next.
ThreadPool::State ThreadPool::take_part(Worker& worker) {
  const State joined = std::bit_cast<State>(state_.fetch_add(1));
  if (joined.operation == kIdle) {
    --state_;
    return joined;
  }
  worker.phase = joined.phase;
  worker.open_loop = joined.loop;
  worker.loops_seen = 0;
  operations_[joined.operation](worker);
  const bool has_next_loop = joined.loop + 1 < worker.loops_seen;
  const unsigned next_operation = joined.operation + 1u < operations_.size() ? joined.operation + 1u : kIdle;
  if (std::bit_cast<State>(--state_).inside == 0) {
    // If another thread enters first, this fails, and that thread does it when it leaves.
    if (has_next_loop) advance(joined, joined.operation, joined.loop + 1);
    else advance(joined, next_operation, 0);
  }
  return joined;
}

// Starts the phase after `from`, unless that has been done or a thread is inside.
bool ThreadPool::advance(State from, unsigned operation, unsigned loop) {
  from.inside = 0;
  State to = from;
  to.operation = operation;
  to.loop = loop;
  ++to.phase;
  uint64_t expected = std::bit_cast<uint64_t>(from);
  if (!state_.compare_exchange_strong(expected, std::bit_cast<uint64_t>(to))) return false;
  if (has_sleepers_ && has_sleepers_.exchange(0)) futex(has_sleepers_, FUTEX_WAKE_PRIVATE, INT_MAX);
  return true;
}

void ThreadPool::wait_for_next(State last) {
  const bool is_idle = last.operation == kIdle;
  Clock::time_point deadline;
  for (int round = 0; round < 2 || Clock::now() < deadline; ++round) {
    for (int spin = 0; spin < kSpinsPerClockReading; ++spin) {
      if (state().phase != last.phase) return;
      relax();
    }
    if (round == 0) deadline = Clock::now() + (is_idle ? kStayAwake : kSpinInRun);
    if (is_idle && round > 2) std::this_thread::yield();  // between steps, the HTTP server needs a core
  }
  while (true) {
    has_sleepers_ = 1;
    if (state().phase != last.phase) return;
    futex(has_sleepers_, FUTEX_WAIT_PRIVATE, 1);
  }
}

}  // namespace TONNAGE_BUILD

// The thread pool that runs a recorded step.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>
#include <vector>

namespace TONNAGE_BUILD {

class ThreadPool;

// One thread of the pool.
struct alignas(64) Worker {
  ThreadPool* pool = nullptr;
  int index = 0;
  std::byte* scratch = nullptr;  // this thread's own
  uint32_t phase = 0;            // the serial number of the phase that it is in
  int open_loop = 0;             // which of the operation's loops that phase runs
  int loops_seen = 0;
  // Items taken from this worker's range, in the low half; the high half is the phase in which they were taken.
  alignas(64) std::atomic<uint64_t> taken = 0;

  // A parallel loop over body(0) to body(items - 1). Each thread takes an unbroken range, so it reads weights as one
  // stream, and then helps the others.
  template <class Body>
  void parallel_for(int items, Body body);

 private:
  int take_item(Worker& owner, int count) const;
};

// Work for the pool: up to four calls of Worker::parallel_for, of which each sees all the results of the one before. It
// is called anew for each of these loops, by any of the threads, so outside them it may write only to its own scratch.
using Operation = std::function<void(Worker&)>;

// Each loop is a phase, which ends when its items are done, not when all threads have arrived at a barrier. So a thread
// that is waiting for a core, which the HTTP server or another program has, holds up nobody unless it is in an item.
class ThreadPool {
 public:
  static constexpr int kMaxThreads = 4095;

  ThreadPool(int threads, std::span<std::byte> scratch);
  ~ThreadPool();

  void run(std::span<const Operation> operations);  // in order, with the caller as one of the threads
  void run(const Operation& operation) { run({&operation, 1}); }
  int size() const { return int(workers_.size()); }
  size_t scratch_bytes() const { return scratch_bytes_; }

 private:
  friend Worker;

  struct State {
    uint64_t inside : 12;  // threads that are in the phase; first, so that adding 1 to the word counts one more
    uint64_t loop : 2;
    uint64_t operation : 22;  // kIdle between runs
    uint64_t phase : 28;
  };

  State state() const;
  State take_part(Worker& worker);
  bool advance(State from, unsigned operation, unsigned loop);
  void wait_for_next(State state);
  void serve(Worker& worker);

  std::vector<Worker> workers_;
  std::vector<std::thread> threads_;
  size_t scratch_bytes_;
  pid_t process_;
  std::span<const Operation> operations_;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<uint64_t> state_;
  alignas(64) std::atomic<uint32_t> has_sleepers_ = 0;  // a futex
};

// Returns the next item of the owner's range of `count`, or -1 if none is left.
inline int Worker::take_item(Worker& owner, int count) const {
  uint64_t seen = owner.taken.load(std::memory_order_relaxed);
  while (true) {
    const int item = seen >> 32 == phase ? uint32_t(seen) : 0;
    if (item >= count) return -1;
    if (owner.taken.compare_exchange_weak(seen, uint64_t(phase) << 32 | (item + 1), std::memory_order_relaxed)) {
      return item;
    }
  }
}

template <class Body>
void Worker::parallel_for(int items, Body body) {
  if (loops_seen++ != open_loop) return;
  const int threads = pool->size();
  for (int turn = 0; turn < threads; ++turn) {
    const int owner = (index + turn) % threads;
    const int first = int64_t(items) * owner / threads, count = int64_t(items) * (owner + 1) / threads - first;
    if (count == 0) continue;
    for (int item; (item = take_item(pool->workers_[owner], count)) >= 0;) body(first + item);
  }
}

// Hands out aligned pieces of a scratch buffer. With no buffer, it measures what they need.
struct BumpAllocator {
  std::byte* base = nullptr;
  size_t used = 0;

  template <class T>
  T* take(size_t count) {
    const size_t offset = used;
    used += (count * sizeof(T) + 63) / 64 * 64;
    return base ? reinterpret_cast<T*>(base + offset) : nullptr;
  }
};

}  // namespace TONNAGE_BUILD

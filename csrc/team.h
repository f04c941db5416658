// The threads that run a recorded step together.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>
#include <vector>

namespace TONNAGE_BUILD {

class Team;

// One thread's view of the team.
struct alignas(64) Worker {
  Team* team = nullptr;
  int index = 0;
  std::byte* scratch = nullptr;  // this thread's own
  unsigned phase = 0;
  // Items taken from this worker's range. Phases alternate between the two, so one can be cleared while the other is
  // in use.
  alignas(64) std::atomic<int> taken[2] = {};

  // Runs body(0) to body(items - 1) across the team, and returns when all have finished. Each thread takes an unbroken
  // range, so it reads weights as one stream, and then helps the others, so a thread that loses its core delays little.
  template <class Body>
  void share(int items, Body body);
};

// Waiting threads yield their core, unlike OpenMP's: the HTTP server and the spill readers run on the same cores.
class Team {
 public:
  Team(int threads, std::span<std::byte> scratch);
  ~Team();

  void run(const std::function<void(Worker&)>& task);  // on every thread, the caller's included
  int size() const { return int(workers_.size()); }
  size_t scratch_bytes() const { return scratch_bytes_; }

 private:
  friend Worker;
  void barrier();
  void serve(Worker& worker);

  std::vector<Worker> workers_;
  std::vector<std::thread> threads_;
  size_t scratch_bytes_;
  const std::function<void(Worker&)>* task_ = nullptr;
  alignas(64) std::atomic<unsigned> started_ = 0;
  alignas(64) std::atomic<int> arrived_ = 0;
  alignas(64) std::atomic<unsigned> passed_ = 0;
};

template <class Body>
void Worker::share(int items, Body body) {
  const int threads = team->size(), side = phase++ & 1;
  taken[!side].store(0, std::memory_order_relaxed);
  for (int turn = 0; turn < threads; ++turn) {
    const int owner = (index + turn) % threads;
    const int first = int64_t(items) * owner / threads, count = int64_t(items) * (owner + 1) / threads - first;
    std::atomic<int>& cursor = team->workers_[owner].taken[side];
    while (cursor.load(std::memory_order_relaxed) < count) {
      const int item = cursor.fetch_add(1, std::memory_order_relaxed);
      if (item < count) body(first + item);
    }
  }
  team->barrier();
}

// Hands out aligned pieces of a scratch buffer. With no buffer, it measures what they need.
struct Carver {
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

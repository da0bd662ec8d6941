// A persistent pool. The caller works too, and waits for tasks rather than for threads, so a worker
// that the system has put aside delays nobody unless it holds a task.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace playhead {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(workers_.size()) + 1; }

  // Has one worker take no task until nothing else wants its core. A thread that is put aside with
  // a task in hand would stop all the others.
  void lend_a_core() { lending_.store(true, std::memory_order_relaxed); }

  // Calls body(task, thread) for each task in [0, tasks), in rising order of start, and returns
  // when all have ended. One caller at a time; the body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks <= 1 || workers_.empty()) {
      for (int task = 0; task < tasks; task++) body(task, 0);
      return;
    }
    const auto one = [&](int task, int, int thread) { body(task, thread); };
    begin(tasks, one);
    unclaimed_.store(tasks, std::memory_order_release);
    finish();
  }

  // Covers [0, units) with calls of body(first, end, thread). Each thread takes a share of its own
  // in order, so that it reads one long stream and keeps its rows from op to op, and then helps the
  // others. While there are others, it claims about `most` units at most, and fewer near the end.
  template <class Body>
  void split(int units, int most, const Body& body) {
    if (units <= 1 || workers_.empty()) {
      if (units > 0) body(0, units, 0);
      return;
    }
    begin(units, body);
    deal(units, most);
    finish();
  }

  template <class Body>
  void split(int units, const Body& body) {
    split(units, units, body);
  }

 private:
  using Call = void (*)(const void* body, int first, int end, int thread);

  struct alignas(8) Range {
    int first, end;
  };
  // The units that are left for one thread. It takes from the front, and others from the back.
  struct alignas(64) Share {
    std::atomic<Range> left{};
  };

  template <class Body>
  void begin(int tasks, const Body& body) {
    body_ = &body;
    call_ = [](const void* erased, int first, int end, int thread) {
      (*static_cast<const Body*>(erased))(first, end, thread);
    };
    tasks_ = tasks;
    unfinished_.store(tasks, std::memory_order_relaxed);
  }
  void deal(int units, int most);
  void finish();
  Range claim(Share& share, bool is_own);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  // Written only while no task is unfinished, and read only after claiming one.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  int tasks_ = 0;

  std::atomic<int> most_{0};
  std::vector<Share> shares_;

  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> round_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false}, lending_{false};
  std::vector<std::thread> workers_;
};

// Flushes subnormal floats to zero on this thread while it lives. They are a hundred times slower
// on some CPUs, and every thread must round alike whatever the host program has set.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();

 private:
  uint64_t saved_ = 0;
};

}  // namespace playhead

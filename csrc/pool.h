// A persistent pool. The caller works too, and waits for tasks rather than for threads, so a worker
// that the system has put aside delays nobody unless it holds a task.
#pragma once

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

  // Calls body(task, thread) for each task in [0, tasks), in rising order of start, and returns
  // when all have ended. One caller at a time; the body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1 || workers_.empty()) {
      for (int task = 0; task < tasks; task++) body(task, 0);
      return;
    }
    share(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  void share(int tasks, const void* body, Call call);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  // Written only while no task is unfinished, and read only after claiming one.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  int tasks_ = 0;

  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> round_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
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

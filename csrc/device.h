// This CPU as the ops see it: one kernel table, a pool, and scratch for each thread.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "kernels/table.h"
#include "pool.h"

namespace playhead {

// The tables that this CPU can run, fastest first.
std::vector<const KernelTable*> runnable_tables();

// Floats that are aligned to a cache line and touched only when used.
class Scratch {
 public:
  void reserve(size_t floats);
  float* data() const { return data_; }

 private:
  std::unique_ptr<float[]> storage_;
  float* data_ = nullptr;
  size_t size_ = 0;
};

class Device {
 public:
  Device(const std::string& table, int threads, bool exact = false);

  const KernelTable& kernels;
  const bool exact;  // No activation may be rounded below float32.
  Pool pool;
  // Held while anything runs on the pool or resizes the scratch.
  std::mutex busy;

  // Ops reserve when they are recorded, so that a replay allocates nothing.
  void reserve_scratch(size_t floats);
  float* scratch(int thread) const { return scratch_[thread].data(); }
  // Scratch that one phase of an op leaves for the next.
  Scratch shared;

  // Keep every thread busy with one kind of work, and return the bytes or operations done. The
  // type float16 stands for 16-bit integers.
  double read_only(std::span<const uint8_t> bytes);
  double multiply_only(int rounds, Dtype type);

 private:
  std::vector<Scratch> scratch_;
};

}  // namespace playhead

// The tests that need no Python, so that they can run on an emulated CPU.
//
// `check_kernels write FILE` saves what the baseline computes here, where the Python tests compare
// it with PyTorch. `check_kernels read FILE` holds every table of another CPU to that.
#include <cstdio>
#include <cstring>
#include <fstream>
#include <numeric>

#include "device.h"
#include "ops/blocking.h"
#include "self_check.h"

namespace playhead {
namespace {

int failures = 0;

void expect(bool holds, const std::string& what) {
  if (!holds) std::printf("FAILED: %s\n", what.c_str());
  failures += !holds;
}

Observations reference(bool write, const char* path) {
  Observations seen = observe(*runnable_tables().back(), kMostObservedRows);
  std::fstream file(path, std::ios::binary | (write ? std::ios::out : std::ios::in));
  for (auto& [kernel, values] : seen) {
    char* bytes = reinterpret_cast<char*>(values.data());
    write ? void(file.write(bytes, 4 * values.size())) : void(file.read(bytes, 4 * values.size()));
  }
  expect(file.good(), "the reference file is whole");
  return seen;
}

void matches_and_no_tile_changes_a_bit(const KernelTable& table, const Observations& expected) {
  const Observations all = observe(table, kMostObservedRows);
  const std::string name = table.name, differing = first_difference(all, expected);
  expect(differing.empty(), name + " matches the reference in " + differing);
  expect(self_check(table).empty(), name + " passes its self-check");
  for (int rows = 1; rows < kMostObservedRows; rows++) {
    const Observations some = observe(table, rows);
    for (size_t i = 0; i < some.size(); i++) {
      expect(!std::memcmp(some[i].values.data(), all[i].values.data(), 4 * some[i].values.size()),
             name + " " + some[i].kernel + " has the same bits with " + std::to_string(rows) +
                 " rows");
    }
  }
}

void the_self_check_finds_a_wrong_kernel() {
  KernelTable table = *runnable_tables().front();
  table.round_inputs = [](const PackedMatrix& matrix, const float* x, void* out) {
    runnable_tables().front()->round_inputs(matrix, x, out);
    if (matrix.takes == Inputs::blocks) static_cast<InputBlock*>(out)->offset = 0;
  };
  expect(self_check(table) == "integer matmul", "a lost offset is found");
  table = *runnable_tables().front();
  table.merge_partial = [](Partial, Partial, int, int) {};
  expect(self_check(table) == "attention", "a lost block of keys is found");
  table = *runnable_tables().front();
  table.delta_rule = [](const DeltaHead& head, const ScanRun& run, float* scratch) {
    DeltaHead faulty = head;
    faulty.is_bounded = false;
    runnable_tables().front()->delta_rule(faulty, run, scratch);
  };
  expect(self_check(table) == "delta_rule", "a wrong decay is found");
  table = *runnable_tables().front();
  table.mamba2 = [](const MambaHead& head, const ScanRun& run) {
    MambaHead faulty = head;
    faulty.most_step = 100;
    runnable_tables().front()->mamba2(faulty, run);
  };
  expect(self_check(table) == "mamba2", "a lost limit is found");
}

// Every output is in one block, and no unit is so large that the threads would end far apart.
void work_splits_finely(Pool& pool, int rows, const std::vector<int>& widths) {
  constexpr int kPanel = 16;
  const int threads = pool.threads(), across = std::reduce(widths.begin(), widths.end());
  const Blocking blocking(threads, kPanel, rows, widths);
  std::vector<std::atomic<int>> covered(across);
  std::atomic<bool> fits = true;
  pool.split(blocking.units(), [&](int first, int end, int) {
    blocking.each_block(first, end, [&](int module, Block block) {
      const int start = std::reduce(&widths[0], &widths[module], block.first_output);
      for (int i = 0; i < block.outputs; i++) covered[start + i] += block.rows;
      if (block.rows * round_up(block.outputs, kPanel) > kBlockFloats) fits = false;
    });
  });
  const std::string name = std::to_string(rows) + " rows over " + std::to_string(threads);
  expect(fits, name + " fit their scratch");
  expect(std::count(covered.begin(), covered.end(), rows) == across,
         name + " are each computed once");
  const int panels = across / kPanel * ceil_div(rows, kBlockRows);
  expect(blocking.units() >= std::min(4 * threads, panels), name + " split finely");
}

}  // namespace
}  // namespace playhead

int main(int count, char** arguments) {
  using namespace playhead;
  if (count != 3) return std::puts("usage: check_kernels write|read FILE"), 2;
  const Observations expected = reference(!std::strcmp(arguments[1], "write"), arguments[2]);
  for (const KernelTable* table : runnable_tables()) {
    matches_and_no_tile_changes_a_bit(*table, expected);
    std::printf("checked %s\n", table->name);
  }
  the_self_check_finds_a_wrong_kernel();
  for (int threads : {1, 2, 7, 64}) {
    Pool pool(threads);
    for (int rows : {1, 16, 100, 512}) {
      for (const std::vector<int>& widths : {std::vector{960}, {960, 320, 320}, {2560}, {50176}}) {
        work_splits_finely(pool, rows, widths);
      }
    }
  }
  return failures > 0;
}

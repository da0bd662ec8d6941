// Many small linears in one launch: a row's chosen experts, or one matrix for each of its heads.
// Only the matrices in use are read, each once for all the rows that use it.
#include <algorithm>
#include <numeric>

#include "ops/patched.h"

namespace playhead {
namespace {

// With fewer, the last thread to finish would keep the others waiting.
constexpr int kTasksPerThread = 4;

struct Task {
  int module;
  Block block;
};

// With expert parallelism, the modules are the experts from `first` on.
struct Share {
  int first;
  bool clears;  // Whether any other expert's result must be zeros.
};

// An item is one row's use of one matrix: number row * uses + use.
class Grouped {
 public:
  Grouped(Recording& to, Rows x, std::optional<Rows> ids, std::vector<Module> modules, Share share,
          Rows out)
      : to_(to),
        kernels_(to.device.kernels),
        x_(x),
        ids_(ids),
        out_(out),
        modules_(std::move(modules)),
        share_(share),
        inputs_(modules_[0].weight.packed.inputs),
        outputs_(modules_[0].weight.packed.outputs),
        uses_(out.width / outputs_),
        ends_(modules_.size() + 2),
        items_(size_t(to.max_rows()) * uses_) {
    for (const auto& [name, weight, bias] : modules_) {
      require(weight.device == &to.device && weight.packed.inputs == inputs_ &&
                  weight.packed.outputs == outputs_ &&
                  (bias.empty() || std::ssize(bias) == outputs_),
              "the weights differ in shape");
      sites_.push_back(to.adapters.add_site({name, Site::linear, inputs_, outputs_}));
      rounded_ = std::max(rounded_, kernels_.rounded_floats(weight.packed));
    }
    to.expect(out, uses_ * outputs_, "the output does not match the weights");
    to.expect(x, x.width == inputs_ ? inputs_ : uses_ * inputs_, "the input is misshapen");
    if (ids) to.expect(*ids, 2 * uses_, "the ids do not match the output");
    require(ids || uses_ == std::ssize(modules_), "each run needs a weight");
  }

  // The sums, then for each row its inputs, their low-rank form and their rounded form.
  size_t scratch_floats() const {
    return kBlockFloats + kBlockRows * (inputs_ + kMaxRank + rounded_);
  }

  void operator()(int rows) {
    sort_items(rows * uses_);
    list_tasks();
    to_.device.pool.run(int(tasks_.size()), [&](int task, int thread) {
      const auto& [module, block] = tasks_[task];
      if (module == elsewhere()) return clear(block);
      project(module, block, to_.device.scratch(thread));
    });
  }

 private:
  // Stands for every expert that another rank holds.
  int elsewhere() const { return int(modules_.size()); }

  int matrix_of(int item) const {
    if (!ids_) return item % uses_;
    const float* digits = (*ids_)[item / uses_] + item % uses_;
    const float id = digits[0] + kIdBase * digits[uses_] - float(share_.first);
    return id >= 0 && id < float(modules_.size()) ? int(id) : elsewhere();
  }

  // By matrix, and within one by row, so that an adapter's rows stay together.
  void sort_items(int count) {
    std::ranges::fill(ends_, 0);
    for (int item = 0; item < count; item++) ends_[matrix_of(item) + 1]++;
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    for (int item = 0; item < count; item++) items_[ends_[matrix_of(item)]++] = item;
  }

  void list_tasks() {
    const int matrices = int(modules_.size()), unit = 4 * kernels_.panel;
    int used = 0;
    for (int i = 0; i < matrices; i++) used += ends_[i] > (i ? ends_[i - 1] : 0);
    const int parts = ceil_div(kTasksPerThread * to_.device.pool.threads(), std::max(used, 1));
    tasks_.clear();
    for (int i = 0, first = 0; i < matrices; i++) {
      while (first < ends_[i]) {
        const int left = ends_[i] - first, rows = ceil_div(left, ceil_div(left, kBlockRows));
        const int width =
            std::min(round_up(ceil_div(outputs_, parts), unit), kBlockFloats / rows / unit * unit);
        for (int output = 0; output < outputs_; output += width) {
          tasks_.push_back({i, {first, rows, output, std::min(width, outputs_ - output)}});
        }
        first += rows;
      }
    }
    const int end = ends_[elsewhere()];
    for (int first = ends_[matrices - 1]; share_.clears && first < end; first += kBlockRows) {
      tasks_.push_back({elsewhere(), {first, std::min(kBlockRows, end - first), 0, outputs_}});
    }
  }

  void clear(Block block) const {
    for (int item : std::span(items_).subspan(block.first_row, block.rows)) {
      std::fill_n(out_.data + size_t(item) * outputs_, outputs_, 0.f);
    }
  }

  // A task gathers and rounds its own inputs: repeating that costs less than another barrier.
  void project(int module, Block block, float* scratch) const {
    const PackedMatrix& weight = modules_[module].weight.packed;
    const int* items = &items_[block.first_row];
    const Rows sums{scratch, block.rows, round_up(block.outputs, kernels_.panel)};
    const Rows x{scratch + kBlockFloats, block.rows, inputs_};
    float* shrunk = x[kBlockRows];
    const Rows rounded{shrunk + kBlockRows * kMaxRank, block.rows,
                       int(kernels_.rounded_floats(weight))};
    for (int i = 0; i < block.rows; i++) {
      const int run = x_.width == inputs_ ? 0 : items[i] % uses_;
      std::copy_n(x_[items[i] / uses_] + run * inputs_, inputs_, x[i]);
      if (rounded.width) kernels_.round_inputs(weight, x[i], rounded[i]);
    }
    multiply_block(kernels_, weight, rounded.width ? rounded.data : x.data, block, sums);

    const auto add_bias = [&](Floats bias, int first, int end) {
      for (int i = first; !bias.empty() && i < end; i++) {
        kernels_.add(sums[i], &bias[block.first_output], sums[i], block.outputs);
      }
    };
    for (int first = 0, end; first < block.rows; first = end) {
      const int slot = to_.adapter_slot(items[first] / uses_);
      for (end = first + 1; end < block.rows && to_.adapter_slot(items[end] / uses_) == slot;)
        end++;
      const Patch* patch = to_.adapters.patch(slot, sites_[module]);
      if (!patch) {
        add_bias(modules_[module].bias, first, end);
        continue;
      }
      if (const int rank = patch->rank()) {
        kernels_.shrink(patch->down.data, rank, inputs_, patch->scale, x[first], end - first,
                        shrunk);
      }
      apply_patch(kernels_, *patch, x, shrunk,
                  {first, end - first, block.first_output, block.outputs},
                  {sums[first], end - first, sums.width});
      add_bias(patch->bias.empty() ? modules_[module].bias : patch->bias, first, end);
    }
    for (int i = 0; i < block.rows; i++) {
      std::copy_n(sums[i], block.outputs,
                  out_.data + size_t(items[i]) * outputs_ + block.first_output);
    }
  }

  const Recording& to_;
  const KernelTable& kernels_;
  Rows x_;
  std::optional<Rows> ids_;
  Rows out_;
  std::vector<Module> modules_;
  Share share_;
  int inputs_, outputs_, uses_;
  size_t rounded_ = 0;  // The floats of a row's rounded inputs.
  std::vector<int> sites_, ends_, items_;
  std::vector<Task> tasks_;
};

void record_grouped(Recording& to, const Arguments& given) {
  auto modules = given.get<std::vector<Module>>("modules");
  require(!modules.empty(), "it needs a weight");
  const Share share{given.get<int>("first"), given.get<bool>("clears")};
  Grouped grouped(to, given.input(0), given.optional_input(1), std::move(modules), share,
                  given.output(0));
  const size_t scratch = grouped.scratch_floats();
  to.append(std::move(grouped), scratch);
}

const Registration kGrouped("grouped", record_grouped);

}  // namespace
}  // namespace playhead

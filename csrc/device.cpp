#include "device.h"

#include "arrays.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace playhead {

// clang-format off
namespace baseline { extern const KernelTable kTable; }
namespace avx2 { extern const KernelTable kTable; }
namespace avx2_vnni { extern const KernelTable kTable; }
namespace avx512_vnni { extern const KernelTable kTable; }
namespace avx512_bf16 { extern const KernelTable kTable; }
namespace avx512 { extern const KernelTable kTable; }
namespace neon { extern const KernelTable kTable; }
namespace neon_dotprod { extern const KernelTable kTable; }
namespace neon_bf16 { extern const KernelTable kTable; }
// clang-format on

namespace {

constexpr int kMaxThreads = 1024;

const KernelTable& find_table(const std::string& name) {
  for (const KernelTable* table : runnable_tables()) {
    if (name == table->name) return *table;
  }
  throw std::invalid_argument("this CPU cannot run the '" + name + "' kernels");
}

int checked_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to 1024");
  return threads;
}

}  // namespace

std::vector<const KernelTable*> runnable_tables() {
  std::vector<const KernelTable*> tables;
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (__builtin_cpu_supports("avx512bf16")) tables.push_back(&avx512_bf16::kTable);
        tables.push_back(&avx512_vnni::kTable);
      }
      tables.push_back(&avx512::kTable);
    }
    constexpr unsigned kAvxVnni = 1 << 4;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & kAvxVnni)) {
      tables.push_back(&avx2_vnni::kTable);
    }
    tables.push_back(&avx2::kTable);
  }
#elif defined(__aarch64__)
#if defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14;
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & kBf16) tables.push_back(&neon_bf16::kTable);
    tables.push_back(&neon_dotprod::kTable);
  }
#elif defined(__APPLE__)
  tables.push_back(&neon_dotprod::kTable);
#endif
  tables.push_back(&neon::kTable);
#endif
  tables.push_back(&baseline::kTable);
  return tables;
}

void Scratch::reserve(size_t floats) {
  if (floats <= size_) return;
  constexpr size_t kLine = 64;
  storage_.reset(new float[floats + kLine / sizeof(float)]);
  data_ = storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) % kLine / sizeof(float);
  size_ = floats;
}

Device::Device(const std::string& table, int threads, bool exact)
    : kernels(find_table(table)), exact(exact), pool(checked_threads(threads)), scratch_(threads) {}

void Device::reserve_scratch(size_t floats) {
  for (Scratch& scratch : scratch_) scratch.reserve(floats);
}

double Device::read_only(std::span<const uint8_t> bytes) {
  const std::lock_guard lock(busy);
  const size_t share = bytes.size() / pool.threads();
  pool.run(pool.threads(), [&](int task, int) { kernels.read_only(&bytes[task * share], share); });
  return double(bytes.size());
}

double Device::multiply_only(int rounds, Dtype type) {
  const auto loop = type == Dtype::float32    ? kernels.multiply_only
                    : type == Dtype::bfloat16 ? kernels.bfloat16_only
                    : type == Dtype::float16  ? kernels.shorts_only
                                              : kernels.dot_only;
  const std::lock_guard lock(busy);
  std::vector<double> done(pool.threads());
  pool.run(pool.threads(), [&](int task, int) {
    float seed[] = {0.5f, 1.f};
    done[task] = loop(rounds, seed);
  });
  return done[0] * pool.threads();
}

}  // namespace playhead

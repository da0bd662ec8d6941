#include "pool.h"

#include <chrono>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace playhead {
namespace {

// Longer than the gap between two ops or two steps, and short enough that an idle pool is asleep.
constexpr std::chrono::microseconds kSpinTime{500};

// About a microsecond of pauses, after which the core is offered to whoever else wants it.
constexpr int kPausesPerYield = 64;

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether `done` came true within the spin time.
template <class Done>
bool spin_until(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < kPausesPerYield; i++) {
      if (done()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Leaves the core idle for a moment, so that a thread which wakes is put on it. Then offers it to
// others, until no offer has been taken for a while.
void stand_aside() {
  using namespace std::chrono_literals;
  constexpr auto kMoment = 30us, kTakenOffer = 15us, kLongest = 10'000us;
  const auto now = std::chrono::steady_clock::now;
  std::this_thread::sleep_for(kMoment);
  const auto start = now();
  for (auto last = start, taken = start; last - taken < kMoment && last - start < kLongest;) {
    std::this_thread::yield();
    const auto before = std::exchange(last, now());
    if (last - before > kTakenOffer) taken = last;
  }
}

}  // namespace

Pool::Pool(int threads) : shares_(std::max(threads, 1)) {
  try {
    for (int thread = 1; thread < threads; thread++) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  round_++;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::deal(int units, int most) {
  most_.store(most, std::memory_order_relaxed);
  const auto start = [&](int64_t thread) {
    return int((units * thread + threads() - 1) / threads());
  };
  for (int thread = 0; thread < threads(); thread++) {
    const Range range{start(thread), start(thread + 1)};
    if (range.first < range.end) shares_[thread].left.store(range, std::memory_order_release);
  }
}

// The owner takes two thirds of what is left, and a helper takes half.
Pool::Range Pool::claim(Share& share, bool is_own) {
  for (Range left = share.left.load(std::memory_order_acquire); left.first < left.end;) {
    const int size = left.end - left.first, most = most_.load(std::memory_order_relaxed);
    const int count = std::min(most, is_own ? size - (size + 1) / 3 : size - size / 2);
    const int cut = is_own ? left.first + count : left.end - count;
    const Range front{left.first, cut}, back{cut, left.end};
    if (share.left.compare_exchange_weak(left, is_own ? back : front)) return is_own ? front : back;
  }
  return {};
}

void Pool::finish() {
  round_++;
  if (sleepers_ > 0) round_.notify_all();
  take_tasks(0);
  if (spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) return;
  for (int left; (left = unfinished_) != 0;) unfinished_.wait(left);
}

void Pool::take_tasks(int thread) {
  int finished = 0;
  for (int left; unclaimed_.load(std::memory_order_relaxed) > 0 &&
                 (left = unclaimed_.fetch_sub(1, std::memory_order_acq_rel)) > 0;
       finished++) {
    call_(body_, tasks_ - left, tasks_ - left + 1, thread);
  }
  for (size_t i = 0; i < shares_.size(); i++) {
    Share& share = shares_[(thread + i) % shares_.size()];
    for (Range taken = claim(share, i == 0); taken.first < taken.end;
         taken = claim(share, i == 0)) {
      call_(body_, taken.first, taken.end, thread);
      finished += taken.end - taken.first;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

void Pool::serve(int thread) {
  const FlushSubnormals flush;
  for (int seen = 0;;) {
    if (!spin_until([&] { return round_.load(std::memory_order_acquire) != seen; })) {
      sleepers_++;
      round_.wait(seen);
      sleepers_--;
    }
    seen = round_;
    if (stopping_) return;
    if (thread == 1 && lending_.load(std::memory_order_relaxed)) {
      lending_.store(false, std::memory_order_relaxed);
      stand_aside();
    }
    take_tasks(thread);
  }
}

#if defined(__x86_64__)
FlushSubnormals::FlushSubnormals() : saved_(_mm_getcsr()) {
  _mm_setcsr(0x9fc0);  // Exceptions masked, round to nearest, subnormals in and out as zero.
}
FlushSubnormals::~FlushSubnormals() { _mm_setcsr(unsigned(saved_)); }
#elif defined(__aarch64__)
FlushSubnormals::FlushSubnormals() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
}
FlushSubnormals::~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
FlushSubnormals::FlushSubnormals() = default;
FlushSubnormals::~FlushSubnormals() = default;
#endif

}  // namespace playhead

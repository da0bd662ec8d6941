// The arithmetic steps of the op Elementwise.
#pragma once

#include "kernels/math.h"

namespace playhead::PLAYHEAD_ISA {

inline void elementwise(const Arithmetic& step, const float* a, const float* b, float* out,
                        int count) {
  const auto unary = [&](auto function) {
    each_vector(count, [&](int i, auto io) { io.put(out + i, function(io.get(a + i))); });
  };
  const auto binary = [&](auto function) {
    each_vector(count,
                [&](int i, auto io) { io.put(out + i, function(io.get(a + i), io.get(b + i))); });
  };
  const Vec low = splat(step.low), high = splat(step.high);
  switch (step.kind) {
    case Arithmetic::add:
      return binary([](Vec x, Vec y) { return x + y; });
    case Arithmetic::multiply:
      return binary([](Vec x, Vec y) { return x * y; });
    case Arithmetic::clamp:
      return unary([&](Vec x) { return x < low ? low : x > high ? high : x; });
    case Arithmetic::sigmoid:
      return unary([](Vec x) { return 1.f / (1.f + exp(-x)); });
    case Arithmetic::silu:
      return unary([](Vec x) { return silu(x); });
    case Arithmetic::gelu:
      return unary([](Vec x) { return gelu(x); });
    case Arithmetic::exact_gelu:
      return unary([](Vec x) { return exact_gelu(x); });
    case Arithmetic::tanh:
      return unary([](Vec x) { return tanh(x); });
    case Arithmetic::exp:
      return unary([](Vec x) { return exp(x); });
    case Arithmetic::softplus:
      return unary([](Vec x) { return softplus(x); });
    case Arithmetic::sqrt:
      return unary([](Vec x) { return sqrt(x); });
    case Arithmetic::log:
      return unary([](Vec x) { return log(x); });
    case Arithmetic::floor:
      return unary([](Vec x) { return floor(x); });
  }
}

}  // namespace playhead::PLAYHEAD_ISA

// Exponential and logarithm over vectors, to about one part in ten million.
#pragma once

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

// Gives 0 below -87 (minus infinity included), stops growing above 88, and keeps NaN.
PLAYHEAD_INLINE Vec exp(Vec x) {
  const Vec round = splat(0x1.8p23f);  // Adding it leaves the nearest integer in the low bits.
  const Vec capped = splat(88.f) < x ? splat(88.f) : x;
  const Vec shifted = fma(capped, splat(1.44269504f), round);
  const Vec n = shifted - round;
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  const Vec r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0.693145752f), capped));
  Vec series = fma(splat(1.f / 720), r, splat(1.f / 120));
  series = fma(series, r, splat(1.f / 24));
  series = fma(series, r, splat(1.f / 6));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1.f));
  series = fma(series, r, splat(1.f));
  const Vec power = Vec((Bits(shifted) + 127) << 23);
  return x < splat(-87.f) ? Vec{} : series * power;
}

// -ln(1 - v) for v in (0, 1), keeping its precision where v is tiny.
PLAYHEAD_INLINE Vec minus_log_complement(Vec v) {
  // 1 - v = m * 2^e with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh((m - 1) / (m + 1)).
  const Ints bits = Ints(1.f - v);
  const Ints e = (bits - 0x3f3504f3) >> 23;
  const Vec below_one = e == 0 ? v : 1.f - Vec(Bits(bits) - (Bits(e) << 23));
  const Vec s = below_one / (2.f - below_one), s2 = s * s;
  Vec series = fma(splat(2.f / 9), s2, splat(2.f / 7));
  series = fma(series, s2, splat(2.f / 5));
  series = fma(series, s2, splat(2.f / 3));
  series = fma(series, s2, splat(2.f));
  return fma(__builtin_convertvector(e, Vec), splat(-0.693147181f), series * s);
}

}  // namespace playhead::PLAYHEAD_ISA

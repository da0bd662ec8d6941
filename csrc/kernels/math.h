// Elementary functions and activations over vectors, to a few parts in ten million.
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

// 2 atanh(s), for s within 0.172 of zero, over s.
PLAYHEAD_INLINE Vec twice_atanh_ratio(Vec s) {
  const Vec s2 = s * s;
  Vec series = fma(splat(2.f / 9), s2, splat(2.f / 7));
  series = fma(series, s2, splat(2.f / 5));
  series = fma(series, s2, splat(2.f / 3));
  return fma(series, s2, splat(2.f));
}

// -ln(1 - v) for v in (0, 1), keeping its precision where v is tiny.
PLAYHEAD_INLINE Vec minus_log_complement(Vec v) {
  // 1 - v = m * 2^e with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh((m - 1) / (m + 1)).
  const Ints bits = Ints(1.f - v);
  const Ints e = (bits - 0x3f3504f3) >> 23;
  const Vec below_one = e == 0 ? v : 1.f - Vec(Bits(bits) - (Bits(e) << 23));
  const Vec s = below_one / (2.f - below_one);
  return fma(__builtin_convertvector(e, Vec), splat(-0.693147181f), twice_atanh_ratio(s) * s);
}

PLAYHEAD_INLINE Vec log(Vec x) {
  // x = m * 2^e, as above. Only the bits of a positive number are taken apart.
  const Ints bits = Ints(x > 0.f ? x : splat(1.f)), e = (bits - 0x3f3504f3) >> 23;
  const Vec m = Vec(Bits(bits) - (Bits(e) << 23)), s = (m - 1.f) / (m + 1.f);
  const Vec y = fma(__builtin_convertvector(e, Vec), splat(0.693147181f), twice_atanh_ratio(s) * s);
  const Vec otherwise = x == 0.f ? splat(-kInfinity) : splat(__builtin_nanf(""));
  return x == kInfinity ? x : x > 0.f ? y : otherwise;
}

// ln(1 + exp(x)), by ln(1 + u) = -ln(1 - u / (1 + u)).
PLAYHEAD_INLINE Vec softplus(Vec x) {
  const Vec u = exp(-max(x, -x));
  return max(Vec{}, x) + minus_log_complement(u / (1.f + u));
}

PLAYHEAD_INLINE Vec silu(Vec x) { return x / (1.f + exp(-x)); }

// The tanh form of GELU, which is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)).
PLAYHEAD_INLINE Vec gelu(Vec x) {
  return x / (1.f + exp(-(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)))));
}

// x times the normal distribution's integral, whose tail is Abramowitz and Stegun's 26.2.17.
PLAYHEAD_INLINE Vec exact_gelu(Vec x) {
  const Vec size = max(x, -x), t = 1.f / fma(size, splat(0.2316419f), splat(1.f));
  Vec series = fma(splat(0.530702715f), t, splat(-0.726576014f));
  series = fma(series, t, splat(0.710706871f));
  series = fma(series, t, splat(-0.142248368f));
  series = fma(series, t, splat(0.127414796f));
  return max(Vec{}, x) - size * t * series * exp(-0.5f * x * x);
}

// Near zero the quotient would cancel, so a series stands in.
PLAYHEAD_INLINE Vec tanh(Vec x) {
  const Vec decayed = exp(-2.f * max(x, -x)), size = (1.f - decayed) / (1.f + decayed), x2 = x * x;
  Vec series = fma(splat(62.f / 2835), x2, splat(-17.f / 315));
  series = fma(series, x2, splat(2.f / 15));
  series = fma(series, x2, splat(-1.f / 3));
  return x2 < 1.f / 16 ? fma(series * x2, x, x) : x < 0.f ? -size : size;
}

// With -fno-math-errno this is one instruction.
PLAYHEAD_INLINE Vec sqrt(Vec x) {
  Vec roots;
  for (int i = 0; i < kLanes; i++) roots[i] = __builtin_sqrtf(x[i]);
  return roots;
}

// From 2^23 on, every float is a whole number.
PLAYHEAD_INLINE Vec floor(Vec x) {
  const Ints is_small = max(x, -x) < 0x1p23f;
  const Vec cut = __builtin_convertvector(__builtin_convertvector(is_small ? x : Vec{}, Ints), Vec);
  return is_small ? (cut > x ? cut - 1.f : cut) : x;
}

}  // namespace playhead::PLAYHEAD_ISA

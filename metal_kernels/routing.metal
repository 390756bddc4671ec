// Helpers placed before the kernels that choose experts. The router's output is padded to 8 or more
// logits, so it is always in `device` memory.

// Called by a whole SIMD group. Lane r gets the expert that is ranked r, for each r below `ranks`:
// the best first, and the lowest number on a tie. It is in range even if the logits are NaN.
template <typename T, uint EXPERTS>
METAL_FUNC uint qn_ranked_expert(const device T* logits, uint ranks, uint lane) {
  constexpr uint PER_LANE = (EXPERTS + 31) / 32;
  uint keys[PER_LANE];  // Integers in the order of the logits, with zero for no expert.
#pragma unroll
  for (uint i = 0; i < PER_LANE; ++i) {
    const uint expert = i * 32 + lane;
    const float logit = static_cast<float>(logits[metal::min(expert, EXPERTS - 1)]);
    const uint bits = as_type<uint>(logit);
    keys[i] = expert >= EXPERTS ? 0u : bits >> 31 ? 0u - bits : bits | 1u << 31;
  }
  uint own = 0;
  for (uint rank = 0; rank < ranks; ++rank) {
    uint best = 0;
    uint candidate = 0;
#pragma unroll
    for (uint i = 0; i < PER_LANE; ++i) {
      candidate = keys[i] > best ? i * 32 + lane : candidate;
      best = metal::max(best, keys[i]);
    }
    const uint winning = simd_max(best);
    const uint winner = simd_min(best == winning ? candidate : EXPERTS - 1);
#pragma unroll
    for (uint i = 0; i < PER_LANE; ++i) {
      keys[i] = i * 32 + lane == winner ? 0u : keys[i];
    }
    own = lane == rank ? winner : own;
  }
  return own;
}

// Called by a whole SIMD group. Writes one token's TOP experts, and their weights followed by the
// shared expert's, whose logit follows the experts'.
template <typename T, uint EXPERTS, uint TOP, bool NORMALIZE>
METAL_FUNC void qn_route(const device T* logits, device uint* chosen, device float* weights,
                         uint lane) {
  const uint expert = qn_ranked_expert<T, EXPERTS>(logits, TOP, lane);
  const float logit = lane < TOP ? static_cast<float>(logits[expert]) : -INFINITY;
  const float peak = simd_max(logit);
  const float own_mass = metal::precise::exp(logit - peak);
  float mass = NORMALIZE ? own_mass : 0.0f;
  for (uint other = lane; !NORMALIZE && other < EXPERTS; other += 32) {
    mass += metal::precise::exp(static_cast<float>(logits[other]) - peak);
  }
  mass = simd_sum(mass);
  if (lane < TOP) {
    chosen[lane] = expert;
    weights[lane] = own_mass / mass;
  }
  if (lane == 0) {
    weights[TOP] = qn_sigmoid(static_cast<float>(logits[EXPERTS]));
  }
}

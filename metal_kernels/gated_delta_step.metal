// Up to MOST tokens through a whole GatedDeltaNet mixer: conv, query and key norms, gates,
// recurrence and gated norm. One threadgroup per sequence and value head.
// Without KEEPS_STATE it only verifies a block. Without READS_OUT it only folds each sequence's
// first `counts` tokens into the state.

constexpr uint THREADS = 256;
constexpr uint CHANNELS = 2 * HK * DK + HV * DV;
constexpr uint GATES = CHANNELS + HV * DV;
constexpr uint PAST = TAPS - 1;
// Eight lanes share two rows of the state, so that a dot product takes three shuffles.
constexpr uint LANES = 8;
constexpr uint ROWS = 2;
constexpr uint PACKS = DK / LANES / 4;
typedef qn_pack<float, 4> Four;

// This head's query, key and value. The readout replaces the value.
threadgroup Four mixed[MOST][(2 * DK + DV) / 4];
#define MIXED(t, i) mixed[t][(i) / 4].values[(i) % 4]
threadgroup float betas[MOST];
threadgroup float decays[MOST];

const uint worker = thread_position_in_threadgroup.x;
const uint lane = thread_index_in_simdgroup;
const size_t batch = threadgroup_position_in_grid.x / HV;
const uint head = threadgroup_position_in_grid.x % HV;
const uint key_head = head / (HV / HK);
const uint length = MOST == 1 ? 1 : uint(projected_shape[1]);
const size_t row = batch * length * WIDTH;
#if READS_OUT
const uint tokens = length;
#else
const uint tokens = counts[batch];
#endif

for (uint i = worker; i < 2 * DK + DV; i += THREADS) {
  const bool is_value = i >= 2 * DK;
  const uint channel = is_value ? 2 * HK * DK + head * DV + (i - 2 * DK)
                                : ((i / DK) * HK + key_head) * DK + i % DK;
  float seen[PAST + MOST];
#pragma unroll
  for (uint n = 0; n < PAST + MOST; ++n) {
    seen[n] = n < PAST ? static_cast<float>(conv_state[(batch * PAST + n) * CHANNELS + channel])
                       : static_cast<float>(
                             projected[row + metal::min(n - PAST, length - 1) * WIDTH + channel]);
  }
#pragma unroll
  for (uint t = 0; t < MOST; ++t) {
    if (t < tokens) {
      float sum = 0.0f;
#pragma unroll
      for (uint tap = 0; tap < TAPS; ++tap) {
        sum += seen[t + tap] * taps[tap * CHANNELS + channel];
      }
      MIXED(t, i) = qn_silu(sum);
    }
  }
#if KEEPS_STATE
  // Several heads read one query and key; the first of them updates its conv state.
  if (is_value || head % (HV / HK) == 0) {
#pragma unroll
    for (uint n = 0; n < PAST + MOST; ++n) {
      if (tokens <= n && n < tokens + PAST) {
        next_conv_state[(batch * PAST + n - tokens) * CHANNELS + channel] = static_cast<T>(seen[n]);
      }
    }
  }
#endif
}
if (THREADS - 1 - worker < tokens) {  // The last threads have the least to do above.
  const uint t = THREADS - 1 - worker;
  const size_t gate = row + t * WIDTH + GATES + head;
  betas[t] = qn_sigmoid(static_cast<float>(projected[gate]));
  decays[t] = qn_decay(rate[head], static_cast<float>(projected[gate + HV]) + dt_bias[head]);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Each SIMD group takes one token's query or key at a time.
for (uint n = simdgroup_index_in_threadgroup; n < 2 * tokens; n += THREADS / 32) {
  float squares = 0.0f;
#pragma unroll
  for (uint i = 0; i < DK; i += 32) {
    squares += MIXED(n / 2, n % 2 * DK + i + lane) * MIXED(n / 2, n % 2 * DK + i + lane);
  }
  const float scale =
      qn_unit_scale(simd_sum(squares)) * (n % 2 ? 1.0f : metal::precise::rsqrt(float(DK)));
#pragma unroll
  for (uint i = 0; i < DK; i += 32) {
    MIXED(n / 2, n % 2 * DK + i + lane) *= scale;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint first = worker / LANES * ROWS; first < DV; first += THREADS / LANES * ROWS) {
  const size_t cell = ((batch * HV + head) * DV + first) * (DK / 4) + lane % LANES;
  Four memory[ROWS][PACKS];
#pragma unroll
  for (uint n = 0; n < ROWS * PACKS; ++n) {
    memory[n / PACKS][n % PACKS] = reinterpret_cast<const device Four*>(state)[cell + n * LANES];
  }
  for (uint t = 0; t < tokens; ++t) {
    const float keep = decays[t];
    Four key[PACKS];
    float sums[ROWS] = {};
#pragma unroll
    for (uint p = 0; p < PACKS; ++p) {
      key[p] = mixed[t][DK / 4 + p * LANES + lane % LANES];
#pragma unroll
      for (uint n = 0; n < ROWS * 4; ++n) {
        sums[n / 4] += memory[n / 4][p].values[n % 4] * key[p].values[n % 4];
      }
    }
    float delta[ROWS];
#pragma unroll
    for (uint r = 0; r < ROWS; ++r) {
      const float recalled = keep * qn_sum_of_eight(sums[r]);
      delta[r] = (MIXED(t, 2 * DK + first + r) - recalled) * betas[t];
      sums[r] = 0.0f;
    }
#pragma unroll
    for (uint p = 0; p < PACKS; ++p) {
      const Four query = mixed[t][p * LANES + lane % LANES];
#pragma unroll
      for (uint n = 0; n < ROWS * 4; ++n) {
        const float updated =
            memory[n / 4][p].values[n % 4] * keep + key[p].values[n % 4] * delta[n / 4];
        memory[n / 4][p].values[n % 4] = updated;
        sums[n / 4] += updated * query.values[n % 4];
      }
    }
#if READS_OUT
    const float upper = qn_sum_of_eight(sums[0]);
    const float lower = qn_sum_of_eight(sums[1]);
    if (lane % LANES < ROWS) {
      MIXED(t, 2 * DK + first + lane % LANES) = lane % LANES ? lower : upper;
    }
#endif
  }
#if KEEPS_STATE
#pragma unroll
  for (uint n = 0; n < ROWS * PACKS; ++n) {
    reinterpret_cast<device Four*>(next_state)[cell + n * LANES] = memory[n / PACKS][n % PACKS];
  }
#endif
}

#if READS_OUT
threadgroup_barrier(mem_flags::mem_threadgroup);
for (uint t = simdgroup_index_in_threadgroup; t < tokens; t += THREADS / 32) {
  float z[DV / 32];
  float squares = 0.0f;
#pragma unroll
  for (uint i = 0; i < DV / 32; ++i) {
    z[i] = static_cast<float>(projected[row + t * WIDTH + CHANNELS + head * DV + i * 32 + lane]);
    squares += MIXED(t, 2 * DK + i * 32 + lane) * MIXED(t, 2 * DK + i * 32 + lane);
  }
  const float scale = metal::precise::rsqrt(simd_sum(squares) / float(DV) + EPS);
#pragma unroll
  for (uint i = 0; i < DV / 32; ++i) {
    const uint column = i * 32 + lane;
    gated[((batch * tokens + t) * HV + head) * DV + column] =
        static_cast<T>(MIXED(t, 2 * DK + column) * scale * gain[column] * qn_gate<SIGMOID>(z[i]));
  }
}
#endif

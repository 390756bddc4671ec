// Samples from each position's sorted candidates: temperature, top-k, top-p, min-p, and then the
// best score after Gumbel noise. One SIMD group per position. The noise is what MLX's generator
// gives that token, in an array of the whole vocabulary.

const uint lane = thread_index_in_simdgroup;
const uint length = uint(values_shape[1]);
const uint count = uint(values_shape[2]);
const size_t position = threadgroup_position_in_grid.x;
const size_t row = position / length * table_shape[1];
const size_t start = position * count;

const float temperature = as_type<float>(table[row + TEMPERATURE]);
const uint kept = metal::min(uint(as_type<float>(table[row + TOP_K])), count);
const float highest = values[start] / temperature;
const uint low = table[row + KEY + 1] + uint(position % length);
const uint high = table[row + KEY] + (low < table[row + KEY + 1] ? 1 : 0);
const uint keys[3] = {high, low, high ^ low ^ 0x1bd11bdau};
const uint turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
const uint size = numbers[0];
const uint middle = (size + 1) / 2;

float best = -INFINITY;
uint winner = count;
for (uint rank = lane; rank < kept; rank += 32) {
  float mass = 0.0f;
  float mass_before = 0.0f;
  for (uint other = 0; other < kept; ++other) {
    const float share = metal::precise::exp(values[start + other] / temperature - highest);
    mass += share;
    mass_before += other < rank ? share : 0.0f;
  }
  const float score = values[start + rank] / temperature;
  const bool competes = mass_before / mass < as_type<float>(table[row + TOP_P]) &&
                        metal::precise::exp(score - highest) >= as_type<float>(table[row + MIN_P]);

  // Threefry-2x32 turns a pair of counters, half the vocabulary apart, into the bits of both.
  const uint token = candidates[start + rank];
  const uint pair = token % middle;
  uint left = pair + keys[0];
  uint right = (pair + middle < size ? pair + middle : 0) + keys[1];
#pragma unroll
  for (uint n = 0; n < 20; ++n) {
    left += right;
    right = (right << turns[n % 8] | right >> (32 - turns[n % 8])) ^ left;
    if (n % 4 == 3) {
      left += keys[(n / 4 + 1) % 3];
      right += keys[(n / 4 + 2) % 3] + n / 4 + 1;
    }
  }
  const float unit = metal::min(float(token < middle ? left : right) / 4294967296.0f, 0.99999994f);
  const float noise = -metal::precise::log(-metal::precise::log(unit));
  const float drawn = kept > 1 ? score + noise : 0.0f;
  if (competes && drawn > best) {
    best = drawn;
    winner = rank;
  }
}
winner = simd_min(best == simd_max(best) ? winner : count);
if (lane == 0) {
  tokens[position] = candidates[start + (winner < count ? winner : 0)];
}

// x [rows, WIDTH] times a quantized matrix's transpose, in 8 x 8 SIMD-group matrices of 16 bits.
// The levels are multiplied as they are, four bits at a time, and each group's scale and offset
// apply to its sum. A threadgroup multiplies 8 * BLOCKS rows of x by 8 * TILES rows of the matrix,
// along which its SPLIT SIMD groups take turns, with TAKE (1 or 2) groups of weights each.

constexpr uint SCALES = WIDTH / GROUP;
constexpr uint RUNS = SCALES / TAKE;
// A group is cut into eight slots of STEPS neighbours, and each product takes one from every slot.
constexpr uint STEPS = GROUP / 8;
constexpr uint WORDS = 2 * STEPS * BITS / 32;  // A lane's two slots.
constexpr uint BASES = BITS == 4 ? BASE : 17 * BASE;  // What the bases add to a level.
typedef qn_pack<uint, WORDS> Levels;
typedef qn_pack<uint, STEPS / 2> Inputs;

threadgroup float partial[SPLIT][TILES * 64];

const uint lane = thread_index_in_simdgroup;
const uint group = simdgroup_index_in_threadgroup;
const uint row = QN_MATRIX_ROW(lane);
const uint column = QN_MATRIX_COLUMN(lane);
const uint rows = numbers[0];
const uint outputs = packed_shape[0];
// Threadgroups that read the same weights are neighbours, so that they share the GPU's cache.
const uint first_row = threadgroup_position_in_grid.x * BLOCKS * 8;
// The last threadgroup steps back to fit the matrix, and writes only the outputs that are its own.
const uint own = threadgroup_position_in_grid.y * TILES * 8;
const uint first = metal::min(own, outputs - TILES * 8);
const size_t cell = size_t(first + row) * SCALES;
const auto levels = reinterpret_cast<const device Levels*>(packed) + cell * 4 + column / 2;
const auto scale_pairs = reinterpret_cast<const device uint*>(scales) + cell / 2;
const auto offset_pairs = reinterpret_cast<const device uint*>(offsets) + cell / 2;
const auto inputs = reinterpret_cast<const device Inputs*>(x);
uint slots[BLOCKS][2];  // Where this lane's inputs begin. Spare rows repeat the last.
#pragma unroll
for (uint i = 0; i < BLOCKS * 2; ++i) {
  const uint input_row = first_row + i / 2 * 8 + QN_RIGHT_COLUMN(lane, i % 2);
  slots[i / 2][i % 2] = metal::min(input_row, rows - 1) * SCALES * 8 + QN_RIGHT_ROW(lane, i % 2);
}

// The test keeps this in a register: an instruction takes only one constant, and the mask is one.
const uint bases = outputs > 0 ? BASE_BITS * 0x10001u : 0u;
const uint high_bases = bases + (4u << MANTISSA) * 0x10001u;  // Sixteen times as much.
const uint ones = as_type<ushort>(static_cast<T>(1.0f)) * 0x10001u;
float sums[BLOCKS][TILES][2] = {};
Levels next_words[TILES][TAKE] = {};
uint next_scale[TILES] = {};
uint next_offset[TILES] = {};
Inputs next_values[TAKE][BLOCKS][2] = {};
// Each turn loads the next turn's weights and inputs, so the first turn has none to multiply.
#pragma unroll 1
for (uint next = group; next < RUNS + SPLIT; next += SPLIT) {
  uint words[TILES][TAKE][WORDS];  // Each has 16 bits of either slot.
  uint scale[TILES];
  uint offset[TILES];
#pragma unroll
  for (uint i = 0; i < TILES * TAKE; ++i) {
    const Levels pack = next_words[i / TAKE][i % TAKE];
#pragma unroll
    for (uint w = 0; w < WORDS; ++w) {
      words[i / TAKE][i % TAKE][w] =
          qn_halves(pack.values[w / 2], w, pack.values[(WORDS + w) / 2], WORDS + w);
    }
    scale[i / TAKE] = next_scale[i / TAKE];
    offset[i / TAKE] = next_offset[i / TAKE];
  }
  Inputs values[TAKE][BLOCKS][2];
#pragma unroll
  for (uint g = 0; g < TAKE; ++g) {
#pragma unroll
    for (uint i = 0; i < BLOCKS * 2; ++i) {
      values[g][i / 2][i % 2] = next_values[g][i / 2][i % 2];
    }
  }
  if (next < RUNS) {
#pragma unroll
    for (uint g = 0; g < TAKE; ++g) {
#pragma unroll
      for (uint i = 0; i < BLOCKS * 2; ++i) {
        next_values[g][i / 2][i % 2] = (inputs + (slots[i / 2][i % 2] + next * TAKE * 8))[g * 8];
      }
    }
#pragma unroll
    for (uint t = 0; t < TILES; ++t) {
#pragma unroll
      for (uint g = 0; g < TAKE; ++g) {
        next_words[t][g] = (levels + next * TAKE * 4)[(t * 8 * SCALES + g) * 4];
      }
      next_scale[t] = (scale_pairs + next * TAKE / 2)[t * 4 * SCALES];
      next_offset[t] = (offset_pairs + next * TAKE / 2)[t * 4 * SCALES];
    }
  }
  if (next < SPLIT) {
    continue;
  }
#pragma unroll
  for (uint g = 0; g < TAKE; ++g) {
    uint right[BLOCKS][STEPS];
    qn_pack<float, 2> input_sums[BLOCKS] = {};
#pragma unroll
    for (uint i = 0; i < STEPS * BLOCKS; ++i) {
      const uint b = i % BLOCKS;
      const uint s = i / BLOCKS;
      right[b][s] = qn_halves(values[g][b][0].values[s / 2], s, values[g][b][1].values[s / 2], s);
      input_sums[b] = qn_multiply<T>(ones, right[b][s], input_sums[b]);
    }
#pragma unroll
    for (uint t = 0; t < TILES; t += 2) {
      qn_pack<float, 4> dots[BLOCKS] = {};
#pragma unroll
      for (uint i = 0; i < WORDS * 4; ++i) {
        // Masked into a base's mantissa, four bits of two levels become floats at once.
        const uint place = i % 4 * 4;
        uint left[2];
#pragma unroll
        for (uint h = 0; h < 2; ++h) {
          const uint word = words[t + h][g][i / 4];
          const uint moved = place < PLACE ? word << (PLACE - place) : word >> (place - PLACE);
          left[h] = (moved & 0xf000fu << PLACE) | (place % BITS ? high_bases : bases);
        }
#pragma unroll
        for (uint b = 0; b < BLOCKS; ++b) {
          dots[b] = qn_multiply<T>(left[0], left[1], right[b][i * 4 / BITS], dots[b]);
        }
      }
#pragma unroll
      for (uint h = 0; h < 2; ++h) {
        const uint which = ((next - SPLIT) * TAKE + g) % 2;
        const float step = static_cast<float>(qn_half_of<T>(scale[t + h], which));
        const float lowered =
            static_cast<float>(qn_half_of<T>(offset[t + h], which)) - float(BASES) * step;
#pragma unroll
        for (uint i = 0; i < BLOCKS * 2; ++i) {
          sums[i / 2][t + h][i % 2] += step * dots[i / 2].values[h * 2 + i % 2];
          sums[i / 2][t + h][i % 2] += lowered * input_sums[i / 2].values[i % 2];
        }
      }
    }
  }
}

#pragma unroll
for (uint b = 0; b < BLOCKS; ++b) {
  if (b > 0) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
#pragma unroll
  for (uint i = 0; i < TILES * 2; ++i) {
    partial[group][((column + i % 2) * TILES + i / 2) * 8 + row] = sums[b][i / 2][i % 2];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = thread_position_in_threadgroup.x; i < TILES * 64; i += 32 * SPLIT) {
    const uint input_row = first_row + b * 8 + i / (TILES * 8);
    const uint output = first + i % (TILES * 8);
    if (input_row < rows && output >= own) {
      float total = 0.0f;
#pragma unroll
      for (uint part = 0; part < SPLIT; ++part) {
        total += partial[part][i];
      }
      y[size_t(input_row) * outputs + output] = static_cast<T>(total);
    }
  }
}

// Helpers placed before the kernels that multiply by quantized matrices.

// The level at bit `place` of a word's lower half. Masked into the mantissa of a power of two, it
// needs no slow integer conversion. The word must have a float's exponent bits set.
template <uint BITS>
METAL_FUNC float qn_level(uint word, uint place) {
  const uint power = (127 + 23 - place) << 23;
  return as_type<float>(word & (power | ((1u << BITS) - 1) << place)) - as_type<float>(power);
}

// One lane's share of the products of x [WIDTH] with COUNT rows of a matrix. Half of the rows begin
// at `first` and the others `apart` rows later. A lane takes TAKE packed words at a time.
template <typename T, uint BITS, uint GROUP, uint WIDTH, uint COUNT, uint TAKE>
METAL_FUNC qn_pack<float, COUNT> qn_dots(const device T* x, const device uint* packed,
                                         const device T* scales, const device T* offsets,
                                         size_t first, uint apart, uint lane) {
  constexpr uint PER_WORD = 32 / BITS;
  constexpr uint RUNS = WIDTH / PER_WORD / TAKE;
  constexpr uint SCALES = WIDTH / GROUP;
  constexpr uint EXPONENT = 0xffu << 23;
  const auto inputs = reinterpret_cast<const device qn_pack<T, PER_WORD>*>(x);
  const auto runs = reinterpret_cast<const device qn_pack<uint, TAKE>*>(packed) + first * RUNS;

  qn_pack<float, COUNT> sums = {};
#pragma unroll 1
  for (uint run = lane; run < RUNS; run += 32) {
    // The weights are loaded first, because they miss the GPU's cache and take longest.
    const size_t cell = first * SCALES + run / (RUNS / SCALES);
    qn_pack<uint, TAKE> words[COUNT];
    T scale[COUNT];
    T offset[COUNT];
#pragma unroll
    for (uint o = 0; o < COUNT; ++o) {
      const uint row = o % (COUNT / 2) + o / (COUNT / 2) * apart;
      words[o] = (runs + run)[row * RUNS];
      scale[o] = (scales + cell)[row * SCALES];
      offset[o] = (offsets + cell)[row * SCALES];
    }
    float dots[COUNT] = {};
    float input_sum = 0.0f;
#pragma unroll
    for (uint w = 0; w < TAKE; ++w) {
      const qn_pack<T, PER_WORD> pack = inputs[run * TAKE + w];
#pragma unroll
      for (uint i = 0; i < PER_WORD; ++i) {
        const float value = static_cast<float>(pack.values[i]);
        input_sum += value;
#pragma unroll
        for (uint o = 0; o < COUNT; ++o) {
          const uint word = words[o].values[w] >> (i * BITS / 16 * 16) | EXPONENT;
          dots[o] += qn_level<BITS>(word, i * BITS % 16) * value;
        }
      }
    }
#pragma unroll
    for (uint o = 0; o < COUNT; ++o) {
      sums.values[o] += static_cast<float>(scale[o]) * dots[o];
      sums.values[o] += static_cast<float>(offset[o]) * input_sum;
    }
  }
  return sums;
}

// Products of 8 x 8 matrices whose 16-bit elements come two to a word. The layout of a right-hand
// matrix is up to the GPU too, and Apple's is the same as for a left-hand one.
#ifndef QN_RIGHT_ROW
#define QN_RIGHT_ROW(lane, element) QN_MATRIX_ROW(lane)
#define QN_RIGHT_COLUMN(lane, element) (QN_MATRIX_COLUMN(lane) + (element))

// left x right + sums.
template <typename T>
METAL_FUNC qn_pack<float, 2> qn_multiply(uint left, uint right, qn_pack<float, 2> sums) {
  simdgroup_matrix<float, 8, 8> total = qn_matrix<float>(sums.values[0], sums.values[1]);
  simdgroup_matrix<T, 8, 8> a = qn_matrix<T>(qn_half_of<T>(left, 0), qn_half_of<T>(left, 1));
  simdgroup_matrix<T, 8, 8> b = qn_matrix<T>(qn_half_of<T>(right, 0), qn_half_of<T>(right, 1));
  simdgroup_multiply_accumulate(total, a, b, total);
  sums.values[0] = total.thread_elements()[0];
  sums.values[1] = total.thread_elements()[1];
  return sums;
}

// The same for two left-hand matrices, one above the other.
template <typename T>
METAL_FUNC qn_pack<float, 4> qn_multiply(uint upper, uint lower, uint right,
                                         qn_pack<float, 4> sums) {
  qn_pack<float, 2> above = {{sums.values[0], sums.values[1]}};
  qn_pack<float, 2> below = {{sums.values[2], sums.values[3]}};
  above = qn_multiply<T>(upper, right, above);
  below = qn_multiply<T>(lower, right, below);
  return {{above.values[0], above.values[1], below.values[0], below.values[1]}};
}
#endif

// Joins one half of each of two words. An odd number chooses the upper half.
METAL_FUNC uint qn_halves(uint first, uint first_half, uint second, uint second_half) {
  return (first_half % 2 ? first >> 16 : first & 0xffffu) |
         (second_half % 2 ? second & 0xffff0000u : second << 16);
}

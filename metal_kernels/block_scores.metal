// The indexer's score of every block for every query: the sum over heads of relu(query . key), or 0
// for a block that is not complete at the query. A SIMD group keeps the keys of 16 blocks in
// registers, as the rows of 8 x 8 matrices, and takes TOKENS tokens in turn. The columns are four
// heads of two tokens.

constexpr uint TILES = 2;
constexpr uint RUN = DIM / 8;  // Neighbouring features that a lane reads at once.
typedef qn_pack<T, RUN> Run;

const uint lane = thread_index_in_simdgroup;
const uint row = QN_MATRIX_ROW(lane);
const uint column = QN_MATRIX_COLUMN(lane);
const uint first_block = thread_position_in_grid.x / 32 * TILES * 8;
const uint first_token = threadgroup_position_in_grid.y * TOKENS;
const uint batch = threadgroup_position_in_grid.z;
const uint tokens = numbers[0];
const uint width = numbers[1];
const uint length = numbers[batch + 2];
const auto stored = reinterpret_cast<const device Run*>(BUFFER_OF(batch));
const auto asked =
    reinterpret_cast<const device Run*>(queries) + size_t(batch) * tokens * HEADS * 8;

// Matrix i has feature i of each of a key's eight runs.
simdgroup_matrix<T, 8, 8> keys[TILES][RUN];
#pragma unroll
for (uint t = 0; t < TILES; ++t) {
  const size_t block = metal::min(first_block + t * 8 + row, metal::max(length / BLOCK, 1u) - 1);
  const Run left = stored[block * 8 + column];
  const Run right = stored[block * 8 + column + 1];
#pragma unroll
  for (uint i = 0; i < RUN; ++i) {
    keys[t][i] = qn_matrix<T>(left.values[i], right.values[i]);
  }
}

const uint heads = first_block < length / BLOCK ? HEADS : 0;  // A short sequence only writes zeros.
#pragma unroll 1
for (uint token = first_token; token < metal::min(first_token + TOKENS, tokens); token += 2) {
  float sums[TILES][2] = {};
#pragma unroll 1
  for (uint first_head = 0; first_head < heads; first_head += 4) {
    const uint head = metal::min(first_head + column / 2, uint(HEADS - 1));
    const Run left = asked[(size_t(token) * HEADS + head) * 8 + row];
    const Run right = asked[(size_t(metal::min(token + 1, tokens - 1)) * HEADS + head) * 8 + row];
#pragma unroll
    for (uint t = 0; t < TILES; ++t) {
      simdgroup_matrix<float, 8, 8> dots = qn_matrix<float>(0.0f, 0.0f);
#pragma unroll
      for (uint i = 0; i < RUN; ++i) {
        simdgroup_matrix<T, 8, 8> query = qn_matrix<T>(left.values[i], right.values[i]);
        simdgroup_multiply_accumulate(dots, keys[t][i], query, dots);
      }
      if (first_head + column / 2 < HEADS) {
        sums[t][0] += metal::max(dots.thread_elements()[0], 0.0f);
        sums[t][1] += metal::max(dots.thread_elements()[1], 0.0f);
      }
    }
  }
#pragma unroll
  for (uint n = 0; n < TILES * 2; ++n) {
    float sum = sums[n / 2][n % 2];
#pragma unroll
    for (uint bit = 0; bit < 5; ++bit) {
      if (QN_MATRIX_COLUMN(1u << bit) != 0) {  // The lanes that hold the rest of this row.
        sum += simd_shuffle_xor(sum, ushort(1u << bit));
      }
    }
    const uint block = first_block + n / 2 * 8 + row;
    const uint own = token + n % 2;
    if (column == 2 * n && own < tokens) {
      const bool is_complete = block < (length - tokens + own + 1) / BLOCK;
      scores[(size_t(batch) * tokens + own) * width + block] = is_complete ? sum : 0.0f;
    }
  }
}

// Each query's best blocks in ascending order, where the lower block wins a tie. One threadgroup
// per query. No score is negative, so scores order as their bits do, and the lowest one to keep is
// found a bit at a time by counting. Each SIMD group takes a range of chunks of 128 scores.

constexpr uint GROUPS = 8;
constexpr uint HELD = 17;  // The chunks that stay in registers. Others are read again for each bit.
typedef qn_pack<uint, 4> Four;

// Alternate bits use alternate halves, so that one barrier a bit is enough.
threadgroup uint counted[2][GROUPS];
threadgroup uint kinds[2][GROUPS];

const uint lane = thread_index_in_simdgroup;
const uint group = simdgroup_index_in_threadgroup;
const size_t query = threadgroup_position_in_grid.x;
const uint kept = numbers[0];
const uint chunks = numbers[1];
const uint share = (chunks + GROUPS - 1) / GROUPS;
const uint first = metal::min(group * share, chunks);
const uint count = metal::min(share, chunks - first);
const auto own =
    reinterpret_cast<const device Four*>(scores) + (query * chunks + first) * 32 + lane;

Four held[HELD] = {};
#pragma unroll
for (uint chunk = 0; chunk < HELD; ++chunk) {
  if (chunk < count) {
    held[chunk] = own[chunk * 32];
  }
}

// Runs the statements with this lane's `four` scores of each `chunk` in turn.
#define FOR_EACH_CHUNK(...)                                        \
  _Pragma("unroll") for (uint chunk = 0; chunk < HELD; ++chunk) {  \
    if (chunk < count) {                                           \
      const Four four = held[chunk];                               \
      __VA_ARGS__                                                  \
    }                                                              \
  }                                                                \
  _Pragma("unroll 4") for (uint chunk = HELD; chunk < count; ++chunk) { \
    const Four four = own[chunk * 32];                             \
    __VA_ARGS__                                                    \
  }
#define COUNT_OF(test) \
  (uint(four.values[0] test) + uint(four.values[1] test) + uint(four.values[2] test) + \
   uint(four.values[3] test))

uint lowest = 0;
#pragma unroll 1
for (uint bit = 31; bit-- > 0;) {
  const uint pivot = lowest | 1u << bit;
  uint reached = 0;
  FOR_EACH_CHUNK(reached += COUNT_OF(>= pivot);)
  reached = simd_sum(reached);
  if (lane == 0) {
    counted[bit % 2][group] = reached;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  reached = 0;
#pragma unroll
  for (uint other = 0; other < GROUPS; ++other) {
    reached += counted[bit % 2][other];
  }
  lowest = reached >= kept ? pivot : lowest;
  if (reached == kept) {
    break;
  }
}

uint above = 0;
uint equal = 0;
FOR_EACH_CHUNK(above += COUNT_OF(> lowest); equal += COUNT_OF(== lowest);)
above = simd_sum(above);
equal = simd_sum(equal);
if (lane == 0) {
  kinds[0][group] = above;
  kinds[1][group] = equal;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// From here on, `above` and `equal` count the scores before the present chunk.
uint ties = kept;  // How many of the equal scores are kept.
above = equal = 0;
#pragma unroll
for (uint other = 0; other < GROUPS; ++other) {
  ties -= metal::min(ties, kinds[0][other]);
  above += other < group ? kinds[0][other] : 0u;
  equal += other < group ? kinds[1][other] : 0u;
}

// Within a chunk, both counts share a word, and a butterfly sums those of the earlier lanes.
FOR_EACH_CHUNK(
    uint total = COUNT_OF(> lowest) | COUNT_OF(== lowest) << 16;
    uint before = 0;
    for (uint mask = 1; mask < 32; mask *= 2) {
      const uint theirs = simd_shuffle_xor(total, ushort(mask));
      before += lane & mask ? theirs : 0u;
      total += theirs;
    }
    for (uint i = 0; i < 4; ++i) {
      const uint score = four.values[i];
      const uint tied = equal + (before >> 16);
      const uint place = above + (before & 0xffffu) + metal::min(tied, ties);
      if ((score > lowest || (score == lowest && tied < ties)) && place < kept) {
        chosen[query * kept + place] = (first + chunk) * 128 + lane * 4 + i;
      }
      before += uint(score > lowest) | uint(score == lowest) << 16;
    }
    above += total & 0xffffu;
    equal += total >> 16;)
#undef FOR_EACH_CHUNK
#undef COUNT_OF

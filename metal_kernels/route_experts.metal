// Picks each token's TOP experts and weighs them. One SIMD group per token.

const size_t row = threadgroup_position_in_grid.x;
qn_route<T, EXPERTS, TOP, NORMALIZE>(logits + row * LOGITS, chosen + row * TOP,
                                     weights + row * (TOP + 1), thread_index_in_simdgroup);

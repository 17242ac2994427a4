// Digests a share whose bytes pass through shared memory in their order, sixteen blocks at a time.

#pragma once
#include "sketch.cuh"
#include "sources.cuh"
#include "xxh3.cuh"

// In each turn the next stage arrives, one is summed, and the last is chained. All threads sketch. Beside that, the
// lower half of them sums blocks and the upper half does the rest, which takes fewer instructions than sharing all.
template <typename Source, typename AnyTable>
INLINE void digest_in_order(const AnyTable& table) {
    __shared__ uint4 stages[2][STAGE / 16];
    __shared__ u32 stage_signs[2][STAGE / 32];
    __shared__ u64 sums[2][STAGE_BLOCKS][8];
    const u32 found = table.find();
    const auto& job = table.job[found];
    const Share share(table.results, job, (blockIdx.x - job.first_block) * job.span, job.span);
    Source source(job, table.data[found]);
    auto stage = [&](u32 turn) { return reinterpret_cast<u8*>(stages[turn % 2]); };
    auto size = [&](u32 turn) { return min(share.size - turn * STAGE, STAGE); };

    source.fill(stage(0), share.start, size(0));
    const u32 kind = job.kind, turns = (share.size + STAGE - 1) / STAGE;
    const u32 sign_words = kind == NOT_SKETCHED ? 0 : STAGE / 32 >> size_bits(kind);
    const Signs signs(share.start, share.size, kind);
    Columns columns(share, kind);
    copy_constants();
    keep(table.results, job, source, (u32((job.size - 1) / LEAF) + job.span) / job.span);
    __syncthreads();
    u64 state = 0;
#pragma unroll 1
    for (u32 turn = 0;; ++turn) {
        if (threadIdx.x >= HALF && turn < turns)
#pragma unroll 1
            for (u32 word = threadIdx.x - HALF; word < sign_words; word += HALF) stage_signs[turn % 2][word] = signs.word(turn * sign_words + word);
        if (turn < turns) source.finish(stage(turn), size(turn));
        __syncthreads();
        if (turn + 1 < turns) source.fill(stage(turn + 1), share.start + (turn + 1) * STAGE, size(turn + 1));
        if (turn && threadIdx.x >= THREADS - 8) {
            const u32 first = (turn - 1) * STAGE_BLOCKS, count = min(share.blocks() - first, STAGE_BLOCKS);
            const u64* own = sums[(turn - 1) % 2][0] + threadIdx.x % 8;
            state = chain(first % LEAF_BLOCKS ? scrambled(state) : first_state(), count, [&](u32 block) { return own[8 * block]; });
            if (share.ends_leaf(first + count - 1)) store_hash(share, first + count - 1, state);
        }
        if (turn == turns) break;
        const u32 block = threadIdx.x / 8;
        if (threadIdx.x < HALF)
            sum_block(stage(turn) + block * BLOCK + threadIdx.x % 8 * 16, share.ends_leaf(turn * STAGE_BLOCKS + block), sums[turn % 2][block]);
        if (kind != NOT_SKETCHED && threadIdx.x < COLUMNS) columns.add(stage(turn), size(turn), stage_signs[turn % 2]);
    }
    if (table.results.parts) project(table.results, columns.total(stage(0)), stage(0));
}

// Digests a tensor whose planes are interleaved, as those of a channels-last image are. The dimensions of its job are a
// value, a plane, the planes that lie side by side, and one more.
//
// Read in order, each value would cost a memory sector. So a thread block takes whole planes, and reads 32 of them
// together, a tile at a time.

#pragma once
#include "tile_sums.cuh"

// Where one thread block's planes end within a leaf, the next goes on from its state. That travels through the zeroed
// results, in halves that are marked so as not to be zero. A thread block waits only for the one before it, which the
// GPU has begun earlier.
struct Relay {
    static constexpr u64 MARK = 1ull << 32;
    volatile u64* words;

    INLINE Relay(const Results& results, u32 sender) : words(results.relay + 16 * u64(sender) + threadIdx.x % 8) {}
    INLINE void send(u64 state) const { words[0] = MARK | u32(state), words[8] = MARK | state >> 32; }
    INLINE u64 receive() const {
        u64 low, high;
        do low = words[0], high = words[8];
        while (!low || !high);
        return high << 32 | u32(low);
    }
};

// The planes whose sums shared memory holds at once. A thread block takes some bundles, one after the other.
template <typename Word>
struct Bundle {
    const u32 plane_size, first_plane, end_plane;
    const Share share;
    const u32 begin, end;
    const BlockSums sums;

    INLINE Bundle(const Results& results, const Planes<Word>& planes, u32 number, u64* words)
        : plane_size(planes.size),
          first_plane(number * planes.in_a_bundle()),
          end_plane(min(first_plane + planes.in_a_bundle(), planes.count())),
          share(results, planes.job, u64(first_plane) * plane_size / LEAF, LONGEST_SPAN),
          begin(origin_of(first_plane)),
          end(origin_of(end_plane)),
          sums{share, words, min(end / BLOCK + 1, share.blocks())} {}

    INLINE u32 origin_of(u32 plane) const { return plane * plane_size - u32(share.start); }

    // Adds what lies whole in no plane: pairs that reach across a plane's end, and the zeros that fill the last block.
    INLINE void add_edges(const Planes<Word>& planes) const {
#pragma unroll 1
        for (u32 number = first_plane + threadIdx.x; number < end_plane; number += THREADS)
            if (const u32 left = origin_of(number + 1) % PAIR) sums.add_pair(origin_of(number + 1) - left, planes.across(number, left));
        if (end == share.size) sums.add_pair(((end + PAIR - 1) / PAIR + threadIdx.x) * PAIR, {0, 0});
    }

    // For a team. It stores the leaf's hash, or says that the leaf goes on in the next bundle.
    INLINE bool goes_on(u32 leaf, u64& state) const {
        const u32 first = leaf ? leaf * LEAF_BLOCKS : begin / BLOCK, last = min((leaf + 1) * LEAF_BLOCKS, sums.count) - 1;
        state = chain(state, last + 1 - first, [&](u32 block) { return sums.at(first + block, threadIdx.x % 8); });
        if (min((leaf + 1) * LEAF, share.size) > end) return true;
        store_hash(share, last, state);
        return false;
    }
};

// For all threads together. Sums the bundle's blocks, and returns the sum of this thread's column.
template <Kind KIND, typename Word>
INLINE double read_bundle(const Planes<Word>& planes, const Bundle<Word>& bundle, u8* tiles) {
    const bool is_sketched = planes.job.kind != NOT_SKETCHED;
    const Signs signs(bundle.share.start, bundle.end, planes.job.kind);
    bundle.sums.clear();
    double column = 0;
#pragma unroll 1
    for (u32 group = bundle.first_plane; group < bundle.end_plane; group += GROUP) {
        const u32 origin = bundle.origin_of(group + threadIdx.x % 32);
        const bool hashes = threadIdx.x < HALF && origin < bundle.end, sketches = is_sketched && origin < bundle.end;
        TileCopy<Word> copy(planes, group, bundle.end_plane);
        PlaneHasher<Word> hasher(origin);
        PlaneSketcher<KIND, Word> sketcher;
#pragma unroll 1
        for (u32 turn = ~0u;;) {
            if ((turn + 1) * TURN < planes.size) copy.begin(tiles + (turn + 1) % 2 * TILE);
            if (turn != ~0u) {
                const u8* tile = tiles + turn % 2 * TILE;
                const u32 start = origin + turn * TURN, left = planes.size - turn * TURN;
                if (hashes) hasher.add(tile, start, min(left, TURN + PAIR - 1), bundle.sums);
                if (sketches) sketcher.add(tile, start, left, signs);
            }
            await_copies();
            __syncthreads();
            if (++turn * TURN >= planes.size) break;
        }
        if (hashes) bundle.sums.add(hasher.offset, hasher.carried);
        if (is_sketched) column += sketcher.total(tiles, group, planes.size / sizeof(Word));
    }
    bundle.add_edges(planes);
    __syncthreads();
    return column;
}

__shared__ u64 open_states[2][8];  // of the leaf that goes on after a bundle

// `memory` takes two tiles and the sums. A thread block's first leaf waits for the relay until the end, so its sums
// stay where they are. Only a bundle that is at least as large as a leaf is followed by another.
template <Kind KIND, typename Word>
INLINE void digest_planes(const Table<StridedJob, 1>& table, u8* memory) {
    const Results& results = table.results;
    const Planes<Word> planes(table.job[0], table.data[0]);
    const u32 bundles = (planes.count() - 1) / planes.in_a_bundle() + 1, each = (bundles - 1) / gridDim.x + 1;
    const u32 first = blockIdx.x * each, end = min(first + each, bundles), leaf = threadIdx.x / 8;
    u64* words = reinterpret_cast<u64*>(memory + 2 * TILE);
    copy_constants();
    keep(results, planes.job, Strided(planes.job, planes.data), gridDim.x);
    double column = 0;
#pragma unroll 1
    for (u32 number = first; number < end; ++number) {
        if (number > first) __syncthreads();
        const Bundle<Word> bundle(results, planes, number, number > first ? words + 8 * LEAF_BLOCKS : words);
        column += read_bundle<KIND>(planes, bundle, memory);
        const bool began_earlier = !leaf && bundle.begin;
        if (leaf * LEAF >= bundle.end || (began_earlier && number == first)) continue;
        u64 state = began_earlier ? open_states[(number - 1) % 2][threadIdx.x % 8] : first_state();
        if (!bundle.goes_on(leaf, state)) continue;
        if (number + 1 < end) open_states[number % 2][threadIdx.x % 8] = state;
        else Relay(results, blockIdx.x).send(state);
    }
    if (results.parts) project(results, column, memory);
    const Bundle<Word> bundle(results, planes, first, words);
    if (leaf || !bundle.begin) return;
    u64 state = Relay(results, blockIdx.x - 1).receive();
    if (bundle.goes_on(0, state)) Relay(results, blockIdx.x).send(state);
}

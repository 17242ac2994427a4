// Hashes and sketches a tile. Each of a warp's threads reads one plane of it, from a memory bank of its own. Offsets
// are in bytes from the start of a bundle's first leaf.

#pragma once
#include "tiles.cuh"
#include "xxh3.cuh"

// The sums of all the blocks that a bundle reaches into. They are chained at its end, since a leaf may span several planes.
struct BlockSums {
    const Share share;
    u64* words;
    u32 count;  // of blocks

    // Shuffled, so that like blocks of different planes are in different memory banks.
    INLINE u64& at(u32 block, u32 lane) const { return words[(8 * block + lane) ^ (block / 2 ^ block / 32) % 16]; }

    INLINE void clear() const {
#pragma unroll 1
        for (u32 at = threadIdx.x; at < (count + 1) / 2 * 16; at += THREADS) words[at] = 0;
    }
    // To the two lanes that hold this offset. Integers give the same sum in any order.
    template <bool OTHERS_MAY_TOO = true>
    INLINE void add(u32 offset, PairSum sum) const {
        if (offset / BLOCK >= count) return;
        u64 *low = &at(offset / BLOCK, offset % STRIPE / 8), *high = &at(offset / BLOCK, offset % STRIPE / 8 + 1);
        if (OTHERS_MAY_TOO) atomicAdd(low, sum.low), atomicAdd(high, sum.high);
        else *low += sum.low, *high += sum.high;
    }
    INLINE void add_pair(u32 offset, ulonglong2 data) const {
        PairSum sum = {};
        sum.add(data, stripe_key(offset % BLOCK / STRIPE, share.ends_leaf(offset / BLOCK)) + offset % STRIPE / 8);
        add(offset, sum);
    }
};

// Storing a sum on a condition takes one instruction, and keeping it in registers four.
__shared__ PairSum sums_so_far[2][HALF];

// Hashes the same pair of each stripe in one plane. There is a warp for each of the four.
template <typename Word>
struct PlaneHasher {
    u32 offset;  // of its next pair
    PairSum carried = {};  // of that block so far

    INLINE PlaneHasher(u32 origin) : offset(origin + (threadIdx.x / 32 * PAIR - origin) % STRIPE) {}

    // Takes the pairs that are whole in the tile's first `size` bytes of its plane. The tile begins at offset `start`.
    INLINE void add(const u8* tile, u32 start, u32 size, const BlockSums& sums) {
        const u32 count = max(int(size + STRIPE - PAIR - (offset - start)), 0) / STRIPE, first = offset % BLOCK / STRIPE;
        if (!count) return;
        const u8* own = tile + int(offset - start - first * STRIPE) * int(GROUP) + threadIdx.x % 32 * sizeof(Word);
        const bool is_odd = ((offset - start) / sizeof(Word) + threadIdx.x) % 2, ends_leaf = sums.share.ends_leaf(offset / BLOCK);
        // All sixteen stripes are summed by their number in the block, so that the whole warp needs the same key. Those
        // before `first` are the next block's. What was not wanted is left out afterwards.
        const u32 stop = (first + count) % 16;
        PairSum total = {};
        auto of = [&](u32 stripe) { return pair((stripe < first ? own + TILE : own) + stripe * STRIPE * GROUP, is_odd); };
        ulonglong2 data = of(0);
#pragma unroll
        for (u32 stripe = 0; stripe < 16; ++stripe) {
            // The compiler moves no read past a store.
            const ulonglong2 following = stripe < 15 ? of(stripe + 1) : data;
            const u64* keys = stripe_key(stripe, ends_leaf) + threadIdx.x / 32 * 2;
            const u64 key[] = {keys[0], keys[1]};
            if (stripe == first) sums_so_far[0][threadIdx.x] = total;
            if (stripe == stop) sums_so_far[1][threadIdx.x] = total;
            total.add(data, key);
            data = following;
        }
        carried = carried - sums_so_far[0][threadIdx.x];
        if (first + count >= 16) sums.add<false>(offset, carried + total), carried = {};
        carried = carried + sums_so_far[1][threadIdx.x];
        offset += count * STRIPE;
    }

    // Two planes of 16-bit values share a bank in every second row. So one reads its rows in swapped order.
    INLINE static ulonglong2 pair(const u8* first, bool is_odd) {
        auto quarter = [&](u32 number) -> u64 {
            const u8* at = first + number * 4 * GROUP;
            if (sizeof(Word) == 4) return read<u32>(at);
            return __byte_perm(read<u16>(at + is_odd * 2 * GROUP), read<u16>(at + !is_odd * 2 * GROUP), is_odd ? 0x1054 : 0x5410);
        };
        return {quarter(0) | quarter(1) << 32, quarter(2) | quarter(3) << 32};
    }
};

// Sketches 32 neighbouring values in each row of one plane. Rows are counted from the plane's start.
template <Kind KIND, typename Word>
struct PlaneSketcher {
    double sums[32] = {};

    // The tile begins at offset `start`, and the plane has `left` bytes from there on.
    INLINE void add(const u8* tile, u32 start, u32 left, const Signs& signs) {
#pragma unroll 1
        for (u32 at = threadIdx.x / 32 * 32; at < min(left, TURN) / sizeof(Word); at += COLUMNS) {
            const u32 own_signs = signs.from(start / sizeof(Word) + at);
            const Word* own = reinterpret_cast<const Word*>(tile) + at * GROUP + threadIdx.x % 32;
#pragma unroll
            for (u32 i = 0; i < 32; ++i) sums[i] += float_value<KIND>(own[i * GROUP] ^ (own_signs >> i & 1) << (8 * sizeof(Word) - 1));
        }
    }

    // For all threads together: the group's sum of this thread's column. No thread may be using `scratch` any more.
    INLINE double total(u8* scratch, u32 group, u32 plane_values) const {
        double *rows = reinterpret_cast<double*>(scratch), *own = rows + threadIdx.x % 32 * COLUMNS + threadIdx.x / 32 * 32;
#pragma unroll
        for (u32 i = 0; i < 32; ++i)
            if (i < COLUMNS % 32 || threadIdx.x < THREADS - 32) own[i] = sums[i];
        __syncthreads();
        const u32 shift = plane_values % COLUMNS;
        u32 at = (threadIdx.x + COLUMNS - group % COLUMNS * shift % COLUMNS) % COLUMNS;
        double sum = 0;
#pragma unroll 8
        for (u32 plane = 0; plane < GROUP; ++plane, at = min(at - shift, at - shift + COLUMNS)) sum += rows[plane * COLUMNS + at];
        __syncthreads();
        return threadIdx.x < COLUMNS ? sum : 0;
    }
};

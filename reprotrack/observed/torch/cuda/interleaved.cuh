// Digests a tensor whose planes are interleaved, as those of a channels-last image are. The dimensions of its job are a
// value, a plane, the planes that lie side by side, and one more.
//
// Read in order, each value would cost a memory sector. So a thread block takes whole planes, and reads 32 of them
// together, a tile at a time. A tile lies in shared memory as it does in the tensor, and each of a warp's threads reads
// one plane of it, from a memory bank of its own. Offsets are in bytes from the start of a bundle's first leaf.

#pragma once
#include "sketch.cuh"
#include "sources.cuh"
#include "xxh3.cuh"

constexpr u32 GROUP = 32, TILE = GROUP * BLOCK;
// So many bytes of a plane lie between two tiles. They are whole rows of the sketch, so a register keeps its column.
constexpr u32 TURN = 4 * COLUMNS;
constexpr u32 STRIPE = 64, PAIR = 16;  // bytes: two of XXH3's lanes

template <typename Word>
struct Planes {
    const StridedJob& job;
    const u8* data;
    const u32 size;  // of one, in bytes

    INLINE Planes(const StridedJob& job, const u8* data) : job(job), data(data), size(job.sizes[1] * sizeof(Word)) {}
    INLINE u32 count() const { return job.sizes[2] * job.sizes[3]; }
    INLINE u32 in_a_bundle() const { return 4 * job.span; }
    INLINE u32 stride() const { return job.strides[1]; }
    INLINE const u8* address(u32 number) const {
        return data + number / u32(job.sizes[2]) * job.strides[3] + number % u32(job.sizes[2]) * sizeof(Word);
    }
    // How many can be copied together.
    INLINE u32 width() const { return (u64(data) | job.strides[1] | job.strides[3] | job.sizes[2] * sizeof(Word)) % 16 ? 1 : 16 / sizeof(Word); }

    // The pair that begins `left` bytes before the end of this plane. Zeros follow the tensor's end.
    INLINE ulonglong2 across(u32 number, u32 left) const {
        const u8 *own = address(number) + u64((size - left) / sizeof(Word)) * stride(), *following = address(number + 1);
        const bool is_last = u64(number + 1) * size == job.size;
        u64 lanes[2] = {};
#pragma unroll
        for (u32 at = 0; at < PAIR; at += sizeof(Word)) {
            const u8* from = at < left ? own + u64(at / sizeof(Word)) * stride() : following + u64((at - left) / sizeof(Word)) * stride();
            if (at < left || !is_last) lanes[at / 8] |= u64(__ldg(reinterpret_cast<const Word*>(from))) << at % 8 * 8;
        }
        return {lanes[0], lanes[1]};
    }
};

// The upper half of the threads copies a group's tiles, one after the other. Zeros follow a plane's end.
template <typename Word>
struct TileCopy {
    const u8* from;
    const u32 stride, width;
    int left;  // values of its plane, from there on

    INLINE TileCopy(const Planes<Word>& planes, u32 group, u32 end) : stride(planes.stride()), width(planes.width()) {
        const u32 taker = (threadIdx.x - HALF) * width, number = group + taker % GROUP;
        from = threadIdx.x >= HALF && number < end ? planes.address(number) + u64(taker / GROUP) * stride : nullptr;
        left = planes.size / sizeof(Word) - taker / GROUP;
    }

    INLINE void begin(u8* tile) {
        if (!from) return;
        if (width > 1) copy<uint4>(tile);
        else copy<Word>(tile);
        from += u64(stride) * (TURN / sizeof(Word));
        left -= TURN / sizeof(Word);
    }

    template <typename Vector>
    INLINE void copy(u8* tile) const {
        constexpr int DOWN = HALF * sizeof(Vector) / sizeof(Word) / GROUP, AT_ONCE = 16;
        Vector* to = reinterpret_cast<Vector*>(tile) + (threadIdx.x - HALF);
        u32 step = stride;
        asm volatile("" : "+r"(step));  // or the compiler keeps its multiples in registers, and runs out of them
#pragma unroll 1
        for (int row = 0; row < int(BLOCK / sizeof(Word)); row += AT_ONCE * DOWN, to += AT_ONCE * HALF) {
            const u8* first = from + u64(step) * row;
            if (sizeof(Vector) > 2 && row + AT_ONCE * DOWN <= left) {
#pragma unroll
                for (u32 i = 0; i < AT_ONCE; ++i) begin_copy<Vector>(reinterpret_cast<u8*>(to + i * HALF), first + u64(step) * (i * DOWN));
            } else if (sizeof(Vector) > 2) {
#pragma unroll
                for (int i = 0; i < AT_ONCE; ++i)
                    if (row + i * DOWN >= left) to[i * HALF] = {};
#pragma unroll
                for (int i = 0; i < AT_ONCE; ++i)
                    if (row + i * DOWN < left) begin_copy<Vector>(reinterpret_cast<u8*>(to + i * HALF), first + u64(step) * (i * DOWN));
            } else {
                u32 loaded[AT_ONCE];
#pragma unroll
                for (int i = 0; i < AT_ONCE; ++i) loaded[i] = __ldg(reinterpret_cast<const u16*>(first + (long long)(step) * min(i * DOWN, left - 1 - row)));
#pragma unroll
                for (int i = 0; i < AT_ONCE; ++i) *reinterpret_cast<u16*>(to + i * HALF) = row + i * DOWN < left ? loaded[i] : 0;
            }
        }
    }
};

// The sums of all the blocks that a bundle reaches into. They are chained at the end, since a leaf may reach across several planes.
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

// Digests a tensor whose planes are interleaved, as those of a channels-last image are. The dimensions of its job are a
// value, a plane, the planes that lie side by side, and one more. A plane has more values than the sketch has columns.
//
// Read in order, each value would cost a memory sector. So the share is cut into strips as long as a plane, which lie
// side by side too, and sixteen of them are read together. A turn goes one row of the sketch further, so each of a
// thread's registers always gets the same column, and is sketched from there.
//
// A strip has the blocks that begin in it. Those begin at other places than its neighbours', so on their way to the
// hash its values pass through a ring of two blocks. Places and lengths are in values.

#pragma once
#include "sketch.cuh"
#include "sources.cuh"
#include "xxh3.cuh"

constexpr u32 STRIPS = 16, RING = 2 * BLOCK;
constexpr u32 LOADS = 16;  // a warp reads 32 places of each strip, and a thread every second one of them

// The address in the rings is this, xor the place in the strip's own. So the strips use different memory banks.
INLINE u32 ring_of(u32 strip) { return strip * RING + strip % 8 * 16; }

// Unlike `__ldg`, it leaves no widening to do, which would wait for the value.
template <typename Word>
INLINE u32 load_word(const u8* at) {
    u32 word;
    if (sizeof(Word) == 4) asm("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(at));
    else asm("ld.global.nc.u16 %0, [%1];" : "=r"(word) : "l"(at));
    return word;
}

template <typename Word>
struct StripReader {
    const StridedJob& job;
    const u8 *data, *address;
    u32 plane, left;  // the number of the plane, and how many values it still has

    INLINE StripReader(const StridedJob& job, const u8* data, u32 plane, u32 in_plane) : job(job), data(data), plane(plane) { seek(in_plane); }

    INLINE void seek(u32 in_plane) {
        while (in_plane >= u32(job.sizes[1])) in_plane -= job.sizes[1], ++plane;
        left = job.sizes[1] - in_plane;
        address = plane_address(plane) + in_plane * job.strides[1];
    }
    INLINE const u8* plane_address(u32 number) const {
        return data + number / u32(job.sizes[2]) * job.strides[3] + number % u32(job.sizes[2]) * job.strides[2];
    }

    // Takes this turn's values. Zeros stand for what lies past `available` ones.
    INLINE void load(u32 (&loaded)[LOADS], u32 available) {
        u32 stride = job.strides[1];
        asm volatile("" : "+r"(stride));  // or the compiler keeps its multiples in registers, and runs out of them
        if (min(left, available) >= 2 * LOADS) {
#pragma unroll
            for (u32 i = 0; i < LOADS; ++i) loaded[i] = load_word<Word>(address + u64(stride) * (2 * i));
        } else {
            const u8* following = plane_address(plane + 1) - u64(stride) * left;
#pragma unroll
            for (u32 i = 0; i < LOADS; ++i)
                loaded[i] = 2 * i < available ? load_word<Word>((2 * i < left ? address : following) + u64(stride) * (2 * i)) : 0;
        }
        if (left > COLUMNS) address += u64(stride) * COLUMNS, left -= COLUMNS;
        else seek(job.sizes[1] - left + COLUMNS);
    }

    INLINE void store(const u32 (&loaded)[LOADS], u8* rings, u32 place) const {
        const u32 ring = ring_of(threadIdx.x % STRIPS);
#pragma unroll
        for (u32 i = 0; i < LOADS; ++i) *reinterpret_cast<Word*>(rings + ((place + 2 * i) * u32(sizeof(Word)) % RING ^ ring)) = loaded[i];
    }

    // Adds the values that lie within `count` places.
    template <Kind KIND>
    INLINE void add(u32 (&loaded)[LOADS], double (&sums)[LOADS], u32 signs, u32 count) {
        if (count < 2 * LOADS)
#pragma unroll
            for (u32 i = 0; i < LOADS; ++i) loaded[i] = 2 * i < count ? loaded[i] : 0;
#pragma unroll
        for (u32 i = 0; i < LOADS; ++i) sums[i] += float_value<KIND>(loaded[i] ^ (signs << (31 - 2 * i) >> (32 - 8 * sizeof(Word)) & 1u << (8 * sizeof(Word) - 1)));
    }
};

// `scratch` takes the sums of all the share's blocks, which are chained at the end.
template <Kind KIND, typename Word>
INLINE void digest_strips(const Table<StridedJob, 1>& table, u8* rings, Lanes* scratch) {
    constexpr u32 VALUES = BLOCK / sizeof(Word), TURNS_A_BLOCK = VALUES / COLUMNS;
    const StridedJob& job = table.job[0];
    const Share share(table.results, job);
    const Signs signs(share, job.kind);
    copy_constants();
    keep(table.results, job, Strided(job, table.data[0]));
    __syncthreads();

    const u64 start = share.start / sizeof(Word);
    const u32 plane = job.sizes[1], values = share.size / sizeof(Word), first_plane = start / plane, in_plane = start % plane;
    const u32 to_tensors_end = min((job.size - share.start) / sizeof(Word), u64(1) << 31);
    auto blocks_before = [&](u32 place) { return (min(place, values) + VALUES - 1) / VALUES; };
    // A thread reads for strip `member` of a group, and hashes for strip `team`.
    const u32 team = threadIdx.x / 16, member = threadIdx.x % STRIPS, offset = threadIdx.x / 32 * 32 + team % 2;
    double sums[LOADS];

    // Takes each strip from place `from` up to `to`, and further to the end of the last block that begins there.
    auto take = [&](u32 group, u32 from, u32 to) {
        StripReader<Word> reader(job, table.data[0], first_plane + group + member, in_plane + from + offset);
        const u32 members_end = min((group + member) * plane + to, values), teams_end = blocks_before((group + team) * plane + to);
        u32 block = blocks_before((group + team) * plane + from);
        const u32 last = blocks_before(members_end) * VALUES;
        u32 loaded[TURNS_A_BLOCK][LOADS], at = from;
        auto load = [&](u32 set, u32 place) {
            if (place < last) reader.load(loaded[set], to_tensors_end - min(place, to_tensors_end));
        };
#pragma unroll
        for (u32 set = 0; set < TURNS_A_BLOCK; ++set) load(set, (group + member) * plane + at + offset + set * COLUMNS);
#pragma unroll 1
        for (;;) {
#pragma unroll
            for (u32 set = 0; set < TURNS_A_BLOCK; ++set) {
                const u32 place = (group + member) * plane + at + offset;
                if (place < last) reader.store(loaded[set], rings, place);
                if (job.kind != NOT_SKETCHED && place < members_end) reader.template add<KIND>(loaded[set], sums, signs.from(place), members_end - place);
                load(set, place + TURNS_A_BLOCK * COLUMNS);
                at += COLUMNS;
            }
            __syncthreads();
            const bool is_whole = block < teams_end && (block + 1) * VALUES <= (group + team) * plane + at;
            sum_block<16>(rings + ((block % 2 * BLOCK + member * 16) ^ ring_of(team)), share.ends_leaf(block), scratch[block], is_whole);
            block += is_whole;
            if (!__syncthreads_or(block < teams_end || at < to)) return;
        }
    };

    // Neighbouring thread blocks share sectors. They find them in the cache if they all begin where their planes do.
    // That takes two more turns, which short planes do not repay.
    const u32 opening = plane > 8 * COLUMNS ? (plane - in_plane) % plane / COLUMNS * COLUMNS : 0;
    double sum = 0;
#pragma unroll 1
    for (u32 group = 0; group * plane < values; group += STRIPS) {
#pragma unroll
        for (u32 i = 0; i < LOADS; ++i) sums[i] = 0;
#pragma unroll 1
        for (u32 part = 0; part < (opening ? 2 : 1); ++part) take(group, part ? 0 : opening, part ? opening : plane);
        if (job.kind == NOT_SKETCHED) continue;
        double* rows = reinterpret_cast<double*>(rings);
        const u32 column = (start + (group + member) * plane + offset) % COLUMNS;
#pragma unroll
        for (u32 i = 0; i < LOADS; ++i)
            if (offset + 2 * i < COLUMNS) rows[member * COLUMNS + min(column + 2 * i, column + 2 * i - COLUMNS)] = sums[i];
        sum += column_sum(rows, STRIPS);
    }
    const u32 first = threadIdx.x / 8 * LEAF_BLOCKS;
    if (first < share.blocks()) chain(share, scratch + first, first, LEAF_BLOCKS, 0);
    if (table.results.parts) project(table.results, sum, rings);
}

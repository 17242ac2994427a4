// How interleaved planes get into shared memory. A tile is the same stretch of each plane in a group, and lies there as
// it does in the tensor.

#pragma once
#include "sketch.cuh"
#include "sources.cuh"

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

// How a tensor's bytes get into shared memory, in row-major order.
//
// A source gives the address of any byte. It begins to `fill` a stage with `size` bytes from `start` on. After
// `finish` and a barrier they are there, and zeros follow them. Both are for all threads together, and stages come in their order.

#pragma once
#include "jobs.cuh"

// The copy may go on until `await_copies`.
template <typename Word>
INLINE void begin_copy(u8* to, const u8* from) {
#if __CUDA_ARCH__ >= 800
    const u32 shared = __cvta_generic_to_shared(to);
    if (sizeof(Word) == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(from) : "memory");
    else if (sizeof(Word) == 8) asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared), "l"(from) : "memory");
    else if (sizeof(Word) == 4) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(from) : "memory");
    else
#endif
        *reinterpret_cast<Word*>(to) = __ldg(reinterpret_cast<const Word*>(from));
}

INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// `takers` threads share the work, and this one is number `taker`.
INLINE void fill_with_zeros(u8* part, u32 from, u32 to, u32 taker, u32 takers) {
    if (taker < -from % 16) part[from + taker] = 0;
#pragma unroll 1
    for (u32 at = (from + 15) / 16 + taker; at < to / 16; at += takers) reinterpret_cast<uint4*>(part)[at] = {0, 0, 0, 0};
}

// Each warp of the upper half of the threads copies a part of a stage, from any address. Only aligned vectors can be
// copied quickly and in the background. So it copies those that hold its bytes, and later shifts them into place.
constexpr u32 PART = STAGE / (HALF / 32), PART_ROWS = PART / 16 / 32;
__shared__ uint4 overhangs[HALF / 32];  // the vector that follows each part

struct PartCopy {
    u32 shift = 0;  // bytes, of the part that is on its way

    INLINE static u32 number() { return threadIdx.x / 32 - HALF / 32; }
    INLINE static u32 lane() { return threadIdx.x % 32; }
    // How many of a stage's first `size` bytes lie in this warp's part.
    INLINE static u32 within(u32 size) { return min(size - min(size, number() * PART), PART); }

    INLINE void begin(u8* stage, const u8* from, u32 count) {
        shift = count ? u64(from) % 16 : 0;
        u8* to = stage + number() * PART + 16 * lane();
        from += 16 * lane() - u64(shift);
        if (count == PART) {
#pragma unroll
            for (u32 at = 0; at < PART; at += 512) begin_copy<uint4>(to + at, from + at);
        } else {
#pragma unroll 1
            for (u32 at = 0; at < PART && at + 16 * lane() < shift + count; at += 512) begin_copy<uint4>(to + at, from + at);
        }
        if (shift + count > PART && lane() == 0) begin_copy<uint4>(reinterpret_cast<u8*>(overhangs + number()), from + PART);
    }

    INLINE void finish(u8* stage, u32 size) const {
        if (threadIdx.x < HALF) return;
        await_copies();
        u8* part = stage + number() * PART;
        if (shift) {
            __syncwarp();
            uint4* own = reinterpret_cast<uint4*>(part) + lane();
            if (shift < 4) move_down<0>(own);
            else if (shift < 8) move_down<1>(own);
            else if (shift < 12) move_down<2>(own);
            else move_down<3>(own);
        }
        if (size == STAGE) return;
        __syncwarp();
        fill_with_zeros(part, within(size), PART, lane(), 32);
    }

    template <u32 WORDS>
    INLINE void move_down(uint4* own) const {
        constexpr u32 AT_ONCE = 2;
#pragma unroll
        for (u32 first = 0; first < PART_ROWS; first += AT_ONCE) {
            uint4 moved[AT_ONCE];
#pragma unroll
            for (u32 row = first; row < first + AT_ONCE; ++row) {
                const uint4 low = own[32 * row], high = *(row == PART_ROWS - 1 && lane() == 31 ? overhangs + number() : own + 32 * row + 1);
                const u32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
                auto word = [&](u32 place) { return __funnelshift_r(words[WORDS + place], words[WORDS + place + 1], 8 * shift); };
                moved[row - first] = {word(0), word(1), word(2), word(3)};
            }
            __syncwarp();
#pragma unroll
            for (u32 row = first; row < first + AT_ONCE; ++row) own[32 * row] = moved[row - first];
        }
    }
};

struct Contiguous : PartCopy {
    const u8* data;

    INLINE Contiguous(const Job&, const u8* data) : data(data) {}
    INLINE const u8* byte(u64 offset) const { return data + offset; }

    INLINE void fill(u8* stage, u64 start, u32 size) {
        if (threadIdx.x >= HALF) begin(stage, data + start + number() * PART, within(size));
    }
};

// Where a word comes from, and its place in the stage.
struct Move {
    const u8* from;
    u32 to;
};

// Makes moves 0 to `moves`, but for those whose place lies past `size` bytes.
template <typename Word, typename Plan>
INLINE void move_words(u8* stage, u32 size, u32 moves, Plan plan) {
    constexpr u32 AT_ONCE = sizeof(Word) < 4 ? 8 : 1;  // the GPU cannot copy such short words on its own
    const u32 count = size / sizeof(Word);
#pragma unroll 1
    for (u32 first = threadIdx.x; first < moves; first += AT_ONCE * THREADS) {
        Word loaded[AT_ONCE];
        u32 places[AT_ONCE];
#pragma unroll
        for (u32 i = 0; i < AT_ONCE; ++i) {
            const Move move = plan(first + i * THREADS);
            places[i] = first + i * THREADS < moves ? move.to : count;
            if (places[i] >= count) continue;
            if (AT_ONCE == 1) begin_copy<Word>(stage + places[i] * sizeof(Word), move.from);
            else loaded[i] = __ldg(reinterpret_cast<const Word*>(move.from));
        }
#pragma unroll
        for (u32 i = 0; i < AT_ONCE; ++i)
            if (AT_ONCE > 1 && places[i] < count) reinterpret_cast<Word*>(stage)[places[i]] = loaded[i];
    }
}

// Divides numbers below 2 ** 16 with one multiplication.
struct Divisor {
    u32 inverse;
    INLINE Divisor(u32 divisor) : inverse(0xFFFFFFFFu / divisor) {}
    INLINE u32 quotient(u32 number) const { return __umulhi(number + 1, inverse); }
};

struct Strided {
    const StridedJob& job;
    const u8* data;

    INLINE Strided(const StridedJob& job, const u8* data) : job(job), data(data) {}
    INLINE const u8* byte(u64 offset) const { return data + distance(job, offset); }

    INLINE void finish(u8* stage, u32 size) const {
        await_copies();
        fill_with_zeros(stage, size, STAGE, threadIdx.x, THREADS);
    }

    // `offset` counts in steps of dimension `d`.
    INLINE static u64 distance(const StridedJob& job, u64 offset, u32 d = 0) {
        u64 total = 0;
#pragma unroll 1
        for (; d + 1 < job.dimensions; ++d) {
            const u64 rest = offset / job.sizes[d];
            total += (offset - rest * job.sizes[d]) * job.strides[d];
            offset = rest;
        }
        return total + offset * job.strides[job.dimensions - 1];
    }

    INLINE void fill(u8* stage, u64 start, u32 size) const {
        u64 multiple = u64(data) | job.sizes[0];
#pragma unroll
        for (u32 d = 1; d < DIMENSIONS; ++d) multiple |= job.strides[d];
        if (multiple % 16 == 0) move<uint4>(stage, start, size);
        else if (multiple % 8 == 0) move<u64>(stage, start, size);
        else if (multiple % 4 == 0) move<u32>(stage, start, size);
        else if (multiple % 2 == 0) move<u16>(stage, start, size);
        else move<u8>(stage, start, size);
    }

    // Most tensors have at most three dimensions of words: columns, rows and layers. Those need no long division.
    template <typename Word>
    INLINE void move(u8* stage, u64 start, u32 size) const {
        const u32 count = size / sizeof(Word), d = job.sizes[0] == sizeof(Word);
        const u64 all_columns = d ? job.sizes[1] : job.sizes[0] / sizeof(Word), all_rows = job.sizes[d + 1];
        if (job.dimensions > d + 3) {
            const Strided source = *this;
            return move_words<Word>(stage, size, count, [=](u32 number) { return Move{source.byte(start + number * sizeof(Word)), number}; });
        }
        const u64 column_stride = d ? job.strides[1] : sizeof(Word), row_stride = job.strides[d + 1], layer_stride = job.strides[d + 2];
        const u64 rows_before = start / sizeof(Word) / all_columns, layer = rows_before / all_rows;
        u64 column = start / sizeof(Word) - rows_before * all_columns, row = rows_before - layer * all_rows;
        const u8* corner = data + layer * layer_stride + row * row_stride + column * column_stride;
        const u64 next_row = row_stride - all_columns * column_stride, next_layer = layer_stride - all_rows * row_stride;
        // A stage sees at most one end of a dimension that is longer than itself, so that one can pass for shorter.
        const u32 columns = u32(min(all_columns, u64(STAGE))), rows = u32(min(all_rows, u64(STAGE)));
        const u32 first_column = columns - u32(min(all_columns - column, u64(columns))), first_row = rows - u32(min(all_rows - row, u64(rows)));
        const Divisor by_columns(columns), by_rows(rows);
        auto to = [=](u32 place, u32 rows_on) {
            return Move{corner + place * column_stride + rows_on * next_row + by_rows.quotient(first_row + rows_on) * next_layer, place};
        };
        // Where short rows lie side by side in memory, neighbouring threads take one column of them.
        if (row_stride < column_stride && column_stride >= 32 && 4 * columns <= count) {
            const u32 height = by_columns.quotient(first_column + count - 1) + 1;
            const Divisor by_height(height);
            return move_words<Word>(stage, size, height * columns, [=](u32 number) {
                const u32 its_column = by_height.quotient(number), its_row = number - its_column * height;
                return to(its_row * columns + its_column - first_column, its_row);
            });
        }
        move_words<Word>(stage, size, count, [=](u32 number) { return to(number, by_columns.quotient(first_column + number)); });
    }
};

// For a strided tensor whose runs are at least as long as a stage, such as logits in padded rows. So a run ends in at
// most one part of a stage. The rest of that part arrives here.
__shared__ uint4 run_start[PART / 16 + 1];

struct LongRuns : PartCopy {
    const Strided tensor;
    const u8* next;  // where this warp's next part begins
    u64 left;  // of that run
    u64 run = ~0ull;  // its number, once it is known
    u32 split = 0, start_shift;  // of the part that is on its way: where the next run begins, or 0

    INLINE LongRuns(const StridedJob& job, const u8* data) : tensor(job, data) {}
    INLINE const u8* byte(u64 offset) const { return tensor.byte(offset); }
    INLINE const u8* run_address(u64 number) const { return tensor.data + Strided::distance(tensor.job, number, 1); }

    INLINE void fill(u8* stage, u64 start, u32 size) {
        if (threadIdx.x < HALF) return;
        const u64 length = tensor.job.sizes[0];
        if (run == ~0ull) {
            run = (start + number() * PART) / length;
            left = (run + 1) * length - (start + number() * PART);
            next = run_address(run) + length - left;
        }
        const u32 count = within(size);
        begin(stage, next, min(left, u64(count)));
        split = left < count ? left : 0;
        if (left > STAGE) {
            next += STAGE, left -= STAGE;
            return;
        }
        const u8* following = run_address(++run);
        start_shift = u64(following) % 16;
        if (split)
#pragma unroll 1
            for (u32 at = 16 * lane(); at < start_shift + count - split; at += 512)
                begin_copy<uint4>(reinterpret_cast<u8*>(run_start) + at, following - start_shift + at);
        next = following + (STAGE - left);
        left += length - STAGE;
    }

    INLINE void finish(u8* stage, u32 size) const {
        PartCopy::finish(stage, size);
        if (!split) return;
        __syncwarp();
        const u8* from = reinterpret_cast<u8*>(run_start) + start_shift;
        u8* to = stage + number() * PART + split;
        if ((split | start_shift | size) % 2) move_start<u8>(to, from, within(size) - split);
        else move_start<u16>(to, from, within(size) - split);
    }

    template <typename Word>
    INLINE static void move_start(u8* __restrict__ to, const u8* __restrict__ from, u32 count) {
#pragma unroll 8
        for (u32 at = lane() * sizeof(Word); at < count; at += 32 * sizeof(Word)) *reinterpret_cast<Word*>(to + at) = read<Word>(from + at);
    }
};

// The job's thread blocks share the work.
template <typename Source>
INLINE void keep(const Results& results, const Job& job, const Source& source, u32 thread_blocks) {
    const u32 first = (blockIdx.x - job.first_block) * THREADS + threadIdx.x;
    if (first >= job.keep_count) return;
#pragma unroll 1
    for (u64 i = first; i < job.keep_count; i += thread_blocks * THREADS) {
        const u8* from = source.byte(i * job.keep_stride * job.itemsize);
        u8* to = results.kept + u64(job.kept_at) * 16 + i * job.itemsize;
        if (job.itemsize == 4) *reinterpret_cast<u32*>(to) = read<u32>(from);
        else if (job.itemsize == 2) *reinterpret_cast<u16*>(to) = read<u16>(from);
        else if (job.itemsize == 1) *to = *from;
        else
            for (u32 at = 0; at < job.itemsize; at += 8) *reinterpret_cast<u64*>(to + at) = read<u64>(from + at);
    }
    __threadfence_system();
}

// The sketch of a thread block's share. numerics/sketch.py is the reference.
//
// Each thread adds the values of a few columns to float64 sums. At its end the thread block projects the columns. There
// is no atomic operation, so every run gives the same bits.

#pragma once
#include "jobs.cuh"

constexpr u32 COLUMNS = 251, PROJECTIONS = 24, TILE_ROWS = 128, TILE_WORDS = TILE_ROWS * COLUMNS / 32;
enum Stream { ROW_SIGNS = 1, TILE_SIGNS, PROJECTION_SIGNS };

INLINE constexpr u32 sign_bits(Stream stream, u32 number) {
    u32 mixed = (4 * number + stream) * 0x9E3779B1u;
    mixed = (mixed ^ (mixed >> 16)) * 0x85EBCA6Bu;
    mixed = (mixed ^ (mixed >> 13)) * 0xC2B2AE35u;
    return mixed ^ (mixed >> 16);
}

// -1 if that bit is set, and otherwise 1. A fused multiply-add takes it along for free.
INLINE double sign(u32 signs, u32 bit) { return __hiloint2double(signs >> bit & 1 ? 0xBFF00000 : 0x3FF00000, 0); }

INLINE double half_value(u16 bits) {
    double value;
    asm("cvt.f64.f16 %0, %1;" : "=d"(value) : "h"(bits));
    return value;
}

INLINE double bfloat_value(u16 bits) {
#if __CUDA_ARCH__ >= 900
    double value;
    asm("cvt.f64.bf16 %0, %1;" : "=d"(value) : "h"(bits));
    return value;
#else
    return __uint_as_float(u32(bits) << 16);
#endif
}

// For the 8-bit floats that have no infinity.
INLINE double byte_value(u32 code, int mantissa, int bias, bool is_nan) {
    if (is_nan) return __hiloint2double(0x7FF80000, 0);
    const int exponent = (code & 127) >> mantissa, fraction = code & ((1 << mantissa) - 1);
    const double unit = __hiloint2double((1023 + (exponent ? exponent : 1) - bias - mantissa) << 20, 0);
    return (exponent ? fraction + (1 << mantissa) : fraction) * unit * sign(code, 7);
}

INLINE double value(u32 kind, const u8* at) {
    switch (kind) {
        case F64: return read<double>(at);
        case F32: return read<float>(at);
        case F16: return half_value(read<u16>(at));
        case BF16: return bfloat_value(read<u16>(at));
        case I8: return read<signed char>(at);
        case I16: return read<short>(at);
        case I32: return read<int>(at);
        case I64: return read<long long>(at);
        case U8: return *at;
        case U16: return read<u16>(at);
        case U32: return read<u32>(at);
        case U64: return read<u64>(at);
        case E5M2: return half_value(*at << 8);
        case E4M3FN: return byte_value(*at, 3, 7, (*at & 127) == 127);
        case E5M2FNUZ: return byte_value(*at, 2, 16, *at == 128);
        case E4M3FNUZ: return byte_value(*at, 3, 8, *at == 128);
        default: return __hiloint2double(*at == 255 ? 0x7FF80000 : (1023 + *at - 127) << 20, 0);
    }
}

// A value has 1 << this many bytes.
INLINE constexpr u32 size_bits(u32 kind) {
    if (kind == F64 || kind == I64 || kind == U64) return 3;
    if (kind == F32 || kind == I32 || kind == U32) return 2;
    return kind == F16 || kind == BF16 || kind == I16 || kind == U16;
}

// The signs that every tile has, a bit for each value in their order. The compiler works them out.
struct RowSigns {
    u32 words[TILE_WORDS];

    __device__ constexpr RowSigns() : words{} {
        for (u32 number = 0; number < TILE_WORDS; ++number) {
            u32 bits = sign_bits(ROW_SIGNS, number), at = number / COLUMNS * 32 * COLUMNS + number % COLUMNS;
            for (; bits; bits >>= 1, at += COLUMNS) words[at / 32] |= (bits & 1) << at % 32;
        }
    }
};
__device__ const RowSigns ROW_SIGN_BITS;

// Each tile's own signs, a bit for each column. They go on past the last, so that 32 can be taken from any.
constexpr u32 COLUMN_WORDS = 9;
__shared__ u32 tile_signs[(LONGEST_SPAN * LEAF / 32 / TILE_WORDS + 3) * COLUMN_WORDS];

// The signs of the values in `size` bytes from a share's `start` on. A bit is set for -1.
struct Signs {
    u32 first_word;  // of the share, in its first tile

    // For all threads together. A barrier must follow.
    INLINE Signs(u64 start, u32 size, u32 kind) {
        const u64 word = (start >> size_bits(kind)) / 32;
        const u32 first_tile = word / TILE_WORDS;
        first_word = word % TILE_WORDS;
        if (kind == NOT_SKETCHED) return;
        const u32 tiles = (first_word + (size >> size_bits(kind)) / 32) / TILE_WORDS + 1;
#pragma unroll 1
        for (u32 at = threadIdx.x / 32; at < tiles * COLUMN_WORDS; at += THREADS / 32) {
            const u32 column = (at % COLUMN_WORDS * 32 + threadIdx.x % 32) % COLUMNS;
            tile_signs[at] = __ballot_sync(~0u, sign_bits(TILE_SIGNS, (first_tile + at / COLUMN_WORDS) * COLUMNS + column) & 1);
        }
    }

    // Of the values from 32 * number on. Up to a stage past the end it may be asked, and gives any bits.
    INLINE u32 word(u32 number) const {
        const u32 tile = (first_word + number) / TILE_WORDS, in_tile = (first_word + number) % TILE_WORDS, column = 32 * in_tile % COLUMNS;
        const u32* own = tile_signs + tile * COLUMN_WORDS + column / 32;
        return __ldg(ROW_SIGN_BITS.words + in_tile) ^ __funnelshift_r(own[0], own[1], column);
    }

    // Of the 32 values from any place on.
    INLINE u32 from(u32 place) const { return __funnelshift_r(word(place / 32), word(place / 32 + 1), place); }
};

// The value whose bits are the lowest of `bits`, for the kinds that are usual.
template <Kind KIND>
INLINE double float_value(u32 bits) { return KIND == F32 ? __uint_as_float(bits) : KIND == F16 ? half_value(bits) : bfloat_value(bits); }

// Adds up values that come in their order, a stage at a time. A thread takes every COLUMNSth vector, so each place of
// its vectors is always in the same column. A vector has 16 bytes of the usual kinds, and one value of any other.
struct Columns {
    const u32 kind;
    double sums[8] = {};
    u32 at;  // the number of its next vector, in the next stage

    INLINE Columns(const Share& share, u32 kind) : kind(kind) {
        at = (threadIdx.x + COLUMNS - u32((share.start >> (width() > 1 ? 4 : size_bits(kind))) % COLUMNS)) % COLUMNS;
    }

    INLINE u32 width() const { return kind == F32 ? 4 : kind == F16 || kind == BF16 ? 8 : 1; }

    // What lies past `size` bytes is zero.
    INLINE void add(const u8* stage, u32 size, const u32* signs) {
        if (kind == BF16) return add_vectors<BF16>(stage, signs);
        if (kind == F32) return add_vectors<F32>(stage, signs);
        if (kind == F16) return add_vectors<F16>(stage, signs);
        const u32 bits = size_bits(kind);
#pragma unroll 1
        for (; at < size >> bits; at += COLUMNS) sums[0] += value(kind, stage + (at << bits)) * sign(signs[at / 32], at % 32);
        at -= size >> bits;
    }

    template <Kind KIND>
    INLINE void add_vectors(const u8* stage, const u32* signs) {
        constexpr u32 VECTORS = STAGE / 16, ROWS = VECTORS / COLUMNS;
#pragma unroll
        for (u32 row = 0; row < ROWS; ++row) add_vector<KIND>(stage, signs, at + row * COLUMNS);
        at += ROWS * COLUMNS;
        if (at < VECTORS) add_vector<KIND>(stage, signs, at), at += COLUMNS;
        at -= VECTORS;
    }

    template <Kind KIND>
    INLINE void add_vector(const u8* stage, const u32* signs, u32 number) {
        const uint4 vector = read<uint4>(stage + 16 * number);
        const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
        const u8* bytes = reinterpret_cast<const u8*>(signs);
        const u32 own_signs = KIND == F32 ? bytes[number / 2] >> number % 2 * 4 : bytes[number];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            if (KIND == F32) {
                sums[i] += float_value<KIND>(words[i] ^ (own_signs << (31 - i) & 0x80000000u));
            } else {  // one multiplication moves two signs to their values' highest bits
                const u32 pair = words[i] ^ (own_signs * (0x40008000u >> 2 * i) & 0x80008000u);
                sums[2 * i] += float_value<KIND>(pair);
                sums[2 * i + 1] += float_value<KIND>(pair >> 16);
            }
        }
    }

    // For all threads together: the sum of this thread's column. No thread may be using `scratch` any more.
    INLINE double total(u8* scratch) const {
        double* rows = reinterpret_cast<double*>(scratch);
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            if (i < width()) rows[threadIdx.x * width() + i] = sums[i];
        __syncthreads();
        double sum = 0;
        if (threadIdx.x < COLUMNS)
            for (u32 row = 0; row < width(); ++row) sum += rows[row * COLUMNS + threadIdx.x];
        __syncthreads();
        return sum;
    }
};

// Each warp projects its own 32 columns, with a lane for each projection and one for the squares. No thread may be
// using `scratch` any more.
INLINE void project(const Results& results, double sum, u8* scratch) {
    double *columns = reinterpret_cast<double*>(scratch), *parts = columns + THREADS;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 signs = sign_bits(PROJECTION_SIGNS, warp * PROJECTIONS + lane);
    columns[threadIdx.x] = sum;
    __syncwarp();
    double part = 0;
#pragma unroll 8
    for (u32 bit = 0; bit < 32; ++bit) {
        const double column = columns[warp * 32 + bit];
        part += column * (lane < PROJECTIONS ? sign(signs, bit) : column);
    }
    parts[threadIdx.x] = part;
    __syncthreads();
    if (threadIdx.x > PROJECTIONS) return;
    for (u32 other = 32; other < THREADS; other += 32) part += parts[other + lane];
    const long long word = __double_as_longlong(part);
    results.parts[u64(blockIdx.x) * (PROJECTIONS + 1) + lane] = __longlong_as_double(word ? word : 1ull << 63);
}

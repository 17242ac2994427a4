// What a launch of digest.cu is told, and which part of it a thread block takes. tables.py writes these structs.

#pragma once

// Before Volta, a kernel cannot take the address of its argument without copying it.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif
#define INLINE __device__ __forceinline__

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 LEAF = 65536, BLOCK = 1024, THREADS = 256, DIMENSIONS = 9, LONGEST_SPAN = 32;
constexpr u32 STAGE_BLOCKS = 16, STAGE = STAGE_BLOCKS * BLOCK, HALF = THREADS / 2, LEAF_BLOCKS = LEAF / BLOCK;

// Of a tensor's real components.
enum Kind { NOT_SKETCHED, F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, E5M2, E4M3FN, E5M2FNUZ, E4M3FNUZ, E8M0 };

struct Results {
    u64* hashes;  // one a leaf, big-endian
    double* parts;  // of the sketches, one for each thread block; null if nothing is sketched
    u8* kept;
    u64* relay;  // no result: what thread blocks of digest_interleaved pass on to each other
};

struct Job {
    u64 size;  // bytes
    u32 first_block;  // in this launch's grid
    u32 first_hash;
    u32 kept_at;  // in units of 16 bytes
    u32 keep_count;  // elements 0, keep_stride, 2 * keep_stride... are copied out
    u32 keep_stride;
    u8 kind;
    u8 span;  // a thread block's leaves, or in digest_interleaved a quarter of a bundle's planes
    u16 itemsize;
};

// Innermost dimension first, and strides in bytes. The first dimension is a run of bytes, so its stride is 1. Those
// that are not used have size 1.
struct StridedJob : Job {
    u64 dimensions;
    u64 sizes[DIMENSIONS];
    u64 strides[DIMENSIONS];
};

// It travels as the kernel's argument, so nothing is copied to the device first.
template <typename AnyJob, int N>
struct Table {
    Results results;
    const u8* data[N];
    AnyJob job[N];
    u64 count;

    // The job of this thread block.
    INLINE u32 find() const {
        u32 low = 0;
        for (u32 high = u32(count); high - low > 1;) {
            const u32 middle = (low + high) / 2;
            if (job[middle].first_block <= blockIdx.x) low = middle;
            else high = middle;
        }
        return low;
    }
};

// The leaves that this thread block works on.
struct Share {
    u64 start;  // in bytes, as is the size
    u32 size;
    u64* hashes;

    INLINE Share(const Results& results, const Job& job, u32 first_leaf, u32 leaves) {
        start = u64(first_leaf) * LEAF;
        size = u32(min(job.size - start, u64(leaves) * LEAF));
        hashes = results.hashes + job.first_hash + first_leaf;
    }
    INLINE u32 blocks() const { return (size + BLOCK - 1) / BLOCK; }
    INLINE bool ends_leaf(u32 block) const { return block % LEAF_BLOCKS == LEAF_BLOCKS - 1 || block + 1 == blocks(); }
};

template <typename T>
INLINE T read(const u8* at) { return *reinterpret_cast<const T*>(at); }

// XXH3-64 of a leaf. numerics/digest.py is the reference.
//
// XXH3 reads a block as sixteen 64-byte stripes, each of eight 64-bit lanes. Within a block every lane only adds, so
// blocks can be summed at once and in any order: a team of threads takes one. Eight threads, one a lane, then
// run the serial part: the scramble between blocks.

#pragma once
#include "jobs.cuh"

// XXH3's default secret as little-endian words: 24 from byte 0, and 8 each from byte 121 (for the last stripe) and from
// byte 11 (for the merge). Then the lanes' first values.
enum { SCRAMBLE = 16, LAST_STRIPE = 24, MERGE = 32, START = 40, CONSTANT_COUNT = 48 };
__device__ const u64 CONSTANTS[CONSTANT_COUNT] = {
    0xBE4BA423396CFEB8ull, 0x1CAD21F72C81017Cull, 0xDB979083E96DD4DEull, 0x1F67B3B7A4A44072ull,
    0x78E5C0CC4EE679CBull, 0x2172FFCC7DD05A82ull, 0x8E2443F7744608B8ull, 0x4C263A81E69035E0ull,
    0xCB00C391BB52283Cull, 0xA32E531B8B65D088ull, 0x4EF90DA297486471ull, 0xD8ACDEA946EF1938ull,
    0x3F349CE33F76FAA8ull, 0x1D4F0BC7C7BBDCF9ull, 0x3159B4CD4BE0518Aull, 0x647378D9C97E9FC8ull,
    0xC3EBD33483ACC5EAull, 0xEB6313FAFFA081C5ull, 0x49DAF0B751DD0D17ull, 0x9E68D429265516D3ull,
    0xFCA1477D58BE162Bull, 0xCE31D07AD1B8F88Full, 0x280416958F3ACB45ull, 0x7E404BBBCAFBD7AFull,
    0xEA647378D9C97E9Full, 0xC5C3EBD33483ACC5ull, 0x17EB6313FAFFA081ull, 0xD349DAF0B751DD0Dull,
    0x2B9E68D429265516ull, 0x8FFCA1477D58BE16ull, 0x45CE31D07AD1B8F8ull, 0xAF280416958F3ACBull,
    0x6DD4DE1CAD21F72Cull, 0xA44072DB979083E9ull, 0xE679CB1F67B3B7A4ull, 0xD05A8278E5C0CC4Eull,
    0x4608B82172FFCC7Dull, 0x9035E08E2443F774ull, 0x52283C4C263A81E6ull, 0x65D088CB00C391BBull,
    0x00000000C2B2AE3Dull, 0x9E3779B185EBCA87ull, 0xC2B2AE3D27D4EB4Full, 0x165667B19E3779F9ull,
    0x85EBCA77C2B2AE63ull, 0x0000000085EBCA77ull, 0x27D4EB2F165667C5ull, 0x000000009E3779B1ull,
};
// A copy. The compiler would keep all that a thread uses of the original in registers, and run out of them.
__shared__ u64 constants[CONSTANT_COUNT];

// In C++ it would take one more instruction.
INLINE u64 halves_product(u64 x) {
    u64 product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(u32(x)), "r"(u32(x >> 32)));
    return product;
}

// A barrier must follow.
INLINE void copy_constants() {
    if (threadIdx.x < CONSTANT_COUNT) constants[threadIdx.x] = CONSTANTS[threadIdx.x];
}

// Of a stripe's first lane. The others' follow it.
INLINE const u64* stripe_key(u32 stripe, bool block_ends_leaf) { return constants + (stripe == 15 && block_ends_leaf ? LAST_STRIPE : stripe); }

// Of two neighbouring lanes.
struct alignas(16) PairSum {
    u64 low, high;

    INLINE PairSum operator+(PairSum other) const { return {low + other.low, high + other.high}; }
    INLINE PairSum operator-(PairSum other) const { return {low - other.low, high - other.high}; }
    INLINE void add(ulonglong2 data, const u64* key) {
        low += data.y + halves_product(data.x ^ key[0]);
        high += data.x + halves_product(data.y ^ key[1]);
    }
};

// For all threads of a warp together, in teams of eight. A thread takes two lanes of every second stripe, from `own` on.
INLINE void sum_block(const u8* own, bool ends_leaf, u64* sums) {
    const u32 odd = threadIdx.x / 4 % 2, lane = threadIdx.x % 4 * 2;
    PairSum sum = {};
#pragma unroll
    for (u32 even = 0; even < 16; even += 2) sum.add(read<ulonglong2>(own + 64 * even), stripe_key(even + odd, even == 14 && ends_leaf) + lane);
    sums[lane + odd] = (odd ? sum.high : sum.low) + __shfl_xor_sync(~0u, odd ? sum.low : sum.high, 4);
}

// The rest is for teams of eight threads, each with the state of its own lane.

INLINE u64 first_state() { return constants[START + threadIdx.x % 8]; }
INLINE u64 scrambled(u64 state) { return (state ^ (state >> 47) ^ constants[SCRAMBLE + threadIdx.x % 8]) * 0x9E3779B1ull; }

// Adds `count` blocks of one leaf, and scrambles between them. `sum(n)` is the lane's sum in the nth.
template <typename Sum>
INLINE u64 chain(u64 state, u32 count, Sum sum) {
    state += sum(0);
#pragma unroll 5
    for (u32 block = 1; block < count; ++block) state = scrambled(state) + sum(block);
    return state;
}

INLINE void store_hash(const Share& share, u32 last_block, u64 state) {
    const u32 lane = threadIdx.x % 8, team = 0xFFu << (threadIdx.x & 24);
    state ^= constants[MERGE + lane];
    const u64 partner = __shfl_xor_sync(team, state, 1);
    u64 hash = (state * partner) ^ __umul64hi(state, partner);
    hash += __shfl_xor_sync(team, hash, 2);
    hash += __shfl_xor_sync(team, hash, 4);
    hash += u64((last_block % LEAF_BLOCKS + 1) * BLOCK) * 0x9E3779B185EBCA87ull;
    hash = (hash ^ (hash >> 37)) * 0x165667919E3779F9ull;
    hash ^= hash >> 32;
    if (lane == 0) share.hashes[last_block / LEAF_BLOCKS] = u64(__byte_perm(u32(hash), 0, 0x0123)) << 32 | __byte_perm(u32(hash >> 32), 0, 0x0123);
}

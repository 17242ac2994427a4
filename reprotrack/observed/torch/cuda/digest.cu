// XXH3-64 of each 64 KiB leaf of many tensors. digest.py is the reference, and combines the leaves on the host.
//
// One thread block hashes one leaf. XXH3 reads a leaf as 1 KiB blocks of sixteen 64-byte stripes, each of eight 64-bit
// lanes. Within a block every lane only adds, so all blocks are summed at once: eight threads take a block, each
// loading 16 bytes (two lanes) of every other stripe. The sums meet in shared memory, where eight threads, one a lane,
// run the serial part: the scramble between blocks.
//
// A job's `out` is zeroed, pinned host memory:  [one big-endian hash a leaf][padding to 16 bytes][kept elements]
// A hash is stored after its thread block's share of the kept elements, so the host knows that a job is done once no
// hash is zero. That needs no event, copy or synchronisation.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 LEAF = 65536, BLOCK = 1024, THREADS = 256, DIMENSIONS = 16;

struct Job {
    const u8* data;
    u64 size;  // bytes
    u8* out;
    u32 first_leaf;  // in this launch's grid
    u32 itemsize;
    u32 keep_count;  // elements 0, keep_stride, 2 * keep_stride... are copied out
    u32 keep_stride;
};

template <int N>
struct Jobs {
    u64 count;
    Job job[N];
};

// Innermost dimension first; strides in bytes.
struct StridedJob {
    Job job;
    u64 dimensions;
    u64 sizes[DIMENSIONS];
    u64 strides[DIMENSIONS];
};

// XXH3's default secret as little-endian words, from byte 0, from byte 121 (last stripe) and from byte 11 (merge).
__device__ const u64 SECRET[24] = {
    0xBE4BA423396CFEB8ull, 0x1CAD21F72C81017Cull, 0xDB979083E96DD4DEull, 0x1F67B3B7A4A44072ull,
    0x78E5C0CC4EE679CBull, 0x2172FFCC7DD05A82ull, 0x8E2443F7744608B8ull, 0x4C263A81E69035E0ull,
    0xCB00C391BB52283Cull, 0xA32E531B8B65D088ull, 0x4EF90DA297486471ull, 0xD8ACDEA946EF1938ull,
    0x3F349CE33F76FAA8ull, 0x1D4F0BC7C7BBDCF9ull, 0x3159B4CD4BE0518Aull, 0x647378D9C97E9FC8ull,
    0xC3EBD33483ACC5EAull, 0xEB6313FAFFA081C5ull, 0x49DAF0B751DD0D17ull, 0x9E68D429265516D3ull,
    0xFCA1477D58BE162Bull, 0xCE31D07AD1B8F88Full, 0x280416958F3ACB45ull, 0x7E404BBBCAFBD7AFull,
};
__device__ const u64 LAST_SECRET[8] = {
    0xEA647378D9C97E9Full, 0xC5C3EBD33483ACC5ull, 0x17EB6313FAFFA081ull, 0xD349DAF0B751DD0Dull,
    0x2B9E68D429265516ull, 0x8FFCA1477D58BE16ull, 0x45CE31D07AD1B8F8ull, 0xAF280416958F3ACBull,
};
__device__ const u64 MERGE_SECRET[8] = {
    0x6DD4DE1CAD21F72Cull, 0xA44072DB979083E9ull, 0xE679CB1F67B3B7A4ull, 0xD05A8278E5C0CC4Eull,
    0x4608B82172FFCC7Dull, 0x9035E08E2443F774ull, 0x52283C4C263A81E6ull, 0x65D088CB00C391BBull,
};
__device__ const u64 START[8] = {
    0x00000000C2B2AE3Dull, 0x9E3779B185EBCA87ull, 0xC2B2AE3D27D4EB4Full, 0x165667B19E3779F9ull,
    0x85EBCA77C2B2AE63ull, 0x0000000085EBCA77ull, 0x27D4EB2F165667C5ull, 0x000000009E3779B1ull,
};

// Each source gives the 16 bytes at an offset of the row-major data (zeros past the end), and an element's address.

struct WholeBlocks {
    const u8* data;
    __device__ ulonglong2 load(u64 offset) const { return __ldg(reinterpret_cast<const ulonglong2*>(data + offset)); }
};

template <typename Word, typename Address>
__device__ __forceinline__ ulonglong2 assemble(u64 available, Address address) {
    u64 half[2] = {0, 0};
#pragma unroll
    for (u32 at = 0; at < 16; at += sizeof(Word))
        if (at < available) half[at / 8] |= u64(*reinterpret_cast<const Word*>(address(at))) << (at % 8 * 8);
    return make_ulonglong2(half[0], half[1]);
}

struct Contiguous {
    const Job& job;
    __device__ const u8* element(u64 index) const { return job.data + index * job.itemsize; }
    __device__ ulonglong2 load(u64 offset) const {
        if (offset >= job.size) return make_ulonglong2(0, 0);
        const u8* start = job.data + offset;
        const u64 available = job.size - offset;
        if (u64(start) % 16 == 0 && available >= 16) return WholeBlocks{start}.load(0);
        auto address = [start](u32 at) { return start + at; };
        if ((u64(start) | available) % 4 == 0) return assemble<u32>(available, address);
        return assemble<u8>(available, address);
    }
};

// Word is the element's type; a 16-byte element is given as two words, by an extra innermost dimension.
template <typename Word>
struct Strided {
    const StridedJob& view;
    __device__ __forceinline__ const u8* word(u64 index, u64& column) const {
        const u8* address = view.job.data;
        for (u32 d = 0; d < view.dimensions; ++d) {
            const u64 rest = index / view.sizes[d], position = index - rest * view.sizes[d];
            if (d == 0) column = position;
            address += position * view.strides[d];
            index = rest;
        }
        return address;
    }
    __device__ __noinline__ const u8* word(u64 index) const {
        u64 column;
        return word(index, column);
    }
    __device__ const u8* element(u64 index) const { return word(index * (view.job.itemsize / sizeof(Word))); }
    __device__ ulonglong2 load(u64 offset) const {
        if (offset >= view.job.size) return make_ulonglong2(0, 0);
        const u64 first = offset / sizeof(Word), stride = view.strides[0];
        u64 column = 0;
        const u8* start = word(first, column);
        const u64 in_row = view.sizes[0] - column;
        return assemble<Word>(view.job.size - offset, [=](u32 at) {
            const u32 next = at / sizeof(Word);
            return next < in_row ? start + next * stride : word(first + next);
        });
    }
};

template <typename Source>
__device__ __forceinline__ void keep(const Job& job, const Source& source, u32 leaf) {
    const u64 leaves = (job.size + LEAF - 1) / LEAF;
    u8* kept = job.out + (leaves * 8 + 15) / 16 * 16;
    for (u64 i = u64(leaf) * THREADS + threadIdx.x; i < job.keep_count; i += leaves * THREADS) {
        const u8* from = source.element(i * job.keep_stride);
        u8* to = kept + i * job.itemsize;
        if (job.itemsize == 4) *reinterpret_cast<u32*>(to) = *reinterpret_cast<const u32*>(from);
        else if (job.itemsize == 2) *reinterpret_cast<unsigned short*>(to) = *reinterpret_cast<const unsigned short*>(from);
        else if (job.itemsize == 1) *to = *from;
        else
            for (u32 at = 0; at < job.itemsize; at += 8)
                *reinterpret_cast<u64*>(to + at) = *reinterpret_cast<const u64*>(from + at);
    }
    if (u64(leaf) * THREADS + threadIdx.x < job.keep_count) __threadfence_system();
}

__device__ __forceinline__ u64 halves_product(u64 x) { return u64(u32(x)) * u32(x >> 32); }

// UNROLL loads of a thread are in flight at once.
template <int UNROLL, typename Source>
__device__ __forceinline__ void sum_blocks(const Source& source, u64 start, u32 blocks, u64 (*sums)[8]) {
    const u32 unit = threadIdx.x % 8, odd = unit / 4, lane = unit % 4 * 2;
    const u32 team = 0xFFu << (threadIdx.x & 24);
#pragma unroll 1
    for (u32 block = threadIdx.x / 8; block < blocks; block += THREADS / 8) {
        u64 low = 0, high = 0;
#pragma unroll 1
        for (u32 first = 0; first < 8; first += UNROLL) {
            ulonglong2 data[UNROLL];
#pragma unroll
            for (u32 i = 0; i < UNROLL; ++i) data[i] = source.load(start + block * BLOCK + (first + i) * 128 + unit * 16);
#pragma unroll
            for (u32 i = 0; i < UNROLL; ++i) {
                const u32 stripe = 2 * (first + i) + odd;
                const u64* key = (stripe == 15 && block == blocks - 1 ? LAST_SECRET : SECRET + stripe) + lane;
                low += data[i].y + halves_product(data[i].x ^ __ldg(key));
                high += data[i].x + halves_product(data[i].y ^ __ldg(key + 1));
            }
        }
        low += __shfl_xor_sync(team, low, 4);
        high += __shfl_xor_sync(team, high, 4);
        sums[block][lane + odd] = odd ? high : low;
    }
}

__device__ __forceinline__ void finish(u32 blocks, const u64 (*sums)[8], u64* out) {
    __syncthreads();
    const u32 lane = threadIdx.x;
    if (lane >= 8) return;
    const u64 key = SECRET[16 + lane], merge_key = MERGE_SECRET[lane];
    u64 sum = START[lane];
#pragma unroll 8
    for (u32 block = 0; block + 1 < blocks; ++block) {
        sum += sums[block][lane];
        sum = (sum ^ (sum >> 47) ^ key) * 0x9E3779B1ull;
    }
    sum = (sum + sums[blocks - 1][lane]) ^ merge_key;
    const u64 partner = __shfl_xor_sync(0xFF, sum, 1);
    u64 hash = (sum * partner) ^ __umul64hi(sum, partner);
    hash += __shfl_xor_sync(0xFF, hash, 2);
    hash += __shfl_xor_sync(0xFF, hash, 4);
    hash += u64(blocks * BLOCK) * 0x9E3779B185EBCA87ull;
    hash = (hash ^ (hash >> 37)) * 0x165667919E3779F9ull;
    hash ^= hash >> 32;
    if (lane == 0) *out = u64(__byte_perm(u32(hash), 0, 0x0123)) << 32 | __byte_perm(u32(hash >> 32), 0, 0x0123);
}

template <typename Source>
__device__ __forceinline__ void hash_leaf(const Job& job, const Source& source, u32 leaf, bool contiguous) {
    __shared__ u64 sums[LEAF / BLOCK][8];
    const u64 start = u64(leaf) * LEAF;
    const u32 size = job.size - start < LEAF ? u32(job.size - start) : LEAF, blocks = (size + BLOCK - 1) / BLOCK;
    if (contiguous && u64(job.data) % 16 == 0 && size % BLOCK == 0)
        sum_blocks<8>(WholeBlocks{job.data}, start, blocks, sums);
    else
        sum_blocks<2>(source, start, blocks, sums);
    if (job.keep_count) keep(job, source, leaf);
    finish(blocks, sums, reinterpret_cast<u64*>(job.out) + leaf);
}

template <int N>
__device__ __forceinline__ void hash_jobs(const Jobs<N>& jobs) {
    u32 low = 0;
    for (u32 high = u32(jobs.count); high - low > 1;) {
        const u32 middle = (low + high) / 2;
        if (jobs.job[middle].first_leaf <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Job job = jobs.job[low];
    hash_leaf(job, Contiguous{job}, blockIdx.x - job.first_leaf, true);
}

// The job table travels as the kernel's argument, so nothing is copied to the device first. A small table is quicker
// to launch; a large one fills the 4 KiB that every driver allows.
#define JOBS_KERNEL(name, N) \
    extern "C" __global__ void __launch_bounds__(THREADS, 4) name(const __grid_constant__ Jobs<N> jobs) { hash_jobs(jobs); }
JOBS_KERNEL(digest_few, 4)
JOBS_KERNEL(digest_many, 100)

#define STRIDED_KERNEL(name, Word)                                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS, 4) name(const __grid_constant__ StridedJob view) { \
        hash_leaf(view.job, Strided<Word>{view}, blockIdx.x, false);                                       \
    }
STRIDED_KERNEL(digest_strided_1, u8)
STRIDED_KERNEL(digest_strided_2, unsigned short)
STRIDED_KERNEL(digest_strided_4, u32)
STRIDED_KERNEL(digest_strided_8, u64)

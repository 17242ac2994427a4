// XXH3-64 of each 64 KiB leaf of many tensors, and their sketches. The host combines the leaves' hashes, and adds up
// the parts of a sketch.
//
// A thread block takes a share of one tensor. The kernels differ in how they read it.
//
// Results go to zeroed, pinned host memory. A hash is stored after its thread block's share of the kept elements, and a
// sketch has -0 in place of +0. So the host knows that a launch is done once no word of its hashes and parts is zero.
// That needs no event, copy or synchronisation.

#include "in_order.cuh"
#include "interleaved.cuh"

#define KERNEL(name, resident, ...) \
    extern "C" __global__ void __launch_bounds__(THREADS, resident) name(const IN_PLACE Table<__VA_ARGS__> table)

// A small table is quicker to launch; a large one fills the 4 KiB that every driver allows.
KERNEL(digest_few, 4, Job, 4) { digest_in_order<Contiguous>(table); }
KERNEL(digest_many, 4, Job, 101) { digest_in_order<Contiguous>(table); }
KERNEL(digest_runs, 4, StridedJob, 21) { digest_in_order<LongRuns>(table); }
KERNEL(digest_strided, 3, StridedJob, 21) { digest_in_order<Strided>(table); }

// Its launch gives it the shared memory.
KERNEL(digest_interleaved, 2, StridedJob, 1) {
    extern __shared__ uint4 vectors[];
    u8* memory = reinterpret_cast<u8*>(vectors);
    if (table.job[0].itemsize == 4) digest_planes<F32, u32>(table, memory);
    else if (table.job[0].kind == F16) digest_planes<F16, u16>(table, memory);
    else digest_planes<BF16, u16>(table, memory);
}

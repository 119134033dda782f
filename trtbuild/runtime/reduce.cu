// Reductions of float32 activations. Integer atomics and fixed orders of summation make them repeat exactly.

#define SHARED_FIRST (87 * 128)  // 2^-40: the first bin that a block counts in shared memory.
#define SHARED_BINS (64 * 128)

__device__ void count(unsigned bits, unsigned* near, unsigned long long* counts) {
    unsigned bin = (bits >> 16) & 0x7fff;
    if (bin - SHARED_FIRST < SHARED_BINS) atomicAdd(near + bin - SHARED_FIRST, 1u);
    else if (bin) atomicAdd(counts + bin, 1ull);
}

// Counts the top 16 bits of each nonzero magnitude.
extern "C" __global__ void histogram(const unsigned* bits, long long size, unsigned long long* counts) {
    __shared__ unsigned near[SHARED_BINS];
    for (int i = threadIdx.x; i < SHARED_BINS; i += blockDim.x) near[i] = 0;
    __syncthreads();
    long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x, step = (long long)gridDim.x * blockDim.x;
    for (long long i = first; i < size / 4; i += step) {
        uint4 four = ((const uint4*)bits)[i];
        count(four.x, near, counts), count(four.y, near, counts);
        count(four.z, near, counts), count(four.w, near, counts);
    }
    if (first < size % 4) count(bits[size - 1 - first], near, counts);
    __syncthreads();
    for (int i = threadIdx.x; i < SHARED_BINS; i += blockDim.x)
        if (near[i]) atomicAdd(counts + SHARED_FIRST + i, (unsigned long long)near[i]);
}

// The bits of the largest finite magnitude.
extern "C" __global__ void peak(const unsigned* bits, long long size, unsigned* result) {
    unsigned top = 0;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += (long long)gridDim.x * blockDim.x)
        if ((bits[i] & 0x7fffffff) < 0x7f800000) top = max(top, bits[i] & 0x7fffffff);
    for (int lanes = 16; lanes; lanes /= 2) top = max(top, __shfl_down_sync(~0u, top, lanes));
    if (threadIdx.x % 32 == 0) atomicMax(result, top);
}

// For [sample, outer, channel, inner]: each sample's peak, dip below 0 and sum of squares in each channel.
// `lanes` threads share a channel: 32 where `inner` is long, else 1.
extern "C" __global__ void moments(const float* values, int samples, long long outer, int channels, long long inner,
                                   int lanes, float* peaks, float* dips, float* squares) {
    long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x, slot = thread / lanes;
    if (slot >= (long long)samples * channels) return;
    float top = 0, dip = 0, total = 0;
    for (long long row = 0; row < outer; row++) {
        const float* start = values + ((slot / channels * outer + row) * channels + slot % channels) * inner;
        for (long long i = thread % lanes; i < inner; i += lanes) {
            top = fmaxf(top, fabsf(start[i]));
            dip = fmaxf(dip, -start[i]);
            total += start[i] * start[i];
        }
    }
    for (int half = lanes / 2; half; half /= 2) {
        top = fmaxf(top, __shfl_down_sync(~0u, top, half));
        dip = fmaxf(dip, __shfl_down_sync(~0u, dip, half));
        total += __shfl_down_sync(~0u, total, half);
    }
    if (thread % lanes == 0) peaks[slot] = top, dips[slot] = dip, squares[slot] = total;
}

// Folds a batch's moments into the running [peak, runner-up, dip, sum of squares] of each channel.
extern "C" __global__ void fold(const float* peaks, const float* dips, const float* squares, int samples, int channels,
                                double* running) {
    int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    double* own = running + channel;
    double top = own[0], second = own[channels], dip = own[2 * channels], total = own[3 * channels];
    for (int slot = channel; slot < samples * channels; slot += channels) {
        second = fmax(second, fmin(top, (double)peaks[slot]));
        top = fmax(top, (double)peaks[slot]);
        dip = fmax(dip, (double)dips[slot]);
        total += squares[slot];
    }
    own[0] = top, own[channels] = second, own[2 * channels] = dip, own[3 * channels] = total;
}

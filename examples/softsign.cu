#include <cuda_bf16.h>

// y = x / (1 + |x|), computed in float32.
template <class T>
__global__ void softsign(const T* x, T* y, long long count) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) {
        float value = x[i];
        y[i] = value / (1.0f + fabsf(value));
    }
}
